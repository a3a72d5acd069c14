"""Maps the ranks' device memory into each other through CUDA IPC, and lets go of it again."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from tpcomm._C import cuda
from tpcomm.bootstrap.deadline import Deadline, bounded
from tpcomm.bootstrap.group import Group
from tpcomm.errors import CommError
from tpcomm.kernels.fallback import first_obstacle
from tpcomm.transports.base import Unusable

T = TypeVar("T")

MAX_RANKS = 8
_CLOSE_GRACE = 2.0  # seconds for the other ranks to close


def require_kernels() -> None:
    """Raise `ValueError` if the extension was built without nvcc."""
    if not cuda.archs():
        raise ValueError(
            "this build of tpcomm lacks the peer kernels: install nvcc, and reinstall tpcomm "
            "with TPCOMM_CUDA=1"
        )


def require_of_all(group: Group, stage: str, problem: str | None) -> None:
    """Collective. Raises `Unusable` if any rank has a problem."""
    _raise_first(group, group.exchange(stage, problem))


def _raise_first(group: Group, problems: Sequence[str | None]) -> None:
    if obstacle := first_obstacle(group, problems):
        raise Unusable(obstacle)


class Connection:
    """The peer workspace of the ranks of `group`, of which this one uses `device`."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group = group
        self._device = device
        self._peers: cuda.Peers | None = None
        self._open = False

    def open(self) -> "tuple[cuda.Peers, cuda.Geometry]":
        """Collective. This rank's kernels, and the grid and sizes that all ranks share.

        Raises:
            Unusable: The ranks cannot map each other's memory. `close` must still follow.
        """
        group = self._group
        if len({member.boot_id for member in group.members}) > 1:
            raise Unusable("the ranks are on several hosts")
        if group.size > MAX_RANKS:
            raise Unusable(f"its kernels take at most {MAX_RANKS} ranks, not {group.size}")
        blocks = handle = problem = None
        try:  # the first call of tpcomm's own CUDA runtime, which the driver may be too old for
            geometry = cuda.Geometry(self._device.index, group.size)
            blocks = geometry.blocks
        except CommError as error:
            problem = str(error)
        grids, problems = zip(*group.exchange("peer grid", [blocks, problem]), strict=True)
        _raise_first(group, problems)
        geometry.blocks = min(grids)  # GPUs may differ

        names = [group.describe([rank]) for rank in range(group.size)]
        try:
            peers = cuda.Peers(self._device.index, group.rank, names, group.timeout, geometry)
            self._peers, handle = peers, peers.export_handle().hex()
        except CommError as error:
            problem = str(error)
        handles, problems = zip(*group.exchange("peer memory", [handle, problem]), strict=True)
        self._open = True
        _raise_first(group, problems)

        try:
            peers.connect([bytes.fromhex(each) for each in handles])
        except CommError as error:
            problem = str(error)
        require_of_all(group, "peer access", problem)
        return peers, geometry

    def abort(self) -> None:
        """Ends the kernels that wait, and refuses new ones."""
        if self._peers:
            self._peers.abort()

    def close(self) -> None:
        """Waits for the kernels in flight.

        CUDA forbids freeing memory that another process maps, so this rank's stays allocated
        unless every rank says in time that it has let go.
        """
        if not self._open:
            return
        self._open, peers = False, self._peers
        with contextlib.suppress(CommError):
            apart = not peers or self._on_device(peers.disconnect)
            if all(self._group.exchange("peer close", apart, _CLOSE_GRACE)) and peers:
                self._on_device(peers.free)

    def _on_device(self, call: Callable[[], T]) -> T:
        """For a call that waits for the whole GPU, which neither Ctrl-C nor a deadline ends."""

        def task() -> T:
            torch.get_device_module(self._device).set_device(self._device)  # a thread starts on 0
            return call()

        try:
            return bounded(task, Deadline(self._group.timeout), "close: the GPU is still busy")
        except KeyboardInterrupt:
            self.abort()
            raise
