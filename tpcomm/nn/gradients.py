"""Makes the gradient of a parameter that several ranks hold equal to the unsharded model's.

The sum is a node of the graph, so it sees one backward's gradient before that is accumulated.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tpcomm.communicator import Communicator
from tpcomm.nn.layout import Layout, record_layout, recorded_layouts
from tpcomm.nn.shards import is_dtensor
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

    Args:
        module: Such as a per-head norm, or a norm between sequence-parallel layers. Parallel layers
            inside it are left alone.
        comm: By default, the default communicator.

    Returns:
        `module`, changed in place.
    """
    comm, added = resolve(comm), set()
    for holder in module.modules():
        if not recorded_layouts(holder):
            for name, parameter in holder.named_parameters(recurse=False):
                record_layout(holder, name, Layout(parameter.shape, sum_grad=True), comm)
                added.add(holder)
    # A parent may read a child's weight without calling it, as nn.MultiheadAttention does.
    for parent in module.modules():
        if holders := [holder for holder in parent.modules() if holder in added]:
            _wrap_forward(parent, holders, comm)
    return module


def sum_own_gradients(holder: nn.Module, names: Iterable[str], comm: Communicator) -> None:
    """`sum_gradients` for those of a module's own parameters that `names` lists."""
    for name in names:
        record_layout(holder, name, Layout(getattr(holder, name).shape, sum_grad=True), comm)
    _wrap_forward(holder, [holder], comm)


def _wrap_forward(module: nn.Module, holders: list[nn.Module], comm: Communicator) -> None:
    for holder in holders:
        vars(holder).setdefault("_tpcomm_synced", {})
    module.forward = functools.partial(_synced_forward, holders, module.forward, comm)


def _synced_forward(
    holders: list[Any], forward: Callable, comm: Communicator, /, *args: Any, **kwargs: Any
) -> Any:
    """Run `forward` with the parameters of `holders` replaced by their `synced` views."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    replaced = []
    try:
        for holder in holders:
            slots, views = holder._parameters, holder._tpcomm_synced
            for name, layout in recorded_layouts(holder).items():
                parameter = slots[name]
                # A parent's forward may have replaced it already. FSDP2 may not yet have joined it.
                if (
                    layout.sum_grad
                    and parameter is not views.get(name)
                    and not is_dtensor(parameter)
                ):
                    slots[name] = views[name] = all_reduce_grad(parameter, comm=comm)
                    replaced.append((slots, views, name, parameter))
        return forward(*args, **kwargs)
    finally:
        for slots, views, name, parameter in replaced:
            slots[name], views[name] = parameter, None
