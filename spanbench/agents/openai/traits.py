"""What this backend can do. The parent reads this module, so it imports no HTTP client."""

from spanbench.agents.base import Backend, load_on_use
from spanbench.models.urls import TEXT_API

BACKEND = Backend(
    load_on_use("spanbench.agents.openai.agent:OpenAiAgent"),
    formats=(TEXT_API,),
    requires=("aiohttp", "orjson", "uvloop"),
    options=("model", "api", "extra", "reuse_prompts", "keep_alive"),
    generates=True,
    start_up_s=1.0,
    describe_served=load_on_use("spanbench.agents.openai.agent:describe"),
    why_random="A server's batching and its prefix cache can change a near tie between tokens.",
)
