"""`lean_layers`: a block in which a sharded model's step costs the host as little as it can.

On the CPU a small model's step is mostly Python. So each linear layer becomes one native call, and
so do the norms and rotary embeddings that transformers marks as replaceable by a kernel. A module's
hooks still run, and one whose `forward` was replaced is left alone.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, get_num_threads, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from tpcomm._C import is_contiguous_on, lean
from tpcomm.kernels import Weight
from tpcomm.nn.linear import ColumnParallelLinear, RowParallelLinear
from tpcomm.ops.library import runs_directly
from tpcomm.sharder.transformers import private
from tpcomm.sharder.transformers.overriding import Override, replaced
from tpcomm.torch_private import (
    in_autocast,
    in_dispatch_mode,
    parameter_table,
    without_view_tracking,
)

_STOCK = {each: each.forward for each in (ColumnParallelLinear, RowParallelLinear)}
_OPTIONS = ("gather_output", "scatter_input", "sequence_parallel", "transposed", "_watch")


def lean_layers(model: Any) -> AbstractContextManager[None]:
    """A block in which the layers of `model` are lean, if it is on the CPU."""
    wanted = model.device.type == "cpu" and runs_directly()
    return replaced(list(_lean_overrides(model)) if wanted else [])


def _lean_overrides(model: nn.Module) -> Iterator[Override]:
    for module in private.with_kernel_functions(model):
        own = vars(module)
        if "forward" not in own and (forward := _lean_forward(module)):
            yield own, "forward", forward
        for name, child in module.named_children():
            if not isinstance(module, nn.ModuleList):
                yield own, name, child  # found there, it is spared `Module.__getattr__`
            elif list(child.children()):
                yield vars(child), "forward", partial(_untracked, child.forward)


def _untracked(forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Even with no gradients, autograd keeps books on each view and each write."""
    if not _unobserved():
        return forward(*args, **kwargs)
    with without_view_tracking():
        return forward(*args, **kwargs)


def _lean_forward(module: Any) -> Callable | None:
    kind = type(module)
    if _STOCK.get(kind) is kind.forward:
        options = vars(module)
        if any(map(options.get, _OPTIONS)) or not module.weight.is_cpu:
            return None
        if module.training and getattr(module, "_ends_uneven_stretch", False):
            return None
        weight = module._stored_weight(module.weight)
        if type(weight.values) not in (Tensor, nn.Parameter) or not weight.values.is_contiguous():
            return None
        forward = _linear_all_reduce if options.get("reduce_output") else _linear
        return partial(forward, module, parameter_table(module), module.weight, weight)
    name = private.kernel_name(module)
    if name == "RMSNorm" and kind.forward.__module__.startswith("transformers."):
        return partial(_rms_norm, module, parameter_table(module))
    if name != "rotary_pos_emb":
        return None
    # torch 2.11 compiles no method that is made of a `partial`.
    return MethodType(lambda *args, **kwargs: _rotate(module, *args, **kwargs), module)


def _unobserved() -> bool:
    return not (is_dynamo_compiling() or is_grad_enabled() or in_autocast() or in_dispatch_mode())


def _linear(
    layer: Any, table: dict, known: Tensor, weight: Weight, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if _unobserved() and table.get("weight") is known and not (args or kwargs):
        if (out := lean.linear(x, weight, table["bias"], get_num_threads())) is not None:
            return out
    return type(layer).forward(layer, x, *args, **kwargs)


def _linear_all_reduce(
    layer: Any, table: dict, known: Tensor, weight: Weight, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if _unobserved() and table.get("weight") is known and not (args or kwargs):
        if is_contiguous_on(x, None) and x.dtype is known.dtype:
            fused = layer.comm.transport_for(x).fused
            if (out := fused.linear_all_reduce(x, weight, table["bias"], None)) is not None:
                return out
    return type(layer).forward(layer, x, *args, **kwargs)


def _rms_norm(norm: Any, table: dict, /, *args: Any, **kwargs: Any) -> Tensor:
    if _unobserved() and len(args) == 1 and type(weight := table.get("weight")) is nn.Parameter:
        if (out := lean.rms_norm(args[0], weight, norm.variance_epsilon)) is not None:
            return out
    return type(norm).forward(norm, *args, **kwargs)


def _rotate(function: Any, _: Any, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """The `kernels` library wants a bound method. Its `self` is ignored: compiling swaps it."""
    if _unobserved() and len(args) == 4 and not kwargs and type(args[0]) is Tensor:
        query, key, cos, sin = args
        query, key = lean.rotate(query, cos, sin), lean.rotate(key, cos, sin)
        if query is not None and key is not None:
            return query, key
    return type(function).forward(function, *args, **kwargs)
