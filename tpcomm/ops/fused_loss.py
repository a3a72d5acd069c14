"""A head's sharded matmul fused with the loss, a block of rows at a time.

The gradient of a summed loss is known, but for a factor, as soon as a block's logits are. So
forward computes it, and the three matmuls are those of the unfused pair. Otherwise backward
computes the logits again.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tpcomm import kernels
from tpcomm.communicator import Communicator
from tpcomm.kernels import Weight
from tpcomm.ops.collectives import all_reduce_grad
from tpcomm.ops.cross_entropy import (
    Targets,
    check_options,
    locate_targets,
    mean_loss,
    row_losses,
    row_maxima,
)
from tpcomm.ops.library import define, needs_grad, ref_of
from tpcomm.ops.matmul import as_matrix, autocast, check_given, check_stored_linear, input_grad
from tpcomm.ops.quantized import quantized_product
from tpcomm.resolve import CommLike, resolve
from tpcomm.sharding import split_sizes

# Each block reads the weight and rewrites its gradient, which fewer rows would not pay for. The
# GPU's figure is an estimate. Neither depends on the vocabulary, of which the ranks' shares differ.
_CPU_BLOCK_ROWS = 256
_GPU_BLOCK_ROWS = 1024


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor | Weight,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    scale: float = 1.0,
    softcap: float | None = None,
    comm: CommLike = None,
) -> Tensor:
    """Collective. `F.cross_entropy` of a vocabulary-parallel head's logits, which are never kept.

    A rank holds its logits for 256 rows at a time, or 1,024 on a GPU. With `reduction="none"` or in
    fp16, backward computes them again; otherwise forward computes the gradients too. Backward sums
    the gradient of `x` over the ranks. There is no second derivative.

    Args:
        x: [..., input features], replicated.
        weight: [this rank's run of the vocabulary, input features]. The runs are in rank order, and
            may differ in length.
        target: [...], replicated.
        bias: [this rank's run of the vocabulary].
        ignore_index, label_smoothing, reduction: As in `F.cross_entropy`.
        scale: Multiplies the logits, as the inverse of a temperature does.
        softcap: Makes the scaled logits `softcap * tanh(logits / softcap)`.
        comm: The ranks. By default, the default communicator.

    Returns:
        The replicated loss, computed in at least fp32.

    Raises:
        IndexError: A target is outside the vocabulary.
        TypeError, ValueError: The operands or an option do not fit.
    """
    comm = resolve(comm)
    values, stored_as = weight if isinstance(weight, Weight) else Weight(weight)
    check_given(x, values, target)
    check_options(target, label_smoothing, reduction)
    x, values, bias = autocast(x, values, bias)
    if check_stored_linear(x, Weight(values, stored_as), bias) == 0:
        raise ValueError("each rank needs one or more tokens of the vocabulary")
    if target.shape != x.shape[:-1] or target.device != x.device:
        raise ValueError(
            f"x of shape {tuple(x.shape)} on {x.device} needs a target of shape "
            f"{tuple(x.shape[:-1])} there, not {tuple(target.shape)} on {target.device}"
        )
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None, not {softcap}")
    # An fp16 gradient would underflow without the factor that a GradScaler gives it in backward.
    summed = reduction != "none" and x.dtype is not torch.float16
    operands = as_matrix(all_reduce_grad(x, comm=comm)), values, bias
    wanted = [summed and each is not None and needs_grad(each) for each in operands]
    options = stored_as, ignore_index, float(label_smoothing), float(scale), float(softcap or 0)
    loss = _op(*operands, target.reshape(-1), None, summed, wanted, *options, ref_of(comm))[0]
    if reduction == "none":
        return loss.view(target.shape)
    return loss.sum() if reduction == "sum" else mean_loss(loss.sum(), target != ignore_index)


def _losses_and_gradients(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    target: Tensor,
    grad_losses: Tensor | None,
    summed: bool,
    wanted: list[bool],
    stored_as: str,
    ignore_index: int,
    label_smoothing: float,
    scale: float,
    softcap: float,
    comm: Communicator,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The rows' losses, or if `summed` their sum, and the gradients of `x`, `values` and `bias`.

    The gradients are those of the losses' sum, weighted by `grad_losses`. One that is not `wanted`
    is an empty tensor. A `softcap` of 0 is none.
    """
    weight, wide = Weight(values, stored_as), _wide(x)
    targets = locate_targets(target, len(values), ignore_index, comm)
    losses = x.new_zeros(len(x), dtype=wide)
    grad_x = x.new_zeros(x.shape if wanted[0] else 0)
    grad_weight = x.new_zeros(values.shape if wanted[1] else 0, dtype=wide)
    grad_bias = x.new_zeros(len(values) if wanted[2] else 0, dtype=wide)
    # Ignored rows are skipped, except on a GPU, whose host would have to wait to count them.
    rows = targets.counted.nonzero()[:, 0] if x.is_cpu else torch.arange(len(x), device=x.device)
    blocks = math.ceil(len(rows) / (_CPU_BLOCK_ROWS if x.is_cpu else _GPU_BLOCK_ROWS))
    sizes = split_sizes(len(rows), blocks) if blocks else ()
    buffer = x.new_empty((max(sizes, default=0), len(values)), dtype=wide)
    for block in rows.split_with_sizes(sizes):
        inputs, own = x[block], targets.of_rows(block)
        logits = _logits(inputs, weight, bias, buffer[: len(block)])
        slope = _scale_and_cap_(logits, scale, softcap)
        logits.sub_(row_maxima(logits, comm))
        losses[block], denominators = row_losses(logits, own, label_smoothing, comm)
        if not any(wanted):
            continue
        factors = own.counted.to(wide) * scale
        if grad_losses is not None:
            factors = torch.where(own.counted, factors * grad_losses[block], 0)
        grad = _logit_gradients_(logits, denominators, own, label_smoothing, factors)
        if slope is not None:
            grad.mul_(slope)
        if wanted[2]:
            grad_bias += grad.sum(0)
        grad = grad.to(x.dtype)
        if wanted[0]:
            grad_x[block] = input_grad(grad, weight)
        if wanted[1] and x.dtype is wide:
            grad_weight.addmm_(grad.T, inputs)
        elif wanted[1]:
            grad_weight += kernels.linear(grad.T, Weight(inputs.T))
    loss = losses.sum() if summed else losses
    return loss, grad_x, grad_weight.to(x.dtype), grad_bias.to(x.dtype)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _logits(x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor) -> Tensor:
    if weight.format != "dense":  # not by the kernels for inference, which may round x
        out.copy_(quantized_product(x, weight, transposed=True))
    elif x.dtype is not out.dtype:
        out.copy_(kernels.linear(x, weight))
    else:
        torch.mm(x, weight.values.T, out=out)
    return out if bias is None else out.add_(bias)


def _scale_and_cap_(logits: Tensor, scale: float, softcap: float) -> Tensor | None:
    """Gives the slope of the cap, if there is one."""
    if not softcap:
        if scale != 1:
            logits.mul_(scale)
        return None
    slope = logits.mul_(scale / softcap).tanh_().square().neg_().add_(1)
    logits.mul_(softcap)
    return slope


def _logit_gradients_(
    numerators: Tensor, denominators: Tensor, targets: Targets, smoothing: float, factors: Tensor
) -> Tensor:
    """Each row's factor, times its softmax less its smoothed target."""
    grad = numerators.mul_((factors / denominators)[:, None])
    if smoothing:
        grad.sub_((factors * smoothing / targets.vocabulary)[:, None])
    chosen = factors * targets.held * (smoothing - 1)
    return grad.scatter_add_(1, targets.column[:, None], chosen[:, None])


def _fake(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    target: Tensor,
    grad_losses: Tensor | None,
    summed: bool,
    wanted: list[bool],
    *options: Any,
) -> tuple[Tensor, ...]:
    shapes = x.shape, values.shape, values.shape[:1]
    grads = (x.new_empty(shape if want else 0) for shape, want in zip(shapes, wanted, strict=True))
    return x.new_empty(() if summed else x.shape[:1], dtype=_wide(x)), *grads


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    x, values, bias, target, _, ctx.summed, _, *ctx.options = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # the zeros would be as large as the weight
    ctx.save_for_backward(*output[1:] if ctx.summed else (x, values, bias, target))


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "linear_cross_entropy has no second derivative: use vocab_parallel_cross_entropy"
        )
    wanted = list(ctx.needs_input_grad[:3])
    if grad is None:
        grads: Any = [None] * 3
    elif ctx.summed:
        grads = [each * grad for each in ctx.saved_tensors]
    else:
        grads = _op(*ctx.saved_tensors, grad, False, wanted, *ctx.options)[1:]
    return *(each if want else None for each, want in zip(grads, wanted, strict=True)), *[None] * 10


_op = define(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target,"
    " Tensor? grad_losses, bool summed, bool[] wanted, str format, int ignore_index,"
    " float label_smoothing, float scale, float softcap, int[] comm)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _losses_and_gradients,
    _fake,
    _backward,
    _save,
)
