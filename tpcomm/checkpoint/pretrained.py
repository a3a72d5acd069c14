"""Finds a Hugging Face model's files."""

import json
import os
import shlex
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

from tpcomm.checkpoint import manifest
from tpcomm.checkpoint.hub import download

ADAPTER_CONFIG = "adapter_config.json"
MAX_INDEX_BYTES = 2**24
PICKLES = "pytorch_model*.bin*"  # with their index
TOKENIZER_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    *("chat_template.*", "additional_chat_templates*"),
)
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = ["config.json", "generation_config.json", ADAPTER_CONFIG, _INDEX, *TOKENIZER_FILES]


def is_gguf_path(name: str | os.PathLike[str]) -> bool:
    """Whether `name` is neither a folder nor a hub name. A GGUF file need not have its suffix."""
    path = Path(name).expanduser()
    return path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir())


def local_folder(name_or_dir: str | os.PathLike[str], revision: str | None) -> Path | None:
    """The folder, or None for what may be a hub name."""
    if not (path := Path(name_or_dir).expanduser()).is_dir():
        return None
    if revision is not None:
        raise ValueError(f"a revision applies to a hub name, but {name_or_dir} is a folder")
    return path


def find_folder(
    name_or_dir: str | os.PathLike[str],
    revision: str | None,
    check: Callable[[Path], object],
    *,
    weights: bool = True,
) -> Path:
    """The folder with a model's config, tokenizer and weights, downloaded if it is a hub name.

    `check` sees a download before its weights are fetched, so that it can refuse the model.
    Without `weights` they are not fetched.
    """
    if (folder := local_folder(name_or_dir, revision)) is not None:
        return folder
    name = os.fspath(name_or_dir)
    folder = download(name, revision, _SMALL_FILES, may_lack=True)
    check(folder)
    if not weights:
        return folder
    commit = folder.name
    if _read_index(folder):  # it may be left from an earlier upload: a single file wins over it
        download(name, commit, [_INDEX, _WEIGHTS], may_lack=True)
    files = _file_names(_read_index(folder))
    if missing := [file for file in files if not (folder / file).is_file()]:
        download(name, commit, missing)
        if files == [_WEIGHTS] and not (folder / _WEIGHTS).exists():
            raise pickle_refusal(name)
    return folder


def weight_files(folder: Path) -> tuple[list[Path], dict[str, str] | None]:
    """A folder's safetensors files, and the index that gives each tensor's, if there is one."""
    if not any(folder.glob("*.safetensors")) and any(folder.glob(PICKLES)):
        raise pickle_refusal(str(folder))
    index = _read_index(folder)
    return [folder / file for file in _file_names(index)], index


def _file_names(index: dict[str, str] | None) -> list[str]:
    return sorted(set(index.values())) if index else [_WEIGHTS]


def _read_index(folder: Path) -> dict[str, str] | None:
    path = folder / _INDEX
    if (folder / _WEIGHTS).exists() or not path.exists():
        return None
    index = read_json(path, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(index, dict):
        raise ValueError(f"{path} has no weight_map")
    return checked_index(index, str(path))


def checked_index(index: dict[str, Any], label: str) -> dict[str, str]:
    for file in index.values():
        # By name only: the hub's cache makes every file a link to somewhere else.
        if not isinstance(file, str) or PurePath(file).is_absolute() or ".." in file.split("/"):
            raise ValueError(f"{label} names {file!r:.200}, which is not a file in its folder")
    return index


def pickle_refusal(source: str) -> FileNotFoundError:
    program = (
        "import sys, transformers; transformers.AutoModelForCausalLM"
        ".from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])"
    )
    return FileNotFoundError(
        f"{source!r} has no safetensors weights. Pickled weights (pytorch_model.bin) are not read. "
        f"Convert them with `python -c '{program}' {shlex.quote(source)} NEW_FOLDER`, and copy the "
        "tokenizer's files there"
    )


def missing_config(folder: Path, advice: str = "") -> FileNotFoundError:
    """The error for a folder that is no model. `advice` is for one that shows nothing better."""
    if inner := sorted(folder.glob("*/config.json")):
        advice = f"There is a model in {inner[0].parent}"
    elif (folder / manifest.NAME).exists():
        advice = "This is a checkpoint for tpcomm.load, or for tpcomm finetune --resume"
    return FileNotFoundError(f"{folder / 'config.json'} is missing. {advice}".removesuffix(". "))


def existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    return path


def read_json(path: Path, limit: int) -> dict[str, Any]:
    if existing(path).stat().st_size > limit:
        raise ValueError(f"{path} is larger than the limit of {limit >> 20} MiB")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return value
