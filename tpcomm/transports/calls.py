"""Calls as ranks compare them and as errors show them."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from tpcomm.bootstrap.group import Group
from tpcomm.errors import MismatchError
from tpcomm.sharding import Parts

# Calls keep their order, and are numbered, within a queue; one thread at a time is in each. The
# collectives share the queue None. Each direction and peer has its own, ("send", peer) or
# ("recv", peer), so that two ranks can both start a send before either receives.
QueueKey = tuple[str, int] | None
Lane = QueueKey


class Call(NamedTuple):
    """What the ranks in a call must agree on."""

    name: str
    dtype: torch.dtype | None = None
    shape: Sequence[int] | None = None
    op: str | None = None
    root: int | None = None
    parts: Parts | None = None

    def __str__(self) -> str:
        words = []
        if self.dtype is not None:
            shape = self.shape if self.parts is None else self.parts.shape
            dtype = str(self.dtype).removeprefix("torch.")
            words.append(dtype if shape is None else f"{dtype}{list(shape)}")
        if self.op is not None:
            words.append(self.op)
        if self.root is not None:
            words.append(f"root {self.root}")
        if self.parts is not None:
            words.append(f"dim {self.parts.dim}, sizes {list(self.parts.sizes)}")
        return f"{self.name}({', '.join(words)})"


def digest(call: Call) -> str:
    """Equal for calls that match, as a send does its receive."""
    paired = call._replace(name="send") if call.name == "recv" else call
    return hashlib.blake2b(str(paired).encode(), digest_size=16).hexdigest()


def title(call: Call, lane: Lane, number: int) -> str:
    """For example "call 3, all_reduce(float32[4], sum)". Each lane counts its calls from 1."""
    if lane is None:
        return f"call {number}, {call}"
    return f"{lane[0]} {number} {'to' if lane[0] == 'send' else 'from'} rank {lane[1]}, {call}"


def mismatch(group: Group, calls: Mapping[int, str]) -> MismatchError:
    lines = [f"  {group.describe([rank])}: {calls[rank]}" for rank in sorted(calls)]
    return MismatchError("\n".join(["the ranks made different calls:", *lines]))
