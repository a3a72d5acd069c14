"""How the kernels are told about a weight, a norm and a rank's attention heads."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# For each format, the matrix that its stored values stand for, given the activations' dtype.
_DECODERS: dict[str, Callable[[Tensor, torch.dtype], Tensor]] = {"dense": lambda values, _: values}


class Weight(NamedTuple):
    """A linear layer's matrix, as it is stored. csrc/core/weight.h is its twin in C++.

    Attributes:
        values: A row for each output feature. If dense, the matrix [out, in] itself.
        format: How a row encodes its numbers. A new format needs an entry in `_DECODERS`, and then
            runs by the definitions until a device lists it in its `FORMATS`.
    """

    values: Tensor
    format: str = "dense"

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """The matrix [out, in] that activations of `dtype` are multiplied by."""
        return _DECODERS[self.format](self.values, dtype)


class Norm(NamedTuple):
    """An RMS norm over the last dimension: `x / sqrt(mean(x ** 2) + eps) * weight`."""

    weight: Tensor
    eps: float


HeadNorms = tuple[Norm, Norm]  # of each query head, and of each key head


class Heads(NamedTuple):
    """A rank's attention heads. Query head h reads KV head `(h + skipped) // group`.

    Attributes:
        query: How many query heads the rank has.
        kv: How many KV heads they read.
        group: The most query heads that read one KV head.
        skipped: By how many heads the first group is short, because a lower rank has them.
        dim: The size of a head.
    """

    query: int
    kv: int
    group: int
    skipped: int
    dim: int

    @classmethod
    def of(cls, kv_index: list[int], dim: int) -> "Heads":
        """From the KV head of each query head. Only the first and last groups may be partial."""
        sizes = [kv_index.count(head) for head in range(kv_index[-1] + 1)]
        return cls(len(kv_index), len(sizes), max(sizes), max(sizes) - sizes[0], dim)
