"""The backend for servers with the OpenAI API, such as vLLM, SGLang and llama.cpp."""
