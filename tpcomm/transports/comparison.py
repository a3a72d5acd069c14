"""`check=True`: the messages by which the ranks compare a call before they make it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tpcomm.blame import mismatch
from tpcomm.bootstrap.group import Group
from tpcomm.transports.calls import Call, QueueKey, digest

_RECORD_BYTES = 256  # a call's digest, then as much of its text as fits

Counts = tuple[Sequence[int], Sequence[int]]  # of an all-to-all: elements for, and from, each rank

# For the queue None it gives all ranks' tensors, stacked. For a message's queue it passes the
# sender's tensor to the receiver, and gives it.
Exchange = Callable[[Tensor, QueueKey], Tensor]


def compare(
    group: Group, exchange: Exchange, call: Call, number: int, counts: Counts | None = None
) -> None:
    """Raise `MismatchError` if the ranks' calls differ. Of a message, only the receiver does."""
    text, queue = call.numbered(number), call.queue
    record = f"{digest(call)} {text}".encode()[:_RECORD_BYTES].ljust(_RECORD_BYTES)
    theirs = exchange(torch.frombuffer(bytearray(record), dtype=torch.uint8), queue).numpy()
    if queue is None:
        records = dict(enumerate(map(bytes, theirs)))
    else:
        records = {group.rank: record, queue[1]: bytes(theirs)}
    calls = {rank: each.decode().rstrip().partition(" ") for rank, each in records.items()}
    if len({each[0] for each in calls.values()}) > 1:
        raise mismatch(group, {rank: each[2] for rank, each in calls.items()})
    if counts is not None:
        table = exchange(torch.tensor(counts, device="cpu"), None)
        if not torch.equal(table[:, 0], table[:, 1].T):
            lines = [f"{text} sends {s} elements and expects {r}" for s, r in table.tolist()]
            raise mismatch(group, dict(enumerate(lines)))
