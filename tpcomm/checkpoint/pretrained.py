"""Finding a Hugging Face model's files, and reading parts of its tensors."""

import json
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

try:
    from safetensors import SafetensorError, safe_open

    from tpcomm.checkpoint.hub import download
except ModuleNotFoundError as error:
    advice = f"{error.name} is not installed: pip install 'tpcomm[llama]'"
    raise ImportError(advice) from error

MAX_INDEX_BYTES = 2**24
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = [
    *("config.json", "generation_config.json", _INDEX),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("vocab.json", "merges.txt"),
]
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}
_MAPPED_ELEMENTS = 2**23  # of a file at one time; what is mapped counts as resident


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
    name, path = os.fspath(name_or_dir), Path(name_or_dir).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"a revision applies to a hub name, but {name} is a folder")
        return path
    folder = download(name, revision, _SMALL_FILES, may_lack=True)
    check(folder)
    files = _weight_files(folder)
    if weights and (missing := [file for file in files if not (folder / file).is_file()]):
        download(name, folder.name, missing)  # the folder is named after its commit
        if files == [_WEIGHTS] and not (folder / _WEIGHTS).exists():
            raise FileNotFoundError(f"{name!r} has no {_WEIGHTS}. {_conversion(name)}")
    return folder


def _conversion(source: str) -> str:
    program = (
        "import sys, transformers; transformers.AutoModelForCausalLM"
        ".from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])"
    )
    return (
        "Pickled weights (pytorch_model.bin) are not read. Convert them with "
        f"`python -c '{program}' {shlex.quote(source)} NEW_FOLDER`, and copy the tokenizer's "
        "files there"
    )


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    return path


def read_json(path: Path, limit: int) -> dict[str, Any]:
    if _existing(path).stat().st_size > limit:
        raise ValueError(f"{path} is larger than the limit of {limit >> 20} MiB")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return value


def _weight_files(folder: Path) -> list[str]:
    index = folder / _INDEX
    if (folder / _WEIGHTS).exists() or not index.exists():
        return [_WEIGHTS]
    files = read_json(index, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(files, dict):
        raise ValueError(f"{index} has no weight_map")
    for file in files.values():
        # By name only: the hub's cache makes every file a link to somewhere else.
        if not isinstance(file, str) or PurePath(file).is_absolute() or ".." in file.split("/"):
            raise ValueError(f"{index} names {file!r:.200}, which is not a file in its folder")
    return sorted(set(files.values()))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(_existing(path), framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error


class Weights:
    """The tensors in a folder's safetensors files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not any(folder.glob("*.safetensors")) and any(folder.glob("pytorch_model*.bin")):
            raise FileNotFoundError(f"{folder} has no {_WEIGHTS}. {_conversion(str(folder))}")
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._dtypes: dict[str, str] = {}
        self._paths: dict[str, Path] = {}
        for path in (folder / file for file in _weight_files(folder)):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118
                    if name in self._paths:
                        raise ValueError(f"{name} is in both {self._paths[name]} and {path}")
                    tensor = file.get_slice(name)
                    self.shapes[name] = tuple(tensor.get_shape())
                    self._dtypes[name] = tensor.get_dtype()
                    self._paths[name] = path

    def check(self, name: str, shape: tuple[int, ...]) -> torch.dtype:
        """The tensor's dtype, if it is there and has this shape."""
        if name not in self.shapes:
            raise ValueError(f"the weights in {self.folder} lack the tensor {name}")
        where = f"{name} in {self._paths[name]}"
        if self.shapes[name] != shape:
            raise ValueError(f"{where} has shape {self.shapes[name]}, but the config gives {shape}")
        if self._dtypes[name] not in _FLOATS:
            raise ValueError(
                f"{where} is {self._dtypes[name]}: quantised weights are not supported"
            )
        return _FLOATS[self._dtypes[name]]

    def holds_floats(self, name: str) -> bool:
        return self._dtypes[name] in _FLOATS

    def read_into(
        self, target: Tensor, name: str, dim: int, start: int, first_row: int = 0
    ) -> None:
        """Fill `target` with the part of the tensor that begins at `start` along `dim`.

        The part's rows are counted from `first_row`.
        """
        if not target.ndim:
            target.copy_(self.read(name))
            return
        part = [slice(0, length) for length in target.shape]
        part[dim] = slice(start, start + target.shape[dim])
        first = part[0].start + first_row
        for rows in target.split(self._rows_at_once(name)):
            part[0] = slice(first, first := first + len(rows))
            rows.copy_(self._read(name, *part))

    def read(self, name: str) -> Tensor:
        """The whole tensor."""
        with _opened(self._paths[name]) as file:
            return file.get_tensor(name)

    def equal(self, name: str, other: str) -> bool:
        if self.shapes[name] != self.shapes[other]:
            return False
        length, step = self.shapes[name][0], self._rows_at_once(name)
        runs = (slice(first, min(first + step, length)) for first in range(0, length, step))
        return all(torch.equal(self._read(name, rows), self._read(other, rows)) for rows in runs)

    def _rows_at_once(self, name: str) -> int:
        return max(1, _MAPPED_ELEMENTS // torch.Size(self.shapes[name][1:]).numel())

    def _read(self, name: str, *part: slice) -> Tensor:
        with _opened(self._paths[name]) as file:  # anew, so that the pages read are unmapped again
            return file.get_slice(name)[part]
