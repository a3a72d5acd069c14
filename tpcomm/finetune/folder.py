"""A run's output folder: its metrics, checkpoints, plot and model."""

import fcntl
import itertools
import json
import math
import os
import re
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tpcomm.checkpoint import manifest

_CHECKPOINT = re.compile(r"step-([1-9][0-9]*)")


class RunFolder:
    """The folder `path`, which need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.plot = path / "loss.png"
        self.model = path / "model"

    @contextmanager
    def locked(self, warn: Callable[[str], object]) -> Iterator[None]:
        """Keep other runs out for the block. The lock ends with the process, however that ends.

        The folder is made, and removed again if it stays empty.

        Raises:
            FileExistsError: Another run has the folder, or the path is a file.
        """
        if self.path.exists() and not self.path.is_dir():
            raise FileExistsError(f"--out {self.path} is a file, not a folder")
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        # A file, since NFS keeps a folder's lock to one host.
        lock = self.path / ".lock"
        while (descriptor := self._try_lock(lock, warn)) is None:
            pass
        try:
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
            yield
        finally:
            with suppress(OSError):
                lock.unlink()
                for folder in made:
                    folder.rmdir()
            os.close(descriptor)

    def _try_lock(self, lock: Path, warn: Callable[[str], object]) -> int | None:
        """None if the run before has just removed the file."""
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(descriptor, 200).decode(errors="replace") or "just started"
            os.close(descriptor)
            raise FileExistsError(
                f"{self.path} is in use by another run ({holder}): "
                "wait for it to end, or choose another --out"
            ) from None
        except OSError as error:
            warn(f"{self.path} cannot be locked ({error.strerror}): start only one run in it")
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), lock.stat()):
                return descriptor
        os.close(descriptor)
        return None

    def checkpoint(self, step: int) -> Path:
        """Where the checkpoint after `step` belongs."""
        return self.path / f"step-{step}"

    def checkpoints(self) -> dict[int, Path]:
        """By step, in order."""
        names = filter(None, (_CHECKPOINT.fullmatch(p.name) for p in self.path.glob("step-*")))
        return {step: self.checkpoint(step) for step in sorted(int(name[1]) for name in names)}

    def results(self) -> list[Path]:
        """All that a run has written here."""
        paths = [self.metrics, self.plot, self.model, *self.checkpoints().values()]
        return [path for path in paths if path.exists() or path.is_symlink()]

    def require_room(self, overwrite: bool, inputs: list[Path]) -> None:
        """For a run that does not go on from this folder.

        Raises:
            FileExistsError: The folder has results, and they are not to be overwritten.
            ValueError: Overwriting them would delete one of the run's `inputs`.
        """
        if (found := self.results()) and not overwrite:
            raise FileExistsError(
                f"{self.path} already holds a run ({found[0].name}): choose another --out, "
                f"go on with --resume {self.path}, or replace it with --overwrite"
            )
        require_apart(found, inputs)

    def clear(self) -> None:
        """Delete the results, and nothing else."""
        for path in self.results():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()

    def superseded(self, step: int) -> list[Path]:
        """What a run that goes on from `step` would write again."""
        later = [path for at, path in self.checkpoints().items() if at > step]
        return [*later, self.model] if self.model.exists() else later

    def is_finished(self, step: int) -> bool:
        """Whether the model has been written, and is that of `step`."""
        last = [each["step"] for each in self.history()[-1:]]
        return self.superseded(step) == [self.model] and last == [step]

    def rewind(self, step: int) -> Path | None:
        """Forget the metrics after `step`. Gives the new folder of what was superseded, if any."""
        aside = None
        if superseded := self.superseded(step):
            names = (self.path / f"earlier-{number}" for number in itertools.count(1))
            aside = next(path for path in names if not path.exists())
            aside.mkdir()
            if self.metrics.exists():
                shutil.copyfile(self.metrics, aside / self.metrics.name)
            for path in superseded:
                path.rename(aside / path.name)
        kept = self.metrics.with_name(".metrics.partial")
        kept.write_text("".join(_line(each) for each in self.history() if each["step"] <= step))
        kept.replace(self.metrics)
        return aside

    def log(self, metrics: dict[str, Any]) -> None:
        """Add a step's line to the metrics."""
        with self.metrics.open("a") as file:
            file.write(_line(metrics))

    def history(self) -> list[dict[str, Any]]:
        """The logged steps, less a last line that a kill cut short."""
        if not self.metrics.exists():
            return []
        history = []
        for number, line in enumerate(self.metrics.read_bytes().split(b"\n")[:-1], 1):
            try:
                metrics = json.loads(line)
                history.append({**metrics, "step": int(metrics["step"])})
            except (ValueError, LookupError, TypeError):
                raise ValueError(f"{self.metrics}, line {number}: not a step's metrics") from None
        return history


def find_checkpoint(path: Path, out: Path) -> Path | None:
    """`path` itself, or if it is a run's folder the latest checkpoint in it.

    None if it is the output folder `out` and has no checkpoint yet: then the run starts.
    """
    if (path / manifest.NAME).exists():
        return path
    if found := list(RunFolder(path).checkpoints().values()):
        return found[-1]
    return None if path.resolve() == out.resolve() else path


def require_apart(replaced: list[Path], inputs: list[Path]) -> None:
    """Raise `ValueError` if one of `inputs` lies in a path that is to be `replaced`."""
    for result, needed in itertools.product(replaced, inputs):
        if needed.resolve().is_relative_to(result.resolve()):
            raise ValueError(f"this run reads {needed} and would replace it: choose another --out")


def _line(metrics: dict[str, Any]) -> str:
    """JSON has no NaN and no infinity, so they become null."""
    unwritable = [key for key, x in metrics.items() if type(x) is float and not math.isfinite(x)]
    return json.dumps(metrics | dict.fromkeys(unwritable)) + "\n"
