"""Finds a Llama's folder or GGUF file, and reads its config, weights and tokenizer."""

import os
from pathlib import Path
from typing import Any

from tpcomm.checkpoint import pretrained
from tpcomm.checkpoint.hub import bars_on_first as bars_on_first
from tpcomm.checkpoint.pretrained import read_json
from tpcomm.checkpoint.safetensors_files import check_quantization, read_safetensors
from tpcomm.checkpoint.sources import Source
from tpcomm.llama import gguf_model
from tpcomm.llama.config import LlamaConfig

MAX_CONFIG_BYTES = 2**20
MAX_TOKENIZER_BYTES = 2**28


def find_model(
    name: str | os.PathLike[str], revision: str | None = None, gguf_file: str | None = None
) -> Path:
    """`find_folder`, or a GGUF file: `name` itself, or the `gguf_file` that it holds."""
    if gguf_file is None and not pretrained.is_gguf_path(name):
        return find_folder(name, revision)
    from tpcomm.checkpoint.gguf_files import find_gguf

    return find_gguf(name, revision, gguf_file)


def _open_gguf(path: Path) -> Any:
    from tpcomm.checkpoint.gguf_files import GgufFile  # a folder does not need the gguf package

    return GgufFile(path)


def find_folder(
    name_or_dir: str | os.PathLike[str], revision: str | None = None, *, weights: bool = True
) -> Path:
    """The folder with a Llama's config, tokenizer and weights.

    Args:
        name_or_dir: A folder, or a name on the Hugging Face Hub, which is downloaded.
        revision: A branch, tag or commit on the hub.
        weights: Whether to download the weights too.

    Raises:
        OSError: It is no folder, and cannot be downloaded.
        ValueError: Its config is not that of a supported Llama.
    """
    if pretrained.is_gguf_path(name_or_dir):
        raise ValueError(f"{name_or_dir} is no folder. A GGUF file can be used only to generate")
    return pretrained.find_folder(name_or_dir, revision, read_config, weights=weights)


def read_config(path: Path) -> LlamaConfig:
    """A model's config. Raises `FileNotFoundError` without one, `ValueError` if it is refused."""
    if path.is_file():
        return gguf_model.read_config(_open_gguf(path))
    if (adapter := path / pretrained.ADAPTER_CONFIG).exists():
        raise ValueError(
            f"{adapter} is an adapter's, which Llama does not apply: merge it with peft's "
            "merge_and_unload, or use tpcomm.from_pretrained"
        )
    if not (path / "config.json").exists():
        gguf = "To read a GGUF file there, name it with gguf_file= or --gguf-file"
        raise pretrained.missing_config(path, "" if any(path.glob("*.safetensors*")) else gguf)
    config = read_json(path / "config.json", MAX_CONFIG_BYTES)
    check_quantization(config.pop("quantization_config", None))
    generation = path / "generation_config.json"
    return LlamaConfig.from_dict(
        config, read_json(generation, MAX_CONFIG_BYTES) if generation.exists() else None
    )


def read_weights(path: Path) -> dict[str, Source]:
    """A model's stored tensors, under transformers' names. Their values are not read yet."""
    if path.is_file():
        return gguf_model.read_weights(_open_gguf(path))
    quantization = read_json(path / "config.json", MAX_CONFIG_BYTES).get("quantization_config")
    return read_safetensors(*pretrained.weight_files(path), quantization)


def converted_types(path: Path) -> list[str]:
    """The types of a GGUF file's tensors that become int8 as they are read."""
    return _open_gguf(path).converted_types() if path.is_file() else []


def read_tokenizer(path: Path) -> Any:
    """A GGUF file's tokenizer, or a folder's: `tokenizer.json`, `tokenizer.model` or `vocab.json`.

    Raises:
        FileNotFoundError: The folder has none of them.
        ImportError: It has only `tokenizer.model`, and a package that reads it is not installed.
        ValueError: It is damaged, or a GGUF file's is of a kind that is not known.
    """
    if path.is_file():
        from tpcomm.llama import gguf_tokenizer  # which imports transformers

        return gguf_tokenizer.read_tokenizer(_open_gguf(path))
    return _folders_tokenizer(path)


def _folders_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    definition = folder / "tokenizer.json"
    if not definition.is_file():
        if (folder / "tokenizer.model").is_file():
            # Without them transformers takes the file for tiktoken's, and advises that.
            import google.protobuf  # noqa: F401
            import sentencepiece  # noqa: F401
        elif not (folder / "vocab.json").is_file():
            raise FileNotFoundError(f"{definition} is missing")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except ImportError:
        raise
    except Exception as error:  # tokenizers raises plain ones, and JSON's name no file
        raise ValueError(
            f"the tokenizer in {folder} cannot be read: {type(error).__name__}: {error}"
        ) from error
    # Before 5.22, which Python 3.10 cannot install, transformers believes a byte-level tokenizer
    # that is labelled as Llama's, and then loses every space.
    if type(tokenizer).__name__ == "LlamaTokenizer" and definition.is_file():
        decoder = read_json(definition, MAX_TOKENIZER_BYTES).get("decoder") or {}
        if decoder.get("type") == "ByteLevel":
            return PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer
