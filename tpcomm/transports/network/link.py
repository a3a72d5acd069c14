"""All that tpcomm asks of gloo and MPI: messages between pairs of ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor

NOTE_BYTES = 3072  # small enough that MPI sends it without waiting for the receiver
PATIENCE = 0.1  # seconds between looks at the peers while waiting

Messages = Sequence[tuple[int, Tensor]]  # each a peer, and contiguous host memory that is not empty


class LinkError(Exception):
    """The library's own account of a failure, which names no rank."""


class Link(ABC):
    """Any thread may call it. Messages between two ranks with one tag arrive in order."""

    @abstractmethod
    def transfer(
        self, sends: Messages, receives: Messages, tag: int, check: Callable[[], None]
    ) -> None:
        """Move all the messages at once. `tag` is 0 or 1.

        While it waits it answers Ctrl-C, and calls `check` about every `PATIENCE` seconds. If it
        raises, the link is good for notes only, and memory is safe from it only after `close`.
        """

    @abstractmethod
    def send_note(self, peer: int, note: bytes) -> None:
        """Never waits or raises. A peer gets one note at most: `NOTE_BYTES` bytes, none zero."""

    @abstractmethod
    def new_notes(self) -> dict[int, bytes]:
        """The notes that arrived since the last look, by sender. Never waits."""

    def is_broken(self, peer: int) -> bool:
        """Whether the connection to `peer` is known to have ended."""
        return False

    @abstractmethod
    def close(self, stranded: bool) -> None:
        """Never waits for a peer. `stranded` says that some peer may never finish the job."""
