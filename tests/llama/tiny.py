"""Writes a tiny Llama checkpoint with random weights, without importing transformers."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)

# Nothing here divides evenly by 2, 3 and 4 ranks, and ranks share KV heads.
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 259,
    "hidden_size": 36,
    "intermediate_size": 53,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def random_weights(config, seed=0):
    """Every tensor under its transformers name, in fp32."""
    generator = torch.Generator().manual_seed(seed)
    hidden, width = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    weights = {}

    def linear(name, rows, columns, bias=False):
        weights[f"{name}.weight"] = torch.randn(rows, columns, generator=generator) / columns**0.5
        if bias:
            weights[f"{name}.bias"] = 0.3 * torch.randn(rows, generator=generator)

    def norm(name, size=hidden):
        weights[f"{name}.weight"] = 0.5 + torch.rand(size, generator=generator)

    linear("model.embed_tokens", config["vocab_size"], hidden)
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        for name, *shape in [
            ("q", queries, hidden),
            ("k", keys, hidden),
            ("v", keys, hidden),
            ("o", hidden, queries),
        ]:
            bias = name != "o" if config["model_type"] == "qwen2" else config.get("attention_bias")
            linear(f"{layer}.self_attn.{name}_proj", *shape, bias)
        for name in "qk" if config["model_type"] == "qwen3" else ():
            norm(f"{layer}.self_attn.{name}_norm", config["head_dim"])
        for name, *shape in [
            ("gate", width, hidden),
            ("up", width, hidden),
            ("down", hidden, width),
        ]:
            linear(f"{layer}.mlp.{name}_proj", *shape, config.get("mlp_bias"))
        norm(f"{layer}.input_layernorm")
        norm(f"{layer}.post_attention_layernorm")
    norm("model.norm")
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden)
    return weights


def write_tokenizer(folder):
    """One token for each byte, after the three special ones: 259 in all."""
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = dict(zip(["unk_token", "bos_token", "eos_token"], SPECIAL_TOKENS, strict=True))
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_sentencepiece(folder):
    """Only `tokenizer.model` and its config, as Llama 2's first checkpoints have."""
    import sentencepiece

    lines = ["a tide and a bay", "the boat is at the bar", "an able band"]
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=file,
            model_type="bpe",
            vocab_size=290,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')


def write_checkpoint(folder, *, seed=0, dtype=torch.float32, files=1, **fields):
    """Config, tokenizer and weights, in `files` files. `fields` override CONFIG. Gives `folder`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {**CONFIG, "dtype": str(dtype).removeprefix("torch."), **fields}
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    weights = random_weights(config, seed)
    names = [f"model-{i + 1:05}-of-{files:05}.safetensors" for i in range(files)]
    if files == 1:
        names = ["model.safetensors"]
    homes = {name: names[i % files] for i, name in enumerate(weights)}
    for file in names:
        part = {name: weights[name].to(dtype) for name in weights if homes[name] == file}
        save_file(part, folder / file, metadata={"format": "pt"})
    if files > 1:
        index = {"metadata": {}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder
