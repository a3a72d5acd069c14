"""How the kernels are told about a weight, a norm and a rank's attention heads."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tpcomm.kernels import quantized


class Weight(NamedTuple):
    """A linear layer's matrix, as it is stored. csrc/core/weight.h is its twin in C++.

    Attributes:
        values: As many rows as there are output features. If dense, the matrix [out, in] itself.
        format: "dense", or one of `quantized.FORMATS`. A format runs by the definitions on a device
            that does not list it in its own `FORMATS`.
    """

    values: Tensor
    format: str = "dense"

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """The matrix [out, in] that activations of `dtype` are multiplied by."""
        if self.format == "dense":
            return self.values
        return quantized.dequantize(self.values, self.format, dtype)

    def rows(self, index: Tensor, dtype: torch.dtype, padding: int | None = None) -> Tensor:
        """`matrix(dtype)[index]`. The row `padding` gets no gradient."""
        if self.format == "dense":
            return F.embedding(index, self.values, padding)
        return quantized.dequantize_rows(self.values, index, self.format, dtype)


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
