"""Makes the gradient of a parameter that several ranks hold equal to the unsharded model's.

The sum is a node of the graph, so it sees one backward's gradient before that is accumulated.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tpcomm.communicator import Communicator
from tpcomm.nn.layout import Layout, record_layout, recorded_layouts
from tpcomm.ops.collectives import all_reduce, all_reduce_grad
from tpcomm.ops.library import needs_grad
from tpcomm.ops.shapes import resized
from tpcomm.resolve import CommLike, resolve


def synced(parameter: Tensor, layout: Layout, comm: Communicator) -> Tensor:
    """`parameter` for use in a forward: backward sums its gradient where `layout` needs that."""
    if layout.sum_grad:
        return all_reduce_grad(parameter, comm=comm)
    if layout.split is not None and layout.split.shared and needs_grad(parameter):
        return _SumShared.apply(parameter, layout, comm)
    return parameter


class _SumShared(torch.autograd.Function):
    """Backward all-reduces the shared indices alone. A rank gives zeros for those it lacks."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, layout: Layout, comm: Communicator) -> Tensor:
        ctx.layout, ctx.comm = layout, comm
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        dim, split, comm = ctx.layout.dim, ctx.layout.split, ctx.comm
        places, total = [], 0
        for low, high in split.shared:
            for start, local, length in split.pieces(comm.rank):
                if start <= low < start + length:
                    places.append((total, local + low - start, high - low))
            total += high - low
        shared = grad.new_zeros(resized(grad.shape, dim, total))
        for slot, local, length in places:
            shared.narrow(dim, slot, length).copy_(grad.narrow(dim, local, length))
        shared, grad = all_reduce(shared, comm=comm), grad.clone()
        for slot, local, length in places:
            grad.narrow(dim, local, length).copy_(shared.narrow(dim, slot, length))
        return grad, None, None


def sum_gradients(module: nn.Module, *, comm: CommLike = None) -> nn.Module:
    """Sum over the ranks the gradients of a replicated module that acts on sharded activations.

    That is a per-head norm, or a norm between sequence-parallel layers. In place; returns `module`.
    """
    comm = resolve(comm)
    for holder in module.modules():
        own = dict(holder.named_parameters(recurse=False))
        if own and not recorded_layouts(holder):
            for name, parameter in own.items():
                record_layout(holder, name, Layout(parameter.shape, sum_grad=True), comm)
            holder.forward = functools.partial(_synced_forward, holder, holder.forward, comm)
    return module


def _synced_forward(
    module: nn.Module, forward: Callable, comm: Communicator, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    slots: dict[str, Any] = module._parameters
    originals = {name: slots[name] for name in recorded_layouts(module)}
    try:
        for name, parameter in originals.items():
            slots[name] = all_reduce_grad(parameter, comm=comm)
        return forward(*args, **kwargs)
    finally:
        for name, parameter in originals.items():
            slots[name] = parameter
