"""Differentiable, out-of-place collectives.

A tensor is either replicated, and then every rank holds its whole gradient, or a rank's own. Each
backward is the collective that goes the other way between the two kinds, so derivatives of any
order are right.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tpcomm.communicator import Communicator, Sizes
from tpcomm.ops.library import (
    CommRef,
    comm_from,
    define,
    needs_grad,
    only_autograd_records,
    ref_of,
    runs_directly,
)
from tpcomm.ops.matmul import check_given
from tpcomm.ops.shapes import gather_sizes, resized, scatter_sizes
from tpcomm.resolve import CommLike, resolve
from tpcomm.sharding import Parts, wrap_dim
from tpcomm.torch_private import bare_apply


def all_reduce(
    x: Tensor, op: str = "sum", grad: str = "identity", *, comm: CommLike = None
) -> Tensor:
    """Collective. Reduce a tensor over the ranks, with a gradient.

    Args:
        x: This rank's term, of one shape and dtype on all ranks.
        op: sum, avg, min, max or prod. Only the first two have gradients.
        grad: With "identity" all ranks go on to the same loss, and its gradient passes through.
            With "sum" each rank has its own loss, and backward sums their gradients.
        comm: The ranks. By default, the default communicator.

    Returns:
        A new tensor, the same on all ranks.

    Raises:
        ValueError: `op` or `grad` is unknown, or `x` needs a gradient that `op` lacks.
    """
    comm = resolve(comm)
    if grad not in ("identity", "sum"):
        raise ValueError(f"grad is {grad!r}: choose 'identity' or 'sum'")
    if op == "sum" and only_autograd_records(x):
        return _sum_eagerly(x, comm, grad)
    if runs_directly(x):
        return comm.all_reduce(x, op)
    if op not in ("sum", "avg") and needs_grad(x):
        raise ValueError(f"only sum and avg have gradients, not {op!r}: detach the tensor first")
    return _all_reduce_op(x, op, grad, ref_of(comm))


def all_reduce_grad(x: Tensor, *, comm: CommLike = None) -> Tensor:
    """Mark where a replicated tensor enters code in which each rank does a part of the work.

    Forward sends nothing. Backward is collective, and sums the gradient over the ranks.

    Args:
        x: A tensor that is the same on all ranks.
        comm: The ranks. By default, the default communicator.

    Returns:
        `x`, unchanged.
    """
    comm = resolve(comm)
    check_given(x)
    if not needs_grad(x) or runs_directly(x):
        return x
    return _all_reduce_grad_op(x, ref_of(comm))


def all_gather(
    x: Tensor,
    dim: int = 0,
    sizes: Sizes = None,
    grad: str = "split",
    *,
    comm: CommLike = None,
) -> Tensor:
    """Collective. Join the ranks' tensors in rank order, with a gradient.

    Args:
        x: This rank's part.
        dim: The dimension to join along.
        sizes: Each rank's length along `dim`, if they differ.
        grad: With "split" all ranks go on to the same loss, and each takes its part of the
            gradient. With "sum" each rank has its own loss, and the gradient is reduce-scattered.
        comm: The ranks. By default, the default communicator.

    Returns:
        The joined tensor, the same on all ranks.

    Raises:
        ValueError: `dim`, `sizes` or `grad` does not fit.
    """
    comm = resolve(comm)
    if grad not in ("split", "sum"):
        raise ValueError(f"grad is {grad!r}: choose 'split' or 'sum'")
    if runs_directly(x):
        return comm.all_gather(x, dim, sizes)
    if x.ndim == 0:
        x = x.unsqueeze(0)
    dim = wrap_dim(dim, x.ndim)
    return _all_gather_op(x, dim, gather_sizes(x, dim, sizes, comm), grad, ref_of(comm))


def reduce_scatter(
    x: Tensor, dim: int = 0, sizes: Sizes = None, *, comm: CommLike = None
) -> Tensor:
    """Collective. Sum a tensor over the ranks, and keep this rank's part. Backward all-gathers.

    Args:
        x: This rank's term, of one shape and dtype on all ranks.
        dim: The dimension to cut along.
        sizes: Each rank's length along `dim`. By default, as `torch.tensor_split` cuts.
        comm: The ranks. By default, the default communicator.

    Returns:
        This rank's part of the sum.

    Raises:
        ValueError: `dim` or `sizes` does not fit.
    """
    comm = resolve(comm)
    if runs_directly(x):
        return comm.reduce_scatter(x, dim, sizes)
    dim = wrap_dim(dim, x.ndim)
    return _reduce_scatter_op(x, dim, scatter_sizes(x, dim, sizes, comm), ref_of(comm))


def scatter(x: Tensor, dim: int = 0, sizes: Sizes = None, *, comm: CommLike = None) -> Tensor:
    """Take this rank's part of a replicated tensor. Forward sends nothing; backward all-gathers.

    Args:
        x: A tensor that is the same on all ranks.
        dim: The dimension to cut along.
        sizes: Each rank's length along `dim`. By default, as `torch.tensor_split` cuts.
        comm: The ranks. By default, the default communicator.

    Returns:
        A copy of this rank's part.

    Raises:
        ValueError: `dim` or `sizes` does not fit.
    """
    comm = resolve(comm)
    check_given(x)
    if runs_directly(x):
        return _scatter(x, dim, sizes, comm)
    dim = wrap_dim(dim, x.ndim)
    return _scatter_op(x, dim, scatter_sizes(x, dim, sizes, comm), ref_of(comm))


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _scatter(x: Tensor, dim: int, sizes: Sizes, comm: Communicator) -> Tensor:
    parts = Parts.of_whole(x.shape, dim, sizes, comm.size)
    return _copy(x.narrow(dim, sum(parts.sizes[: comm.rank]), parts.sizes[comm.rank]))


def _fake_same(x: Tensor, *options: Any) -> Tensor:
    return x.new_empty(x.shape)


def _fake_whole(x: Tensor, dim: int, sizes: Sequence[int], *options: Any) -> Tensor:
    return x.new_empty(resized(x.shape, dim, sum(sizes)))


def _fake_part(x: Tensor, dim: int, sizes: Sequence[int], ref: CommRef) -> Tensor:
    return x.new_empty(resized(x.shape, dim, sizes[ref[1]]))


def _all_reduce_backward(ctx: Any, grad: Tensor) -> tuple:
    op, rule, ref = ctx.options
    comm = comm_from(ref)
    if rule == "sum":
        return all_reduce(grad, op, "sum", comm=comm), None, None, None
    return all_reduce_grad(grad / comm.size if op == "avg" else grad, comm=comm), None, None, None


class _Sum(torch.autograd.Function):
    """The commonest op. The eager path of `define` would take longer than a small sum does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, comm: Communicator, rule: str) -> Tensor:
        ctx.options = "sum", rule, ref_of(comm)
        return comm.all_reduce(x)

    backward = staticmethod(_all_reduce_backward)


