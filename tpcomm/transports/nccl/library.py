"""Finds libnccl, and refuses the set-ups in which it would fail obscurely or hang."""

import contextlib
import ctypes
import os
import sys
import weakref
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tpcomm._C.nccl import Comm, Driver, Library
from tpcomm.bootstrap.group import Group
from tpcomm.errors import CommError, MismatchError
from tpcomm.transports.base import SharedGpu

VARIABLE = "TPCOMM_NCCL_LIBRARY"
_SONAME = "libnccl.so.2"

# By device. A stream is reused, never destroyed: torch's allocator may yet record events on it.
_spare_streams: dict[torch.device, list[int]] = defaultdict(list)


def find() -> str:
    """The user's choice, else the copy that torch has loaded, else the wheel's or the system's."""
    if chosen := os.environ.get(VARIABLE):
        return chosen
    with contextlib.suppress(OSError):
        ctypes.CDLL(_SONAME, os.RTLD_NOLOAD)
        return _SONAME
    wheels = (Path(folder, "nvidia/nccl/lib", _SONAME) for folder in sys.path)
    return next((str(path) for path in wheels if path.is_file()), _SONAME)


def load() -> Library:
    try:
        return Library(find())
    except CommError as error:
        raise CommError(f"{error}; install a CUDA build of torch, or set {VARIABLE}") from None


class Nccl(NamedTuple):
    """All that is needed to start communicators on one device."""

    library: Library
    driver: Driver
    device: torch.device
    synchronous: bool  # torch reads a CPU tensor at once, so a call on one must have finished

    @classmethod
    def on(cls, device: torch.device) -> "Nccl":
        if os.environ.get("NCCL_COMM_BLOCKING") == "0":
            raise ValueError("tpcomm uses blocking NCCL communicators: unset NCCL_COMM_BLOCKING")
        if device.type == "cuda":
            return cls(load(), Driver("libcuda.so.1"), device, synchronous=False)
        if os.environ.get(VARIABLE):
            library = load()
            # A library that works on host memory brings its own streams and events.
            with contextlib.suppress(CommError):
                return cls(library, Driver(find()), device, synchronous=True)
        found = torch.cuda.is_available()
        reason = "the device is cpu" if found else f"torch {torch.__version__} finds none"
        raise ValueError(f"the nccl backend needs a GPU, but {reason}")

    def new_id(self) -> str:
        return self.library.unique_id().hex()

    def start(
        self, unique_id: str, rank: int, size: int, timeout: float, max_ctas: int | None = None
    ) -> Comm:
        """Begin to make a communicator, whose `wait_until_started` waits for the other ranks.

        `max_ctas` limits how many SMs each of its kernels holds. By default NCCL chooses.
        """
        options = self.device.index, self.synchronous, timeout, max_ctas
        return Comm(self.library, self.driver, bytes.fromhex(unique_id), rank, size, *options)

    def new_stream(self) -> Any:
        """A stream that no one else has, whose kernels get the GPU ahead of compute.

        torch hands out its 32 streams in turn, so one of those could put a send behind the waiting
        receive that only this send can end. The CPU's streams do nothing.
        """
        if self.device.type != "cuda":
            return torch.cpu.Stream()
        try:
            handle = _spare_streams[self.device].pop()
        except IndexError:
            handle = self.driver.new_stream(self.device.index)
        stream = torch.cuda.ExternalStream(handle, self.device)
        weakref.finalize(stream, _spare_streams[self.device].append, handle)
        return stream

    def facts(self) -> dict[str, Any]:
        """This rank's entry for `check_compatible`."""
        gpu = None
        if self.device.type == "cuda":
            gpu = str(torch.cuda.get_device_properties(self.device).uuid)
        return {"version": self.library.version(), "gpu": gpu, "host": os.getenv("NCCL_HOSTID")}


def check_compatible(group: Group, facts: list[dict[str, Any]]) -> None:
    owners: dict[tuple[str, str | None], int] = {}
    for rank, fact in enumerate(facts):
        if fact["version"] != facts[0]["version"]:
            raise MismatchError(
                f"{group.describe([0])} has NCCL {facts[0]['version']}, "
                f"but {group.describe([rank])} has {fact['version']}"
            )
        owner = owners.setdefault((fact["gpu"], fact["host"]), rank) if fact["gpu"] else rank
        if owner != rank:
            raise SharedGpu(
                f"{group.describe([owner])} and {group.describe([rank])} both use GPU "
                f"{fact['gpu']}, and NCCL needs one for each rank: start fewer ranks, use the gloo "
                "backend or, for tests only, give each rank its own NCCL_HOSTID"
            )
