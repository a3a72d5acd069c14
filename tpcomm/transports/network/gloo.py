"""The transport over gloo, which ships with torch and needs only TCP."""

import contextlib
import os
import queue
import secrets
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch.distributed import PrefixStore, ProcessGroupGloo

from tpcomm.bootstrap.deadline import Deadline
from tpcomm.bootstrap.group import Group
from tpcomm.errors import CommError, CommTimeoutError
from tpcomm.torch_private import gloo_options
from tpcomm.transports.network.link import (
    NOTE_BYTES,
    NOTE_TAG,
    NOTES_IN_FLIGHT,
    POLL_SECONDS,
    SIGNAL_TAG,
    UNUSED_TAG,
    Link,
    LinkError,
    Messages,
)
from tpcomm.transports.network.transport import NetworkTransport

T = TypeVar("T")

# When a wait of gloo's times out, it closes every connection. Its clock runs on while the process
# is stopped, so tpcomm keeps the deadlines itself.
_NEVER = timedelta(seconds=1e8)


class GlooTransport(NetworkTransport):
    name = "gloo"

    def __init__(self, group: Group) -> None:
        super().__init__(group, GlooLink(group))
        self._take_shortcuts()

    def _open_like(self, group: Group) -> "GlooTransport":
        return GlooTransport(group)


class GlooLink(Link):
    largest_tag = 2**31 - 1

    def __init__(self, group: Group) -> None:
        self._peers = [rank for rank in range(group.size) if rank != group.rank]
        self._waiters: list[_Waiter] = []
        self._idle: list[_Waiter] = []
        # gloo moves a note only while its `Work` is held, and cannot tell when it has.
        self._notes_sent: dict[int, deque] = defaultdict(lambda: deque(maxlen=NOTES_IN_FLIGHT))
        self._inboxes: dict[int, deque[tuple[bytearray, Any]]] = defaultdict(deque)
        self._signals: dict[int, tuple[bytearray, Any]] = {}
        self._gloo: Any = None
        try:
            self._gloo = self._connect(group)
            for peer in self._peers * NOTES_IN_FLIGHT:
                self._inboxes[peer].append(self._expect(peer, NOTE_TAG, NOTE_BYTES))
            group.exchange("gloo's connections", None)
        except BaseException as error:
            self.close(stranded=True, quiet=False)
            if isinstance(error, CommError) or not isinstance(error, RuntimeError | LinkError):
                raise
            raise CommError(
                f"gloo could not connect {group.describe([group.rank])}, at {group.address}, to "
                f"its peers; GLOO_SOCKET_IFNAME chooses another interface. gloo says: {error}"
            ) from None

    def _connect(self, group: Group) -> ProcessGroupGloo:
        prefix = group.exchange("gloo start-up", secrets.token_hex(8))[0]
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        where = {"interface": interface} if interface else {"hostname": group.address}
        options = gloo_options(
            ProcessGroupGloo.create_device(**where, lazy_init=False),
            threads=1,  # they run gloo's collectives, which are not used
            timeout=timedelta(seconds=min(group.timeout + 10, 1e8)),  # for connecting
        )
        store = PrefixStore(f"gloo-{prefix}", group.store)
        deadline = Deadline(group.timeout)

        def check() -> None:
            if deadline.left <= 0:
                raise CommTimeoutError(
                    f"gloo did not connect {group.describe([group.rank])}, at {group.address}, to "
                    f"its peers in {group.timeout:g} s; GLOO_SOCKET_IFNAME chooses the interface"
                )

        return self._interruptibly(
            lambda: ProcessGroupGloo(store, group.rank, group.size, options), check
        )

    def transfer(
        self, sends: Messages, receives: Messages, label: int | None, check: Callable[[], None]
    ) -> None:
        gloo, tag = self._gloo, self.tag(label)
        if gloo is None:
            raise LinkError("the link is closed")
        try:
            works = [gloo.recv([x], peer, tag) for peer, x in receives]
            works += [gloo.send([x], peer, tag) for peer, x in sends]
        except RuntimeError as error:
            raise LinkError(f"gloo says: {error}") from None
        self._interruptibly(lambda: [work.wait(_NEVER) for work in works], check)

    def _interruptibly(self, blocking: Callable[[], T], check: Callable[[], None]) -> T:
        """gloo's waits ignore signals and cannot be polled, so another thread makes them."""
        try:
            waiter = self._idle.pop()
        except IndexError:
            waiter = _Waiter()
            self._waiters.append(waiter)
        waiter.tasks.put(blocking)
        while True:
            try:
                result, error = waiter.results.get(timeout=POLL_SECONDS)
                break
            except queue.Empty:
                pass
            check()
        self._idle.append(waiter)
        if error is not None:
            raise LinkError(f"gloo says: {error}")
        return result

    def send_note(self, peer: int, note: bytes) -> None:
        if self._gloo is None:
            return
        with contextlib.suppress(RuntimeError):
            text = torch.frombuffer(bytearray(note), dtype=torch.uint8)
            self._notes_sent[peer].append(self._gloo.send([text], peer, NOTE_TAG))

    def new_notes(self) -> list[tuple[int, bytes]]:
        notes = []
        for peer, inbox in list(self._inboxes.items()):
            while inbox and 0 not in inbox[0][0]:
                notes.append((peer, bytes(inbox.popleft()[0])))
                with contextlib.suppress(RuntimeError):  # the connection has ended
                    inbox.append(self._expect(peer, NOTE_TAG, NOTE_BYTES))
        return notes

    def take_signal(self, peer: int) -> bool:
        has_come = peer in self._signals and self._signals[peer][0] != b"\0"
        if has_come:
            del self._signals[peer]
        # If the connection has ended, `is_broken` tells; and a signal that came first still counts.
        if peer not in self._signals and self._gloo is not None:
            with contextlib.suppress(RuntimeError):
                self._signals[peer] = self._expect(peer, SIGNAL_TAG, 1)
        return has_come

    def _expect(self, peer: int, tag: int, nbytes: int) -> tuple[bytearray, Any]:
        """Zeroed memory, which gloo's thread fills with no help from ours, and its receive."""
        memory = bytearray(nbytes)
        return memory, self._gloo.recv([torch.frombuffer(memory, dtype=torch.uint8)], peer, tag)

    def is_broken(self, peer: int) -> bool:
        return self._await_nothing(peer) is None

    def _await_nothing(self, peer: int) -> Any:
        """A receive that will never finish; None if gloo refuses it."""
        gloo = self._gloo
        with contextlib.suppress(RuntimeError):
            return gloo and gloo.recv([torch.empty(1, device="cpu")], peer, UNUSED_TAG)
        return None

    def close(self, *, stranded: bool, quiet: bool) -> None:
        # A wait that times out is gloo's only way to close its connections and end other waits.
        for work in filter(None, map(self._await_nothing, self._peers)):
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(milliseconds=1))
        for waiter in self._waiters:
            waiter.tasks.put(None)
        for waiter in self._waiters:
            waiter.join(POLL_SECONDS)  # one that is inside a message is left behind
        self._notes_sent.clear()
        self._inboxes.clear()
        self._signals.clear()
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
