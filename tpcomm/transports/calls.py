"""The description of a call: what the ranks must agree on, and what an error shows.

csrc/core/call.h has the same description, in the same words, for native code.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tpcomm.sharding import Parts

# Calls keep their order, and are numbered, within a queue; one thread at a time is in each. The
# collectives share the queue None. Each direction and peer has its own, ("send", peer) or
# ("recv", peer), so that two ranks can both start a send before either receives.
QueueKey = tuple[str, int] | None

_SHOWN = 8  # lengths of a shape, or sizes of parts
_RANK_ARGUMENTS = {"broadcast": "root", "send": "dst", "recv": "src"}


class Call(NamedTuple):
    """Prints as "all_reduce(float32[2, 3], sum)"."""

    name: str
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] | None = None
    op: str | None = None
    rank: int | None = None  # the root, or the peer of a message
    parts: Parts | None = None

    @classmethod
    def of_all_to_all(cls, src: torch.Tensor) -> "Call":
        return cls("all_to_all", src.dtype, (-1, *src.shape[1:]))  # the ranks' lengths may differ

    @property
    def queue(self) -> QueueKey:
        if self.rank is None or self.name == "broadcast":
            return None
        return self.name, self.rank

    def numbered(self, number: int) -> str:
        """As errors show it. Each queue counts its calls from 1."""
        return f"#{number} {self}"

    def __str__(self) -> str:
        if self.dtype is None:
            return self.name
        shape = self.shape if self.parts is None else self.parts.shape
        words = [str(self.dtype).removeprefix("torch.") + ("" if shape is None else _list(shape))]
        if self.op is not None:
            words.append(self.op)
        if self.rank is not None:
            words.append(f"{_RANK_ARGUMENTS[self.name]}={self.rank}")
        if self.parts is not None:
            words.append(f"dim={self.parts.dim}, sizes={_list(self.parts.sizes)}")
        return f"{self.name}({', '.join(words)})"


@functools.lru_cache(1024)
def digest(call: Call) -> int:
    """56 bits that cover every detail. They are equal for a send and the receive that fits it."""
    if call.queue is not None:
        call = call._replace(name="send", rank=None)
    lengths = [call.shape or (), *((call.parts.shape, call.parts.sizes) if call.parts else ())]
    dim = call.parts and call.parts.dim
    text = f"{call.name} {call.dtype} {call.op} {call.rank} {dim} {list(map(list, lengths))}"
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "little")


def _list(numbers: Sequence[int]) -> str:
    more = ["..."] if len(numbers) > _SHOWN else []
    return f"[{', '.join([*map(str, numbers[:_SHOWN]), *more])}]"
