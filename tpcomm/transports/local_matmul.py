"""A rank's own matmul, with no gradient, by the fastest way that its device has."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tpcomm._C import kernels
from tpcomm.torch_private import cpu_multiplies_natively

# Up to here, passes of the few-row kernel cost less than converting the weight.
_MAX_ROWS_IN_PASSES = 6 * kernels.MAX_ROWS
_WIDENED_ELEMENTS = 2**20  # of the weight at one time
_MIN_WIDENED_ROWS = 256  # torch packs x anew for each block


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of operands that are known to fit each other. The result is contiguous."""
    if not x.is_cpu:
        return F.linear(x, weight, bias).contiguous()
    out = x.new_empty(*x.shape[:-1], weight.shape[0])
    if not _natively(out, x, weight, bias):
        rows = math.prod(x.shape[:-1])
        linear_into(out.view(rows, weight.shape[0]), x.reshape(rows, x.shape[-1]), weight, bias)
    return out


def linear_into(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` of matrices on the CPU."""
    emulated = _is_emulated(x.dtype)
    most, step = _MAX_ROWS_IN_PASSES if emulated else kernels.MAX_ROWS, kernels.MAX_ROWS
    passes = (slice(first, first + step) for first in range(0, len(x), step))
    if len(x) <= most and all(_natively(out[rows], x[rows], weight, bias) for rows in passes):
        return out
    if emulated:
        return _widened(out, x, weight, bias)
    if bias is None:
        return torch.mm(x, weight.T, out=out)
    return torch.addmm(bias, x, weight.T, out=out)


@functools.cache
def _is_emulated(dtype: torch.dtype) -> bool:
    """Whether torch lacks a fast matmul of this type here. Widening is 3 to 8 times as fast."""
    if dtype not in (torch.bfloat16, torch.float16):
        return False
    return not (torch.backends.mkldnn.is_available() and cpu_multiplies_natively(dtype))


def _natively(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """False if the few-row kernel has no code for these operands."""
    if x.is_neg() or weight.is_neg() or (bias is not None and bias.is_neg()):
        return False
    return kernels.norm_linear(x, None, 0.0, weight, bias, False, out, torch.get_num_threads())


def _widened(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In fp32, a block of the weight at a time. Each element is rounded once, as it would be."""
    wide = x.float()
    step = max(_WIDENED_ELEMENTS // max(x.shape[1], 1), _MIN_WIDENED_ROWS)
    for first in range(0, len(weight), step):
        block = slice(first, first + step)
        product = torch.mm(wide, weight[block].float().T, out=wide.new_empty(0))  # never autocast
        out[:, block] = product if bias is None else product.add_(bias[block])
    return out
