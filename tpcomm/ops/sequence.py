"""The two fused matmuls of sequence parallelism. Each is the other's backward.

A backward makes all its collective calls whichever inputs need gradients, so ranks that differ
in that stay in step.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tpcomm import kernels
from tpcomm.communicator import Communicator, Sizes
from tpcomm.kernels import Weight
from tpcomm.ops import chunked
from tpcomm.ops.collectives import all_gather, all_reduce, reduce_scatter, scatter
from tpcomm.ops.library import CommRef, comm_from, define, ref_of, runs_directly
from tpcomm.ops.matmul import (
    as_matrix,
    autocast,
    check_given,
    check_linear,
    contiguous,
    local_linear,
    weight_grad,
)
from tpcomm.ops.shapes import gather_sizes, resized, scatter_sizes
from tpcomm.resolve import CommLike, resolve
from tpcomm.sharding import Parts, wrap_dim


def all_gather_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    dim: int = 0,
    sizes: Sizes = None,
    *,
    comm: CommLike = None,
) -> Tensor:
    """Collective. `F.linear(all_gather(x, dim, sizes), weight, bias)`.

    Backward gives the gradient of `x` by `linear_reduce_scatter`. Only this rank's part of `x` is
    saved, and it is gathered again for the gradient of `weight`.

    Args:
        x: This rank's tokens, with all input features.
        weight: [this rank's output features, input features].
        bias: [this rank's output features].
        dim: The dimension of the tokens. It is not the last.
        sizes: Each rank's length along `dim`, if they differ.
        comm: The ranks. By default, the default communicator.

    Returns:
        All tokens, with this rank's output features.

    Raises:
        TypeError, ValueError: The operands' dtypes, devices or shapes do not fit each other.
    """
    comm = resolve(comm)
    check_given(x, weight)
    direct = runs_directly(x, weight, bias)
    dim = _sequence_dim(x, dim)
    x, weight, bias = autocast(x, weight, bias)
    if direct:
        return _all_gather_linear(x, weight, bias, dim, sizes, False, comm)[0]
    sizes = gather_sizes(x, dim, sizes, comm)
    return _all_gather_linear_op(x, weight, bias, dim, sizes, False, ref_of(comm))[0]


def linear_reduce_scatter(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    dim: int = 0,
    sizes: Sizes = None,
    *,
    comm: CommLike = None,
) -> Tensor:
    """Collective. `reduce_scatter(F.linear(x, weight), dim, sizes) + bias`.

    In backward one `all_gather_linear` serves the gradients of `x` and `weight`.

    Args:
        x: All tokens, with this rank's input features.
        weight: [output features, this rank's input features].
        bias: [output features], replicated. Its gradient is summed over the ranks.
        dim: The dimension of the tokens. It is not the last.
        sizes: Each rank's length along `dim`. By default, as `torch.tensor_split` cuts.
        comm: The ranks. By default, the default communicator.

    Returns:
        This rank's tokens, with all output features.

    Raises:
        TypeError, ValueError: The operands' dtypes, devices or shapes do not fit each other.
    """
    comm = resolve(comm)
    check_given(x, weight)
    direct = runs_directly(x, weight, bias)
    dim = _sequence_dim(x, dim)
    x, weight, bias = autocast(x, weight, bias)
    if direct:
        return _linear_reduce_scatter(x, weight, bias, dim, sizes, comm)
    sizes = scatter_sizes(x, dim, sizes, comm)
    return _linear_reduce_scatter_op(x, weight, bias, dim, sizes, ref_of(comm))


def all_gather_linears(
    x: Tensor,
    layers: Sequence[tuple[Tensor, Tensor | None]],
    dim: int,
    sizes: Sequence[int],
    comm: Communicator,
) -> tuple[Tensor, list[Tensor]]:
    """Collective. `all_gather_linear` for several weights and biases, with one gather.

    Returns:
        The gathered `x`, which is replicated, and each layer's output. Backward keeps neither.
    """
    narrowed, *operands = autocast(x, *(each for layer in layers for each in layer))
    whole, *outs = _GatherForLayers.apply(narrowed, dim, list(sizes), comm, *operands)
    return whole.to(x.dtype), outs


class _GatherForLayers(torch.autograd.Function):
    """`operands` are weights and biases in turn. The first layer's matmul overlaps the gather."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dim: int, sizes: list[int], comm: Communicator, *operands: Any
    ) -> tuple[Tensor, ...]:
        ctx.dim, ctx.sizes, ctx.comm = dim, sizes, comm
        ctx.save_for_backward(x, *operands[::2])
        first, *others = zip(operands[::2], operands[1::2], strict=True)
        out, whole = _all_gather_linear_op(x, *first, dim, sizes, True, ref_of(comm))
        return whole, out, *(local_linear(whole, Weight(weight), bias) for weight, bias in others)

    @staticmethod
    def backward(ctx: Any, grad_whole: Tensor, *grads: Tensor) -> tuple:
        x, *weights = ctx.saved_tensors
        dim, sizes, comm, needed = ctx.dim, ctx.sizes, ctx.comm, ctx.needs_input_grad[4:]
        term = as_matrix(grads[0]) @ weights[0]
        for grad, weight in zip(grads[1:], weights[1:], strict=True):
            term.addmm_(as_matrix(grad), weight)
        grad_x = reduce_scatter(term.view(grad_whole.shape), dim, sizes, comm=comm)
        grad_x = grad_x + scatter(grad_whole, dim, sizes, comm=comm)
        whole = all_gather(x, dim, sizes, "sum", comm=comm)
        of_operands = []
        for grad, for_weight, for_bias in zip(grads, needed[::2], needed[1::2], strict=True):
            of_operands.append(weight_grad(grad, whole) if for_weight else None)
            of_operands.append(as_matrix(grad).sum(0) if for_bias else None)
        return grad_x, None, None, None, *of_operands


def _sequence_dim(x: Tensor, dim: int) -> int:
    dim = wrap_dim(dim, x.ndim)
    if dim == x.ndim - 1:
        raise ValueError(f"dim {dim} holds the features of x: choose a dimension before it")
    return dim


def _to_rows(x: Tensor, parts: Parts) -> tuple[Tensor, list[int]]:
    """`x` as a matrix in which each rank's rows are consecutive, and how many each rank has."""
    if x.ndim == 2:
        return contiguous(x), list(parts.sizes)
    across = math.prod(resized(x.shape[:-1], parts.dim, 1))
    return contiguous(as_matrix(x.movedim(parts.dim, 0))), [size * across for size in parts.sizes]


def _from_rows(matrix: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    """Undoes `_to_rows`. The result has `shape`, but for its features."""
    if len(shape) == 2:
        return matrix
    moved = matrix.view(shape[dim], *shape[:dim], *shape[dim + 1 : -1], matrix.shape[1])
    return moved.movedim(0, dim).contiguous()


def _hook_operands(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    transposed = weight.stride() == (1, weight.shape[0])  # as in backward; the hooks take it so
    weight = weight.resolve_neg() if transposed else contiguous(weight)
    return weight, None if bias is None else contiguous(bias)


def _in_chunks(x: Tensor, dim: int, intermediate_bytes: int) -> bool:
    """Where the ranks' rows are not consecutive, reordering them would cost more than it saves."""
    return intermediate_bytes >= chunked.MIN_BYTES and x.is_cpu and math.prod(x.shape[:dim]) == 1


def _all_gather_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dim: int,
    sizes: Sizes,
    keep: bool,
    comm: Communicator,
) -> tuple[Tensor, Tensor | None]:
    """The product, and with `keep` the gathered `x`."""
    fused = comm.transport_for(x).fused
    check_linear(x, weight, bias)
    if sizes is None:
        gathered_bytes = x.nbytes * comm.size
    else:
        gathered_bytes = math.prod(resized(x.shape, dim, sum(sizes))) * x.itemsize
    if fused.overlaps or (not keep and _in_chunks(x, dim, gathered_bytes)):
        parts = Parts.of_part(x.shape, dim, sizes, comm.rank, comm.size)
        own, rows = _to_rows(x, parts)
        whole = x.new_empty((sum(rows), x.shape[-1])) if keep else None
        if fused.overlaps:
            out = fused.all_gather_linear(own, *_hook_operands(weight, bias), rows, whole)
        else:
            out = chunked.all_gather_linear(own, weight, bias, rows, comm)
        if out is not None:
            whole = None if whole is None else _from_rows(whole, parts.shape, dim)
            return _from_rows(out, parts.shape, dim), whole
    whole = comm.all_gather(x, dim, sizes)
    return kernels.linear(whole, Weight(weight), bias), whole if keep else None


def _gather_kernel(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    out, whole = _all_gather_linear(x, *others)
    return out, x.new_empty(0) if whole is None else whole


def _linear_reduce_scatter(
    x: Tensor, weight: Tensor, bias: Tensor | None, dim: int, sizes: Sizes, comm: Communicator
) -> Tensor:
    fused = comm.transport_for(x).fused
    product_bytes = check_linear(x, weight, bias) * math.prod(x.shape[:-1]) * x.itemsize
    if x.dtype is torch.float16 and comm.size > 1:
        out = comm.reduce_scatter(kernels.linear_in_fp32(x, Weight(weight)), dim, sizes)
        return (out if bias is None else out.add_(bias)).to(x.dtype)
    if fused.overlaps or _in_chunks(x, dim, product_bytes):
        parts = Parts.of_whole(x.shape, dim, sizes, comm.size)
        whole, rows = _to_rows(x, parts)
        if fused.overlaps:
            out = fused.linear_reduce_scatter(whole, *_hook_operands(weight, bias), rows)
        else:
            out = chunked.linear_reduce_scatter(whole, weight, bias, rows, comm)
        if out is not None:
            return _from_rows(out, parts.part_shape(comm.rank), dim)
    out = comm.reduce_scatter(kernels.linear(x, Weight(weight)), dim, sizes)
    return out if bias is None else out.add_(bias)


def _fake_gather(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dim: int,
    sizes: Sequence[int],
    keep: bool,
    ref: CommRef,
) -> tuple[Tensor, Tensor]:
    shape = resized(x.shape, dim, sum(sizes))
    out = x.new_empty(resized(shape, -1, check_linear(x, weight, bias)))
    return out, x.new_empty(shape if keep else 0)


def _fake_scatter(
    x: Tensor, weight: Tensor, bias: Tensor | None, dim: int, sizes: Sequence[int], ref: CommRef
) -> Tensor:
    shape = resized(x.shape, dim, sizes[ref[1]])
    return x.new_empty(resized(shape, -1, check_linear(x, weight, bias)))


def _save(ctx: Any, inputs: tuple, output: Any) -> None:
    x, weight, bias, *ctx.options = inputs
    ctx.has_bias = bias is not None
    ctx.save_for_backward(x, weight)


def _gather_backward(ctx: Any, grad: Tensor, grad_whole: Tensor) -> tuple:
    x, weight = ctx.saved_tensors
    dim, sizes, kept, ref = ctx.options
    comm = comm_from(ref)
    grad_x = linear_reduce_scatter(grad, weight.t(), None, dim, sizes, comm=comm)
    if kept:
        grad_x = grad_x + reduce_scatter(grad_whole, dim, sizes, comm=comm)
    whole = all_gather(x, dim, sizes, "sum", comm=comm)
    grad_weight = weight_grad(grad, whole) if ctx.needs_input_grad[1] else None
    grad_bias = as_matrix(grad).sum(0) if ctx.has_bias else None
    return grad_x, grad_weight, grad_bias, None, None, None, None


def _scatter_backward(ctx: Any, grad: Tensor) -> tuple:
    x, weight = ctx.saved_tensors
    dim, sizes, ref = ctx.options
    grad_x, whole = _all_gather_linear_op(grad, weight.t(), None, dim, sizes, True, ref)
    grad_weight = weight_grad(whole, x) if ctx.needs_input_grad[1] else None
    grad_bias = all_reduce(as_matrix(grad).sum(0), comm=comm_from(ref)) if ctx.has_bias else None
    return grad_x, grad_weight, grad_bias, None, None, None


_OPERANDS = "Tensor x, Tensor weight, Tensor? bias, int dim, SymInt[] sizes"
_all_gather_linear_op = define(
    f"all_gather_linear({_OPERANDS}, bool keep, int[] comm) -> (Tensor, Tensor)",
    _gather_kernel,
    _fake_gather,
    _gather_backward,
    _save,
)
_linear_reduce_scatter_op = define(
    f"linear_reduce_scatter({_OPERANDS}, int[] comm) -> Tensor",
    _linear_reduce_scatter,
    _fake_scatter,
    _scatter_backward,
    _save,
)
