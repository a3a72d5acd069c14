"""`tpcomm.all_reduce` with a gradient, beside the autograd function that a user would write."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tpcomm import ops
from tpcomm.bench import baselines
from tpcomm.bench.collectives import Case
from tpcomm.bench.measure import Contender


class _OverTorch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _over_mpi(world: Any) -> Callable[[Tensor], Tensor]:
    class OverMpi(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            total = torch.empty_like(x)
            world.Allreduce(x.detach().numpy(), total.numpy())
            return total

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            return grad

    return OverMpi.apply


class DifferentiableCase(Case):
    """The forward pass of a sum, which allocates its result and records it for autograd."""

    variant = " with a gradient"

    def contenders(self, world: Any) -> list[Contender]:
        def on_tpcomm(x: Tensor) -> Tensor:
            return ops.all_reduce(x, comm=self.comm)

        found = [self._summing("tpcomm", on_tpcomm, is_baseline=False)]
        if world is not None:
            found.append(self._summing(baselines.MPI, _over_mpi(world), is_baseline=True))
        name = baselines.torch_name(self.comm)
        return [*found, self._summing(name, _OverTorch.apply, is_baseline=True)]

    def _summing(self, name: str, total_of: Callable, *, is_baseline: bool) -> Contender:
        x = self.input.clone().requires_grad_()

        def is_right(total: Tensor) -> bool:
            (grad,) = torch.autograd.grad(total, x, self.input)
            return self.is_expected(total.detach()) and torch.equal(grad, self.input)

        rewrite = partial(x.detach().copy_, self.input)
        return Contender(name, partial(total_of, x), is_right, rewrite, is_baseline=is_baseline)
