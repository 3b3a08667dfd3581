"""Write a SmolLM2 model from the hub as an 8-bit GGUF file, for the tests' llama-server.

Usage: write_gguf.py REPOSITORY OUT
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import safetensors
from huggingface_hub import hf_hub_download

QUANTIZATION = gguf.GGMLQuantizationType.Q8_0


def add_shape(writer, config, head_width):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_width)
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer, tokenizer, settings):
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(ids[settings["bos_token"]])
    writer.add_eos_token_id(ids[settings["eos_token"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])


def interleave_rotary_rows(weight, head_width):
    """Put the two rows of each rotary pair side by side, as llama.cpp expects.

    Transformers keeps them half a head apart. The wrong order loads but gives wrong answers.
    """
    halves = weight.reshape(-1, 2, head_width // 2, weight.shape[1])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def add_weights(writer, tensors, layer_count, head_width):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layer_count)
    for source_name, tensor in sorted(tensors):
        if tensor["dtype"] != "BF16":
            sys.exit(f"Only bfloat16 weights are supported, and {source_name} is not one.")
        # NumPy has no bfloat16, which is the upper half of a float32.
        bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
        weight = bits.view(np.float32).reshape(tensor["shape"])
        name = names.get_name(source_name, try_suffixes=(".weight",))
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            weight = interleave_rotary_rows(weight, head_width)
        if weight.ndim == 2:
            writer.add_tensor(name, gguf.quantize(weight, QUANTIZATION), raw_dtype=QUANTIZATION)
        else:
            writer.add_tensor(name, weight)


def main(repository, out):
    def fetch(name):
        return Path(hf_hub_download(repository, name)).read_bytes()

    config, tokenizer, settings = (
        json.loads(fetch(f"{name}.json")) for name in ("config", "tokenizer", "tokenizer_config")
    )
    head_width = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(out, "llama")
    add_shape(writer, config, head_width)
    add_tokenizer(writer, tokenizer, settings)
    tensors = safetensors.deserialize(fetch("model.safetensors"))
    add_weights(writer, tensors, config["num_hidden_layers"], head_width)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