_sum_eagerly = bare_apply(_Sum)


def _all_reduce_grad_backward(ctx: Any, grad: Tensor) -> tuple:
    return all_reduce(grad, comm=comm_from(ctx.options[0])), None


def _all_gather_backward(ctx: Any, grad: Tensor) -> tuple:
    dim, sizes, rule, ref = ctx.options
    cut = reduce_scatter if rule == "sum" else scatter
    return cut(grad, dim, sizes, comm=comm_from(ref)), None, None, None, None


def _gather_backward(rule: str, ctx: Any, grad: Tensor) -> tuple:
    dim, sizes, ref = ctx.options
    return all_gather(grad, dim, sizes, rule, comm=comm_from(ref)), None, None, None


_all_reduce_op = define(
    "all_reduce(Tensor x, str op, str grad, int[] comm) -> Tensor",
    lambda x, op, grad, comm: comm.all_reduce(x, op),
    _fake_same,
    _all_reduce_backward,
)
_all_reduce_grad_op = define(
    "all_reduce_grad(Tensor x, int[] comm) -> Tensor",
    lambda x, comm: _copy(x),
    _fake_same,
    _all_reduce_grad_backward,
    eager_kernel=lambda x, comm: x,  # an ordered operator has to copy
)
_all_gather_op = define(
    "all_gather(Tensor x, int dim, SymInt[] sizes, str grad, int[] comm) -> Tensor",
    lambda x, dim, sizes, grad, comm: comm.all_gather(x, dim, sizes),
    _fake_whole,
    _all_gather_backward,
)
_reduce_scatter_op = define(
    "reduce_scatter(Tensor x, int dim, SymInt[] sizes, int[] comm) -> Tensor",
    lambda x, dim, sizes, comm: comm.reduce_scatter(x, dim, sizes),
    _fake_part,
    lambda ctx, grad: _gather_backward("sum", ctx, grad),
)
_scatter_op = define(
    "scatter(Tensor x, int dim, SymInt[] sizes, int[] comm) -> Tensor",
    _scatter,
    _fake_part,
    lambda ctx, grad: _gather_backward("split", ctx, grad),
)
