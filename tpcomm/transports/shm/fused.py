"""The fused operations over shared memory.

torch's matmul is given no memory that the peers map. On lines that another core has touched it
loses more time than the collective's copy takes.
"""

import math

import torch
from torch import Tensor

from tpcomm._C import shm
from tpcomm._C.kernels import MAX_ROWS
from tpcomm._C.replay import CallList
from tpcomm.kernels import Weight, cpu, linear
from tpcomm.transports.fused import Fused

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class ShmFused(Fused):
    def __init__(self, team: shm.Team) -> None:
        self._team = team

    def linear_all_reduce(
        self, x: Tensor, weight: Weight, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor | None:
        leading, columns = x.shape[:-1], weight.values.shape[0]
        rows = math.prod(leading)
        if x.dtype not in _KERNEL_DTYPES or rows * columns == 0:
            return None
        if rows > MAX_ROWS or weight.format not in cpu.FORMATS:
            out = linear(x, weight)
            self._team.all_reduce_add(out, bias, residual, out)
            return out
        out = x.new_empty((*leading, columns)) if residual is None else torch.empty_like(residual)
        self._team.linear_all_reduce(x, weight, bias, residual, out, torch.get_num_threads())
        return out

    def record_all_reduce(self, calls: CallList, x: Tensor) -> bool:
        return calls.all_reduce(self._team, x)

    def record_linear_all_reduce(
        self,
        calls: CallList,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        residual: Tensor | None,
        out: Tensor,
    ) -> bool:
        few_rows = 0 < out.numel() <= MAX_ROWS * out.shape[-1]
        if not (few_rows and x.dtype in _KERNEL_DTYPES):
            return False
        return calls.linear_all_reduce(self._team, x, weight, bias, residual, out)

    def all_reduce_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor] | None:
        if x.dtype not in _KERNEL_DTYPES:
            return None
        normed, summed = torch.empty_like(x), torch.empty_like(x)
        self._team.all_reduce_rms_norm(x, residual, weight, eps, normed, summed)
        return normed, summed
