"""Converts a tiny checkpoint to GGUF with the gguf package, as llama.cpp's converter does."""

import json

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.llama.tiny import CHAT_TEMPLATE, SPECIAL_TOKENS

Type = gguf.GGMLQuantizationType


def write_gguf(folder, path, type_of=lambda name: "F32", change=lambda writer: None, **options):
    """Gives `path`. The weights in `folder` become the values that the file holds.

    `type_of` gives the type of each matrix, `change` may add to the file, and `options` are those
    of gguf's writer.
    """
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, config["model_type"], **options)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    _add_tokenizer(writer, folder)
    usual, writer.kv_data[0] = writer.kv_data[0], {}  # gguf 0.17 refuses a key's second value
    change(writer)
    writer.kv_data[0] = usual | writer.kv_data[0]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    if config["model_type"] == "qwen3":
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    for name, tensor in weights.items():
        kind = Type[type_of(name)] if tensor.ndim == 2 else Type.F32
        stored = _stored(tensor.numpy(), kind)
        weights[name] = torch.tensor(gguf.dequantize(stored, kind))
        if config["model_type"] == "llama" and (".q_proj" in name or ".k_proj" in name):
            halves = stored.reshape(-1, 2, config["head_dim"] // 2, *stored.shape[1:])
            stored = halves.swapaxes(1, 2).reshape(stored.shape)
        writer.add_tensor(names.get_name(name, [".weight", ".bias"]), stored, raw_dtype=kind)
    save_file(weights, folder / "model.safetensors")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _stored(values, kind):
    if kind != Type.Q6_K:
        return gguf.quantize(values, kind)
    # The package only reads this type, so its blocks are drawn. Each ends with an fp16 scale.
    blocks = np.random.default_rng(0).integers(0, 256, (len(values), values.shape[1] // 256, 210))
    blocks = blocks.astype(np.uint8)
    blocks[..., -2:] = np.array([2**-14], np.float16).view(np.uint8)
    return blocks.reshape(len(values), -1)


def _add_tokenizer(writer, folder):
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_token_types([kinds[token in SPECIAL_TOKENS] for token in tokens])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(CHAT_TEMPLATE)
