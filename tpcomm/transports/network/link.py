"""All that tpcomm asks of gloo and MPI: messages between pairs of ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor

NOTE_BYTES = 3072  # small enough that MPI sends it without waiting for the receiver
NOTES_IN_FLIGHT = 3  # to one peer, at most: a question, an answer and a last note
NOTE_TAG, UNUSED_TAG, _FIRST_DATA_TAG = 0, 1, 2
POLL_SECONDS = 0.1  # between looks at the peers while waiting

Messages = Sequence[tuple[int, Tensor]]  # each a peer, and contiguous host memory that is not empty


class LinkError(Exception):
    """The library's own account of a failure, which names no rank."""


class Link(ABC):
    """Any thread may call it. Messages between two ranks with one tag arrive in order."""

    largest_tag: int

    def tag(self, label: int, nbytes: int) -> int:
        """A message fits only a receive of its label and size, unless two tags collide.

        Labels that differ in their lowest bit never share a tag.
        """
        span = (self.largest_tag - _FIRST_DATA_TAG) & ~1
        return _FIRST_DATA_TAG + (label + 2 * 0x9E3779B1 * nbytes) % span

    @abstractmethod
    def transfer(
        self, sends: Messages, receives: Messages, label: int, check: Callable[[], None]
    ) -> None:
        """Move all the messages at once, each with the `tag` of `label` and its size.

        While it waits it answers Ctrl-C, and calls `check` about every `POLL_SECONDS`. If it
        raises, the link is good for notes only, and memory is safe from it only after `close`.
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
