"""Makes the gradient of a parameter that several ranks hold equal to the unsharded model's.

The sum is a node of the graph, so it sees one backward's gradient before that is accumulated.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from tpcomm.torch_private import parameter_table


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
    names = {
        holder: [name for name, _ in holder.named_parameters(recurse=False)]
        for holder in module.modules()
        if not recorded_layouts(holder)
    }
    sum_named_gradients(names, [module], resolve(comm))
    return module


def sum_named_gradients(
    names: Mapping[nn.Module, Sequence[str]], roots: Iterable[nn.Module], comm: Communicator
) -> None:
    """`sum_gradients` for the parameters that `names` lists, by the module that holds them.

    Any module in `roots` may read a child's weight without calling the child, as
    `nn.MultiheadAttention` does.
    """
    names = {holder: own for holder, own in names.items() if own}
    for holder, own in names.items():
        vars(holder).setdefault("_tpcomm_synced", {})
        for name in own:
            record_layout(holder, name, Layout(getattr(holder, name).shape, sum_grad=True), comm)
    for parent in dict.fromkeys([*names, *(each for root in roots for each in root.modules())]):
        if holders := [holder for holder in parent.modules() if holder in names]:
            parent.forward = functools.partial(_synced_forward, holders, parent.forward, comm)


def count_once(holder: nn.Module, names: Sequence[str], comm: Communicator) -> None:
    """Have `forward` see zeros for these parameters, which are terms of a sum, except on rank 0.

    Call it before their gradients are summed.
    """
    if names and comm.rank > 0:
        holder.forward = functools.partial(_zeroed_forward, holder, names, holder.forward)


def _zeroed_forward(
    holder: nn.Module, names: Sequence[str], forward: Callable, /, *args: Any, **kwargs: Any
) -> Any:
    slots = parameter_table(holder)
    originals = {name: slots[name] for name in names}
    try:
        for name, parameter in originals.items():
            slots[name] = parameter * 0  # in the graph, so that this rank joins the gradient's sum
        return forward(*args, **kwargs)
    finally:
        for name, parameter in originals.items():
            slots[name] = parameter


def _synced_forward(
    holders: list[Any], forward: Callable, comm: Communicator, /, *args: Any, **kwargs: Any
) -> Any:
    """Run `forward` with the parameters of `holders` replaced by their `synced` views."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    replaced = []
    try:
        for holder in holders:
            slots, views = parameter_table(holder), holder._tpcomm_synced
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
