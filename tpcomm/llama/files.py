"""Finding a Llama's files, and reading its config and tokenizer."""

import os
from pathlib import Path
from typing import Any

from tpcomm.checkpoint import pretrained
from tpcomm.checkpoint.pretrained import Weights as Weights
from tpcomm.checkpoint.pretrained import read_json
from tpcomm.llama.config import LlamaConfig

MAX_CONFIG_BYTES = 2**20
MAX_TOKENIZER_BYTES = 2**28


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
    return pretrained.find_folder(name_or_dir, revision, read_config, weights=weights)


def read_config(folder: Path) -> LlamaConfig:
    """A folder's config. Raises `FileNotFoundError` without one, `ValueError` if it is refused."""
    generation = folder / "generation_config.json"
    return LlamaConfig.from_dict(
        read_json(folder / "config.json", MAX_CONFIG_BYTES),
        read_json(generation, MAX_CONFIG_BYTES) if generation.exists() else None,
    )


def read_tokenizer(folder: Path) -> Any:
    """A folder's tokenizer, from `tokenizer.json`, `tokenizer.model`, or a vocabulary and merges.

    Raises:
        FileNotFoundError: The folder has none of them.
        ImportError: It has only `tokenizer.model`, and a package that reads it is not installed.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    definition = folder / "tokenizer.json"
    if not definition.is_file():
        if (folder / "tokenizer.model").is_file():
            # Without them transformers takes the file for tiktoken's, and advises that.
            import google.protobuf  # noqa: F401
            import sentencepiece  # noqa: F401
        elif not (folder / "vocab.json").is_file():
            raise FileNotFoundError(f"{definition} is missing")
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # Before 5.22, which Python 3.10 cannot install, transformers believes a byte-level tokenizer
    # that is labelled as Llama's, and then loses every space.
    if type(tokenizer).__name__ == "LlamaTokenizer" and definition.is_file():
        decoder = read_json(definition, MAX_TOKENIZER_BYTES).get("decoder") or {}
        if decoder.get("type") == "ByteLevel":
            return PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer
