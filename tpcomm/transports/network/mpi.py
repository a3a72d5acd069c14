"""The transport over MPI, through mpi4py."""

import contextlib
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tpcomm.bootstrap.crash import abort_mpi_at_exit
from tpcomm.bootstrap.group import Group
from tpcomm.bootstrap.mpi import world
from tpcomm.transports.base import Unusable
from tpcomm.transports.network.link import (
    NOTE_BYTES,
    NOTE_TAG,
    SIGNAL_TAG,
    Link,
    LinkError,
    Messages,
    poll_until,
)
from tpcomm.transports.network.transport import NetworkTransport

PIECE_BYTES = 4 << 20  # MPI's counts have 32 bits
# From 64 KiB on, Open MPI's TCP transport first asks the receiver. A few smaller pieces are faster.
_EAGER_BYTES, _MOST_EAGER_PIECES = 48 << 10, 3
_QUICK_TESTS = 200  # before a wait begins to look at the clock, and to yield

# MPI may go on using the memory of a request that could not be cancelled.
_abandoned: list[Any] = []


class MpiTransport(NetworkTransport):
    name = "mpi"

    def __init__(self, group: Group) -> None:
        super().__init__(group, MpiLink(group))
        self._take_shortcuts()

    def _open_like(self, group: Group) -> "MpiTransport":
        return MpiTransport(group)


class MpiLink(Link):
    def __init__(self, group: Group) -> None:
        self._mpi = mpi = _start_mpi(group)
        everyone = world(group.timeout).Get_group()
        members = everyone.Incl(list(group.job_ranks))
        self._comm = world(group.timeout).Create_group(members)
        members.Free()
        everyone.Free()
        self._comm.Set_errhandler(mpi.ERRORS_RETURN)
        self.largest_tag = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
        self._notes_sent: list[Any] = []
        self._is_clean = True

    def transfer(
        self, sends: Messages, receives: Messages, label: int | None, check: Callable[[], None]
    ) -> None:
        pieces, at, tag = [], self._mpi.buffer.fromaddress, self.tag(label)
        try:
            for start, messages in (self._comm.Irecv, receives), (self._comm.Isend, sends):
                for peer, x in messages:
                    address, nbytes = x.data_ptr(), x.nbytes
                    is_short = nbytes <= _MOST_EAGER_PIECES * _EAGER_BYTES
                    step = _EAGER_BYTES if is_short else PIECE_BYTES
                    for offset in range(0, nbytes, step):
                        piece = at(address + offset, min(step, nbytes - offset))
                        pieces.append((offset, start(piece, peer, tag)))
            if len(pieces) > len(sends) + len(receives):
                pieces.sort(key=lambda piece: piece[0])
            for _, request in pieces:  # MPI's own waits spin for ever, and ignore signals
                is_done = request.Test
                for _ in range(_QUICK_TESTS):
                    if is_done():
                        break
                else:
                    poll_until(is_done, check)
        except BaseException as error:
            self._is_clean = False
            _abandoned.append((sends, receives))
            for _, request in pieces:
                if request:
                    request.Cancel()
            if isinstance(error, self._mpi.Exception):
                raise LinkError(f"MPI says: {error}") from None
            raise

    def take_signal(self, peer: int) -> bool:
        try:
            message = self._comm.Improbe(peer, SIGNAL_TAG) or self._comm.Improbe(peer, SIGNAL_TAG)
            if not message:  # a probe that finds nothing makes progress, which only the next sees
                return False
            message.Recv(bytearray(1))
        except self._mpi.Exception as error:
            raise LinkError(f"MPI says: {error}") from None
        return True

    def send_note(self, peer: int, note: bytes) -> None:
        if self._mpi.Is_finalized() or not self._comm:
            return
        with contextlib.suppress(self._mpi.Exception):
            self._notes_sent = [each for each in self._notes_sent if not each.Test()]
            self._notes_sent.append(self._comm.Isend(note, peer, NOTE_TAG))

    def new_notes(self) -> list[tuple[int, bytes]]:
        notes = []
        status = self._mpi.Status()
        # A probe that finds nothing makes progress, and only the next one sees what that brought.
        for _ in range(4):
            while (
                self._comm
                and not self._mpi.Is_finalized()
                and (message := self._comm.Improbe(tag=NOTE_TAG, status=status))
            ):
                note = bytearray(NOTE_BYTES)
                message.Recv(note)
                notes.append((status.source, bytes(note)))
        return notes

    def close(self, *, stranded: bool, quiet: bool) -> None:
        if self._mpi.Is_finalized():
            return
        if stranded:
            abort_mpi_at_exit(1)
        if self._mpi.Request.Testall(self._notes_sent) and self._is_clean and quiet:
            self._comm.Free()
        else:
            # A new communicator could take over this one's id, and its stray messages with it.
            _abandoned.append(self._notes_sent)


def _start_mpi(group: Group) -> Any:
    """The MPI module. Its start-up blocks, so first all ranks show that they are here and able."""

    def find() -> None:
        if not find_spec("mpi4py"):
            raise Unusable("the mpi backend needs mpi4py, from the extra 'mpi'")

    def start() -> None:
        try:
            everyone = world(group.timeout)
        except ImportError as error:
            raise Unusable(f"the mpi backend cannot start: {error}") from None
        if everyone.rank != group.job_ranks[group.rank] or everyone.size <= max(group.job_ranks):
            raise Unusable(
                f"MPI takes this for rank {everyone.rank} of {everyone.size}; start it with mpirun"
            )
        mpi = import_module("mpi4py.MPI")
        if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
            raise Unusable("MPI was started without MPI_THREAD_MULTIPLE")

    group.together("finding MPI", find)
    group.together("MPI start-up", start, catch=Unusable)
    return import_module("mpi4py.MPI")
