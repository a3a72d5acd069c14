"""An all-reduce fused with the matmul before it, or with the norm after it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpcomm import kernels
from tpcomm._C.replay import CallList
from tpcomm.communicator import Communicator
from tpcomm.kernels import Weight
from tpcomm.ops.collectives import all_reduce, all_reduce_grad
from tpcomm.ops.library import CommRef, comm_from, define, ref_of, runs_directly
from tpcomm.ops.matmul import (
    as_matrix,
    autocast,
    check_floats,
    check_given,
    check_linear,
    check_operand,
    check_stored_linear,
    contiguous,
    weight_grad,
)
from tpcomm.ops.quantized import is_trained_through, quantized_product
from tpcomm.ops.recording import recordable
from tpcomm.resolve import CommLike, resolve
from tpcomm.torch_private import in_autocast, without_autocast
from tpcomm.transports.base import Transport

_FEW_ROWS = 16  # the most that the devices' own matmuls take


def linear_all_reduce(
    x: Tensor,
    weight: Tensor | Weight,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    comm: CommLike = None,
) -> Tensor:
    """Collective. `all_reduce(F.linear(x, weight)) + bias + residual`. Backward sends nothing.

    Args:
        x: [..., this rank's input features].
        weight: [output features, this rank's input features].
        bias: [output features], replicated.
        residual: Of the result's shape, replicated.
        comm: The ranks. By default, the default communicator.

    Returns:
        [..., output features], the same on all ranks.

    Raises:
        TypeError, ValueError: The operands' dtypes, devices or shapes do not fit each other.
    """
    comm = resolve(comm)
    stored = weight if isinstance(weight, Weight) else Weight(weight)
    if x is None or weight is None:  # which `runs_directly` allows
        check_given(x, stored.values)
    direct = runs_directly(x, stored.values, bias, residual)
    if is_trained_through(x, stored):
        (x,) = autocast(x)
        check_stored_linear(x, stored, None)
        term = quantized_product(x, stored, transposed=True, in_fp32=x.dtype is torch.float16)
        out = all_reduce(term, comm=comm).to(x.dtype)
        out = out if bias is None else out + bias.to(out.dtype)
        return out if residual is None else out + residual
    if in_autocast():
        x, matrix, bias = autocast(x, stored.matrix(x.dtype), bias)
        stored = Weight(matrix)
    if residual is not None and residual.dtype is not x.dtype:
        return linear_all_reduce(x, stored, bias, comm=comm) + residual
    if direct:
        return _recordable_linear_all_reduce(x, stored, bias, residual, comm)
    return _linear_all_reduce_op(x, stored.matrix(x.dtype), bias, residual, ref_of(comm))


def all_reduce_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, *, comm: CommLike = None
) -> tuple[Tensor, Tensor]:
    """Collective. An all-reduce, a residual and an RMS norm in one pass. Backward sends nothing.

    Args:
        x: This rank's term.
        residual: Of the shape of `x`, replicated.
        weight: The norm's, for the last dimension; replicated.
        eps: Added to the mean square.
        comm: The ranks. By default, the default communicator.

    Returns:
        `(rms_norm(h) * weight, h)`, for `h = all_reduce(x) + residual`.

    Raises:
        TypeError, ValueError: The operands' dtypes, devices or shapes do not fit each other.
    """
    comm = resolve(comm)
    check_given(x, residual, weight)
    direct = runs_directly(x, residual, weight)
    if not x.dtype == residual.dtype == weight.dtype:  # as under autocast
        total = all_reduce(x, comm=comm) + residual
        return F.rms_norm(total, total.shape[-1:], None, eps) * weight, total
    if direct:
        return _all_reduce_rms_norm(x, residual, weight, eps, comm)
    return _all_reduce_rms_norm_op(x, residual, weight, eps, ref_of(comm))


def _linear_all_reduce(
    x: Tensor, weight: Weight, bias: Tensor | None, residual: Tensor | None, comm: Communicator
) -> Tensor:
    transport = comm.transport_for(x)
    features = check_stored_linear(x, weight, bias)
    if (values := contiguous(weight.values)) is not weight.values:
        weight = weight._replace(values=values)
    if bias is not None:
        bias = contiguous(bias)
    if residual is not None:
        *rows, _ = x.shape  # slicing a torch.Size is slower
        check_operand("residual", residual, (*rows, features), x)
        residual = contiguous(residual)
    out = transport.fused.linear_all_reduce(contiguous(x), weight, bias, residual)
    if x.dtype is not torch.float16 or comm.size == 1:
        return _sum_of_terms(x, weight, bias, residual, transport) if out is None else out
    # A term that is rounded to fp16 may overflow. On the CPU, where fp32 terms are slow, the
    # replicated sum tells all ranks whether one has. A GPU's host would have to wait for that sum.
    if out is None and x.is_cpu:
        out = _sum_of_terms(x, weight, bias, residual, transport)
    if out is None or (x.is_cpu and not out.isfinite().all()):
        out = _sum_of_fp32_terms(x, weight, bias, residual, transport)
    return out


def _sum_of_terms(
    x: Tensor, weight: Weight, bias: Tensor | None, residual: Tensor | None, transport: Transport
) -> Tensor:
    # On a GPU each addition would be a launch, so rank 0's matmul makes them before the sum.
    # On the CPU they follow it, which rounds a large residual fewer times.
    addends = (bias, residual) if x.is_cuda and transport.rank == 0 else ()
    out = kernels.linear(x, weight, *addends)
    transport.all_reduce(out, out, "sum")
    for addend in () if x.is_cuda else (bias, residual):
        if addend is not None:
            out += addend
    return out


def _sum_of_fp32_terms(
    x: Tensor, weight: Weight, bias: Tensor | None, residual: Tensor | None, transport: Transport
) -> Tensor:
    if weight.format != "dense" and x.numel() <= _FEW_ROWS * x.shape[-1]:
        out = kernels.linear(x.float(), weight)  # which reads the weight as it is stored
    else:
        out = kernels.linear_in_fp32(x, weight)
    transport.all_reduce(out, out, "sum")
    for addend in bias, residual:
        if addend is not None:
            out += addend
    return out.to(x.dtype)


def _dense_linear_all_reduce(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return _linear_all_reduce(x, Weight(weight), *others)


def _native_linear_all_reduce(
    calls: CallList,
    out: Tensor,
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    residual: Tensor | None,
    comm: Communicator,
) -> bool:
    return comm.transport_for(x).fused.record_linear_all_reduce(
        calls, x, weight, bias, residual, out
    )


def _fake_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], check_linear(x, weight, bias)))


def _save_linear(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, weight, _, _, ctx.ref = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple:
    x, weight = ctx.saved_tensors
    for_x, for_weight, for_bias, for_residual, _ = ctx.needs_input_grad
    own = all_reduce_grad(grad, comm=comm_from(ctx.ref))
    return (
        own @ weight if for_x else None,
        weight_grad(own, x) if for_weight else None,
        as_matrix(grad).sum(0) if for_bias else None,
        grad if for_residual else None,
        None,
    )


def _all_reduce_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, comm: Communicator
) -> tuple[Tensor, Tensor]:
    transport = comm.transport_for(x)
    check_floats(x)
    check_operand("residual", residual, x.shape, x)
    check_operand("weight", weight, x.shape[-1:], x)
    fused = transport.fused.all_reduce_rms_norm(
        contiguous(x), contiguous(residual), contiguous(weight), eps
    )
    if fused is not None:
        return fused
    total = comm.all_reduce(x).add_(residual)
    with without_autocast():
        return F.rms_norm(total, weight.shape, weight, eps), total


def _fake_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, ref: CommRef
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _save_norm(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    _, _, weight, ctx.eps, ctx.ref = inputs
    ctx.save_for_backward(output[1], weight)


def _norm_backward(ctx: Any, grad_normed: Tensor, grad_total: Tensor) -> tuple:
    total, weight = ctx.saved_tensors
    wide = torch.promote_types(total.dtype, torch.float32)
    total, grad_normed = total.to(wide), grad_normed.to(wide)
    scale = torch.rsqrt(total.square().mean(-1, keepdim=True) + ctx.eps)
    unit, grad_unit = total * scale, grad_normed * weight
    along = (grad_unit * unit).mean(-1, keepdim=True)
    grad = (scale * (grad_unit - unit * along) + grad_total).to(weight.dtype)
    grad_weight = as_matrix(grad_normed * unit).sum(0).to(weight.dtype)
    return all_reduce_grad(grad, comm=comm_from(ctx.ref)), grad, grad_weight, None, None


_recordable_linear_all_reduce = recordable(_linear_all_reduce, _native_linear_all_reduce)
_linear_all_reduce_op = define(
    "linear_all_reduce(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, int[] comm)"
    " -> Tensor",
    _dense_linear_all_reduce,
    _fake_linear,
    _linear_backward,
    _save_linear,
)
_all_reduce_rms_norm_op = define(
    "all_reduce_rms_norm(Tensor x, Tensor residual, Tensor weight, float eps, int[] comm)"
    " -> (Tensor, Tensor)",
    _all_reduce_rms_norm,
    _fake_norm,
    _norm_backward,
    _save_norm,
)
