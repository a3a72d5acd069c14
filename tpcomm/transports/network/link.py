"""All that tpcomm asks of gloo and MPI: messages between pairs of ranks."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import inf

from torch import Tensor

NOTE_BYTES = 3072  # small enough that MPI sends it without waiting for the receiver
NOTES_IN_FLIGHT = 3  # to one peer, at most: a question, an answer and a last note
NOTE_TAG, SIGNAL_TAG, UNUSED_TAG, _FIRST_DATA_TAG = range(4)
POLL_SECONDS = 0.1  # between looks at the peers while waiting
_SPIN_SECONDS = 0.002
_LONGEST_NAP = 0.005

Messages = Sequence[tuple[int, Tensor]]  # each a peer, and contiguous host memory that is not empty


def poll_until(is_done: Callable[[], bool], check: Callable[[], None], limit: float = inf) -> bool:
    """Spin, and then nap, until `is_done` or for `limit` seconds. Calls `check` now and then."""
    start = checked = time.monotonic()
    while not is_done():
        now = time.monotonic()
        if now - start >= limit:
            return False
        if now - start < _SPIN_SECONDS:
            os.sched_yield()
            continue
        if now - checked > POLL_SECONDS:
            checked = now
            check()
        time.sleep(min((now - start) / 32, _LONGEST_NAP))
    return True


class LinkError(Exception):
    """The library's own account of a failure, which names no rank."""


class Link(ABC):
    """Any thread may call it. Messages between two ranks with one tag arrive in order."""

    largest_tag: int

    def tag(self, label: int | None) -> int:
        """Labels share a tag only if they are an even number apart, as large as the tags' range.

        None labels a signal.
        """
        if label is None:
            return SIGNAL_TAG
        span = (self.largest_tag - _FIRST_DATA_TAG) & ~1
        return _FIRST_DATA_TAG + label % span

    @abstractmethod
    def transfer(
        self, sends: Messages, receives: Messages, label: int | None, check: Callable[[], None]
    ) -> None:
        """Move all the messages at once, with the `tag` of `label`.

        While it waits it answers Ctrl-C, and calls `check` about every `POLL_SECONDS`. If it
        raises, the link is good for notes only, and memory is safe from it only after `close`.
        """

    @abstractmethod
    def take_signal(self, peer: int) -> bool:
        """Receive a signal, which is one byte that is not zero, if one has come. Never waits.

        Sending a signal may wait until its receiver has first looked for it.
        """

    @abstractmethod
    def send_note(self, peer: int, note: bytes) -> None:
        """Never waits or raises. A note has `NOTE_BYTES` bytes, none of them zero."""

    @abstractmethod
    def new_notes(self) -> list[tuple[int, bytes]]:
        """The notes that arrived since the last look, in order, with their senders. Never waits."""

    def is_broken(self, peer: int) -> bool:
        """Whether the connection to `peer` is known to have ended."""
        return False

    @abstractmethod
    def close(self, *, stranded: bool, quiet: bool) -> None:
        """Never waits for a peer.

        Args:
            stranded: Some peer may never finish the job.
            quiet: No call is running here, and no peer will send again.
        """
