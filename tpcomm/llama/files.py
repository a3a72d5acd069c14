"""Finding a Llama's files, and reading its config and tokenizer."""

import os
from pathlib import Path
from typing import Any

from tpcomm.checkpoint import pretrained
from tpcomm.checkpoint.pretrained import Weights as Weights
from tpcomm.checkpoint.pretrained import read_json
from tpcomm.llama.config import LlamaConfig

MAX_CONFIG_BYTES = 2**20


def find_folder(name_or_dir: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The folder with a Llama's config, tokenizer and weights, downloaded if it is a hub name."""
    return pretrained.find_folder(name_or_dir, revision, read_config)


def read_config(folder: Path) -> LlamaConfig:
    generation = folder / "generation_config.json"
    return LlamaConfig.from_dict(
        read_json(folder / "config.json", MAX_CONFIG_BYTES),
        read_json(generation, MAX_CONFIG_BYTES) if generation.exists() else None,
    )


def read_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    if not any(folder.glob("tokenizer*")):
        raise FileNotFoundError(f"{folder / 'tokenizer.json'} is missing")
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
