"""The transport over gloo, which ships with torch and needs only TCP."""

import contextlib
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch.distributed import PrefixStore, ProcessGroupGloo

from tpcomm.bootstrap.group import Group
from tpcomm.errors import CommError, CommTimeoutError
from tpcomm.transports.network.link import NOTE_BYTES, PATIENCE, Link, LinkError, Messages
from tpcomm.transports.network.transport import NetworkTransport

T = TypeVar("T")

_NOTE_TAG = 2
_UNUSED_TAG = 3  # nothing is ever sent with it


class GlooTransport(NetworkTransport):
    name = "gloo"

    def __init__(self, group: Group) -> None:
        super().__init__(group, GlooLink(group))

    def split(self, group: Group | None, ranks: Sequence[int]) -> "GlooTransport | None":
        return None if group is None else GlooTransport(group)


class GlooLink(Link):
    def __init__(self, group: Group) -> None:
        self._peers = [rank for rank in range(group.size) if rank != group.rank]
        # Later than tpcomm's own deadline: when gloo's passes, it closes every connection.
        self._limit = timedelta(seconds=min(group.timeout + 10, 1e8))
        self._waiters: list[_Waiter] = []
        self._idle: list[_Waiter] = []
        self._gloo: Any = None
        try:
            self._gloo = self._connect(group)
            # gloo's thread fills these with no help from ours.
            self._unread = {peer: bytearray(NOTE_BYTES) for peer in self._peers}
            self._note_works = [
                self._gloo.recv([torch.frombuffer(box, dtype=torch.uint8)], peer, _NOTE_TAG)
                for peer, box in self._unread.items()
            ]
            group.exchange("gloo's connections", None)
        except BaseException as error:
            self.close(stranded=True)
            if isinstance(error, CommError) or not isinstance(error, RuntimeError | LinkError):
                raise
            raise CommError(
                f"gloo could not connect {group.describe([group.rank])}, at {group.address}, to "
                f"its peers; GLOO_SOCKET_IFNAME chooses another interface. gloo says: {error}"
            ) from None

    def _connect(self, group: Group) -> ProcessGroupGloo:
        prefix = group.exchange("gloo start-up", secrets.token_hex(8))[0]
        options = ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        where = {"interface": interface} if interface else {"hostname": group.address}
        options._devices = [ProcessGroupGloo.create_device(**where, lazy_init=False)]
        options._threads = 1  # they run gloo's collectives, which are not used
        options._timeout = self._limit
        store = PrefixStore(f"gloo-{prefix}", group.store)
        deadline = time.monotonic() + group.timeout

        def check() -> None:
            if time.monotonic() > deadline:
                raise CommTimeoutError(
                    f"gloo did not connect {group.describe([group.rank])}, at {group.address}, to "
                    f"its peers in {group.timeout:g} s; GLOO_SOCKET_IFNAME chooses the interface"
                )

        return self._patiently(
            lambda: ProcessGroupGloo(store, group.rank, group.size, options), check
        )

    def transfer(
        self, sends: Messages, receives: Messages, tag: int, check: Callable[[], None]
    ) -> None:
        gloo = self._gloo
        if gloo is None:
            raise LinkError("the link is closed")
        try:
            works = [gloo.recv([x], peer, tag) for peer, x in receives]
            works += [gloo.send([x], peer, tag) for peer, x in sends]
        except RuntimeError as error:
            raise LinkError(f"gloo says: {error}") from None
        self._patiently(lambda: [work.wait(self._limit) for work in works], check)

    def _patiently(self, blocking: Callable[[], T], check: Callable[[], None]) -> T:
        """gloo's waits ignore signals and cannot be polled, so another thread makes them."""
        try:
            waiter = self._idle.pop()
        except IndexError:
            waiter = _Waiter()
            self._waiters.append(waiter)
        waiter.tasks.put(blocking)
        while True:
            try:
                result, error = waiter.results.get(timeout=PATIENCE)
                break
            except queue.Empty:
                pass
            check()
        self._idle.append(waiter)
        if error is not None:
            raise LinkError(f"gloo says: {error}")
        return result

    def send_note(self, peer: int, note: bytes) -> None:
        with contextlib.suppress(RuntimeError):
            text = torch.frombuffer(bytearray(note), dtype=torch.uint8)
            self._note_works.append(self._gloo.send([text], peer, _NOTE_TAG))

    def new_notes(self) -> dict[int, bytes]:
        full = [peer for peer, box in self._unread.items() if 0 not in box]
        return {peer: bytes(self._unread.pop(peer)) for peer in full}

    def is_broken(self, peer: int) -> bool:
        return self._await_nothing(peer) is None

    def _await_nothing(self, peer: int) -> Any:
        """A receive that will never finish; None if gloo refuses it."""
        gloo = self._gloo
        with contextlib.suppress(RuntimeError):
            return gloo and gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
        return None

    def close(self, stranded: bool) -> None:
        # A wait that times out is gloo's only way to close its connections and end other waits.
        for work in filter(None, map(self._await_nothing, self._peers)):
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(milliseconds=1))
        for waiter in self._waiters:
            waiter.tasks.put(None)
        for waiter in self._waiters:
            waiter.join(PATIENCE)  # one that is inside a message stays until gloo's deadline
        self._note_works = []
        self._gloo = None


class _Waiter(threading.Thread):
    """Not an executor's thread, which would hold up the exit of a rank that has failed."""

    def __init__(self) -> None:
        super().__init__(name="tpcomm gloo", daemon=True)
        self.tasks: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self.results: queue.SimpleQueue[tuple[Any, str | None]] = queue.SimpleQueue()
        self.start()

    def run(self) -> None:
        while task := self.tasks.get():
            try:
                self.results.put((task(), None))
            except RuntimeError as error:
                self.results.put((None, str(error)))
            del task  # and with it the caller's tensors
