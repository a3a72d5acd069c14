"""Chooses a kernel by device and weight format.

A device's module has `FORMATS`, the weight formats that it reads, and any of these functions. Each
gives a new contiguous tensor, or None, having done nothing, for operands that it has no code for.
The operands are plain tensors that need no gradient; see `definitions` for their shapes.
"""

import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tpcomm.kernels import blocks, cpu, cuda, definitions
from tpcomm.kernels.operands import HeadNorms, Heads, Norm, Weight
from tpcomm.torch_private import without_autocast

_DEVICES: dict[str, ModuleType] = {"cpu": cpu, "cuda": cuda}


def linear(
    x: Tensor, weight: Weight, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """`definitions.linear`, for operands that are known to fit each other."""
    return _run("linear", weight, x, weight, bias, residual)


def linear_in_fp32(x: Tensor, weight: Weight) -> Tensor:
    """`linear` of fp16 operands, not rounded to fp16.

    For a rank's term of a sum, which may lie beyond fp16's range although the sum does not.
    """
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    with without_autocast():
        products = [
            torch.mm(rows, block.T, out_dtype=torch.float32)
            if x.is_cuda
            else rows.float() @ block.float().T
            for _, block in widened_blocks(weight, x.dtype)
        ]
    out = products[0] if len(products) == 1 else torch.cat(products, 1)
    return out.view(*x.shape[:-1], len(weight.values))


def norm_linear(
    x: Tensor, norm: Norm, weight: Weight, bias: Tensor | None = None, gated: bool = False
) -> Tensor:
    """`definitions.norm_linear`."""
    return _run("norm_linear", weight, x, norm, weight, bias, gated)


def cached_attention(
    qkv: Tensor,
    rotary: Tensor,
    heads: Heads,
    cache: Tensor,
    positions: Tensor,
    norms: HeadNorms | None = None,
) -> Tensor:
    """`definitions.cached_attention`."""
    return _run("cached_attention", None, qkv, rotary, heads, cache, positions, norms)


def widen(weight: Weight, dtype: torch.dtype) -> Tensor:
    """`definitions.widen`."""
    return (cuda if weight.values.is_cuda else definitions).widen(weight, dtype)


def widened_blocks(weight: Weight, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """`weight.matrix(dtype)` in runs of rows, each with its place, in bounded memory."""
    if weight.format == "dense":
        yield slice(None), weight.values
        return
    for rows, block in blocks.blocks_of(weight, dtype):
        yield rows, widen(block, dtype)


def _run(name: str, weight: Weight | None, x: Tensor, *others: Any) -> Tensor:
    device: Any = cpu if x.is_cpu else _DEVICES.get(x.device.type)  # `device.type` is slow
    kernel = getattr(device, name, None)
    if kernel is not None and (weight is None or weight.format in device.FORMATS):
        if (out := kernel(x, *others)) is not None:
            return out
    return getattr(definitions, name)(x, *others)
