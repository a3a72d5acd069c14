"""A frozen, quantised linear layer that passes gradients on to its input.

Autograd would keep the widened matrix of each layer until backward, and so the whole unquantised
model. This operator keeps the stored bytes, and widens them again, a block at a time.
"""

from typing import Any

import torch
from torch import Tensor

from tpcomm import kernels
from tpcomm.kernels import Weight, memory, quantized
from tpcomm.ops.library import needs_grad
from tpcomm.torch_private import without_autocast

_TRIMMED_BYTES = 2**18  # smaller activations leave holes that are not worth the call


class TrainingWeight(Weight):
    """The weight of a layer in training mode, which rounds no activations as the kernels may."""


def is_trained_through(x: Tensor, weight: Weight) -> bool:
    """Whether a layer takes `quantized_product`, and not the kernels for inference."""
    if weight.format == "dense":
        return False
    # GRPO samples in training mode, and each token would widen the whole model.
    return needs_grad(x) or (isinstance(weight, TrainingWeight) and x.shape[-2:-1] != (1,))


def quantized_product(x: Tensor, weight: Weight, transposed: bool, in_fp32: bool = False) -> Tensor:
    """`x @ weight.matrix(x.dtype)`, or with its `transposed` matrix. Backward is the other one.

    With `in_fp32`, the blocks of a `transposed` matrix go to `kernels.linear_in_fp32`.
    """
    return _product(x, weight.values, weight.format, transposed, in_fp32)


@torch.library.custom_op("tpcomm::quantized_product", mutates_args=())
def _product(x: Tensor, values: Tensor, format: str, transposed: bool, in_fp32: bool) -> Tensor:
    total = _empty_product(x, values, format, transposed, in_fp32)
    linear = kernels.linear_in_fp32 if in_fp32 else kernels.linear
    if not transposed:  # the blocks' terms are summed in at least fp32
        total = torch.zeros_like(total, dtype=torch.promote_types(x.dtype, torch.float32))
    with without_autocast():
        for rows, block in kernels.widened_blocks(Weight(values, format), x.dtype):
            if transposed:
                total[..., rows] = linear(x, Weight(block))
            else:
                total += kernels.linear(x[..., rows], Weight(block.T))
    if x.is_cpu and x.nbytes >= _TRIMMED_BYTES:
        # Temporaries leave holes between the kept activations, twice as large as those.
        memory.trim_heap()
    return total if transposed else total.to(x.dtype)


@_product.register_fake
def _empty_product(
    x: Tensor, values: Tensor, format: str, transposed: bool, in_fp32: bool
) -> Tensor:
    features = values.shape[0] if transposed else quantized.features_of(values, format)
    return x.new_empty(*x.shape[:-1], features, dtype=torch.float32 if in_fp32 else x.dtype)


def _keep_weight(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, values, ctx.format, ctx.transposed, _ = inputs
    ctx.dtype = x.dtype
    ctx.save_for_backward(values)


def _backward(ctx: Any, grad: Tensor) -> tuple:
    grad = _product(grad.to(ctx.dtype), *ctx.saved_tensors, ctx.format, not ctx.transposed, False)
    return grad, None, None, None, None


_product.register_autograd(_backward, setup_context=_keep_weight)
