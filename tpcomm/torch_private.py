"""Every private name of torch's that tpcomm uses.

Each has a fallback. If a later torch moves a name, one feature is slower or is refused, and the
rest of the package works. The extension looks up `mark_written`, `empty_on_cpu` and
`storage_offsets` here.
"""

import contextlib
import ctypes
import json
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

used: list[str] = []
missing: list[str] = []  # those of `used` that this torch lacks

# Those that must be spelt where they are used: overridden methods, and the names of operators.
# They have no fallback, so only the tests look them up. One that ends in "*" is a prefix.
NAMED_ELSEWHERE = {
    "torch.amp:GradScaler": "_unscale_grads_",
    "torch.distributed:ProcessGroup": "_device_types _get_backend",
    "torch.distributed.tensor:DTensor": "__tensor_flatten__ __tensor_unflatten__ "
    "__create_chunk_list__ __create_write_items__ __get_tensor_shard__",
    "torch:ops.aten": "_to_copy _pin_memory _unsafe_view _foreach_* _fused_*",
}


def _find(name: str, fallback: Any) -> Any:
    """The object at `module:attribute.attribute`, or else `fallback`."""
    used.append(name)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        missing.append(name)
        return fallback


# Tensors

# A write through a pointer is invisible to autograd, which must learn that a saved tensor changed.
mark_written: Callable[[Sequence[Tensor]], None] = _find(
    "torch:_C._increment_version", torch.autograd.graph.increment_version
)

# What compiled graphs allocate with. It skips the dispatcher, and costs a third of `new_empty`.
empty_on_cpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = _find(
    "torch:_C._dynamo.guards._empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)

# Keeps the current CUDA stream busy for some clock cycles.
delay_gpu: Callable[[int], None] = _find("torch.cuda:_sleep", lambda cycles: None)


_tensor_address = _find("torch:Tensor._cdata", None)
_storage_address = _find("torch:UntypedStorage._cdata", None)


def _probe_storage_offsets() -> list[int]:
    """Where the words lie that lead from a Python tensor to its storage's address and size.

    They are the byte offsets of the C++ tensor, of the storage in that, and of those two in the
    storage. Each is the one place at which several tensors hold the known value. Empty if unsure.
    """
    if _tensor_address is None or _storage_address is None:
        return []
    probes = [torch.frombuffer(bytearray(length), dtype=torch.uint8)[1:] for length in (777, 9001)]
    places = [set(range(0, limit, 8)) for limit in (Tensor.__basicsize__, 64, 72, 72)]
    for x in probes:
        storage = x.untyped_storage()
        inner, outer = _storage_address.__get__(storage), _tensor_address.__get__(x)
        known = (id(x), outer), (outer, inner), (inner, storage.data_ptr()), (inner, len(storage))
        for left, (start, value) in zip(places, known, strict=True):
            left -= {at for at in left if ctypes.c_size_t.from_address(start + at).value != value}
    return [left.pop() for left in places] if all(len(left) == 1 for left in places) else []


storage_offsets = _probe_storage_offsets()


def _no_wrappers(*_: Any, **__: Any) -> Any:
    raise NotImplementedError(f"tpcomm cannot subclass the tensors of torch {torch.__version__}")


# A tensor with no memory of its own, of a subclass whose `__torch_dispatch__` does its work.
wrapper_tensor: Callable[..., Any] = _find("torch:Tensor._make_wrapper_subclass", _no_wrappers)

# A subclass with this as its `__torch_function__` is seen by `__torch_dispatch__` alone.
no_torch_function = _find("torch:_C._disabled_torch_function_impl", None)
DispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode", contextlib.nullcontext)
tree_leaves: Callable[..., list] = _find("torch.utils._pytree:tree_leaves", _no_wrappers)


def written_operands(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call of the aten operator `op` writes to."""
    arguments = op._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    names = (each.name for each in arguments if each.alias_info and each.alias_info.is_write)
    return [x for x in tree_leaves([given.get(name) for name in names]) if x is not None]


def step_hook_tables(optimizer: torch.optim.Optimizer) -> list[str]:
    """The names of the attributes that hold an optimizer's own step hooks."""
    names = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
    return [name for name in names if name in vars(optimizer)]


_has_write_count = _find("torch:Tensor._version", None) is not None


def write_count(x: Tensor) -> int:
    """How often `x` has been changed in place, other than through `x.data`."""
    return x._version if _has_write_count and not x.is_inference() else 0


def _assert_now(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


# Fails if a one-element tensor is false, without making the host wait for a GPU.
assert_async: Callable[[Tensor, str], None] = _find("torch:_assert_async", _assert_now)


# What is recording a call. "Something is" is always a safe answer: the call takes the dispatcher.

in_dispatch_mode: Callable[[], int] = _find("torch:_C._len_torch_dispatch_stack", lambda: True)
in_functorch: Callable[[], bool] = _find("torch:_C._are_functorch_transforms_active", lambda: True)
in_jit_trace: Callable[[], bool] = _find("torch:_C._is_tracing", torch.jit.is_tracing)

dispatch_modes: Callable[[], list[object]] = _find(
    "torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list
)
in_profiler: Callable[[], bool] = _find("torch:_C._autograd._profiler_enabled", lambda: True)
profiler_span: Callable[[str, list[Tensor]], contextlib.AbstractContextManager] = _find(
    "torch:_C._profiler._RecordFunctionFast", lambda name, _: torch.profiler.record_function(name)
)
# Makes a `record_function` last until a future has its result, on whichever thread that is.
end_span_with: Callable[[Any, torch.futures.Future], object] = _find(
    "torch.autograd.profiler:record_function._call_end_callbacks_on_future", lambda *_: None
)

_has_dual_level = _find("torch.autograd.forward_ad:_current_level", None) is not None


def in_forward_ad(operands: Sequence[object]) -> bool:
    """Whether forward-mode differentiation may have given one of `operands` a tangent."""
    if _has_dual_level:
        return forward_ad._current_level >= 0
    tensors = (x for x in operands if isinstance(x, Tensor))
    return any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


# Autocast

in_autocast: Callable[[], bool] = _find(
    "torch:_C._is_any_autocast_enabled",
    lambda: torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"),
)


@contextlib.contextmanager
def _autocast_off() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


without_autocast: Callable[[], contextlib.AbstractContextManager] = _find(
    "torch:_C._DisableAutocast", _autocast_off
)


# The one method in which torch's scaler looks for overflows.
scaler_reports_overflow = _find("torch.amp:GradScaler._unscale_grads_", None) is not None


# Operators

# Inside it autograd does not take a reshaped result for a view, which nobody could then write to.
without_view_tracking: Callable[[], contextlib.AbstractContextManager] = _find(
    "torch:_C._AutoDispatchBelowADInplaceOrView", contextlib.nullcontext
)

_function_base = _find("torch:_C._FunctionBase", None)


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, without the wrapper in Python that functorch needs."""
    if _function_base is None:
        return function.apply
    return vars(_function_base)["apply"].__get__(None, function)


_ORDERED = _find("torch._library.effects:EffectType.ORDERED", None)
_register_effect = _find("torch.library:Library._register_effectful_op", None)


def keep_in_order(library: torch.library.Library, operator: str) -> bool:
    """Stop compilers from dropping, merging or moving calls of `operator`. False if none can."""
    if _ORDERED is None or _register_effect is None:
        return False
    _register_effect(library, operator, _ORDERED)
    return True


# Modules

_global_hooks = [
    _find("torch.nn.modules.module:_global_forward_hooks", True),
    _find("torch.nn.modules.module:_global_forward_pre_hooks", True),
]


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of `module` runs a hook, or a compiled form. True is always a safe answer."""
    state = vars(module)
    return bool(
        state.get("_forward_hooks", True)
        or state.get("_forward_pre_hooks", True)
        or state.get("_compiled_call_impl")
        or any(_global_hooks)
    )


HOOK_KINDS = "forward", "forward_pre", "backward", "backward_pre"


def hook_table(module: torch.nn.Module, kind: str) -> dict[int, Any]:
    """The live table of a module's hooks of one of `HOOK_KINDS`."""
    return _module_attribute(module, f"_{kind}_hooks")


def store_hooks_in_order(module: torch.nn.Module, kind: str) -> None:
    """Call it after `prepend=True`, which reorders an `OrderedDict` but not the dict beneath it.

    torch 2.11 compiles hooks in the first order, and finds them for its guards in the second.
    """
    table = hook_table(module, kind)
    hooks = list(table.items())
    table.clear()
    table.update(hooks)


def gradient_hooks(x: Tensor) -> dict[int, Callable]:
    """The live table of the hooks that `Tensor.register_hook` has added."""
    return getattr(x, "_backward_hooks", None) or {}


_tree_map_only = _find("torch.utils._pytree:tree_map_only", None)


def mapped_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Nested containers, with `function` applied to each tensor in them."""
    if _tree_map_only is None:
        raise NotImplementedError(f"tpcomm cannot gather weights with torch {torch.__version__}")
    return _tree_map_only(Tensor, function, tree)


def child_table(module: torch.nn.Module) -> dict[str, Any]:
    """The live table of a module's children."""
    return _module_attribute(module, "_modules")


def share_buffers(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """Give `target` the very table of buffers that `source` has."""
    vars(target)["_buffers"] = _module_attribute(source, "_buffers")


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """The live table of a module's own parameters. Unlike `setattr`, it takes any tensor."""
    return _module_attribute(module, "_parameters")


def _module_attribute(module: torch.nn.Module, name: str) -> Any:
    if not hasattr(module, name):
        raise NotImplementedError(f"tpcomm cannot shard the modules of torch {torch.__version__}")
    return getattr(module, name)


def forget_compiled_form(module: torch.nn.Module) -> None:
    """Undo `Module.compile`."""
    vars(module).pop("_compiled_call_impl", None)


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` has wrapped, or else `model`."""
    return getattr(model, "_orig_mod", model)


# The names under which DDP and the first FSDP hold the module that they wrap.
WRAPPED_MODULE_NAMES = "module", "_fsdp_wrapped_module"

_Handle = _find("torch.utils.hooks:RemovableHandle", None)


def hooks_registered() -> object:
    """A value that changes whenever a hook is registered, on anything."""
    return getattr(_Handle, "next_id", object())


# The processor

_has_avx512 = _find("torch.cpu:_is_avx512_supported", lambda: False)
_has_avx512_bf16 = _find("torch.cpu:_is_avx512_bf16_supported", lambda: False)
_onednn_has_bf16 = _find("torch:ops.mkldnn._is_mkldnn_bf16_supported", lambda: False)
_onednn_has_fp16 = _find("torch:ops.mkldnn._is_mkldnn_fp16_supported", lambda: False)


def cpu_multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether torch's matmul has instructions for the 16-bit `dtype` on this processor."""
    if dtype is torch.float16:
        return _onednn_has_fp16()
    imitated = _has_avx512() and not _has_avx512_bf16()  # oneDNN accepts it, and is slow
    return _onednn_has_bf16() and not imitated


# torch.distributed

default_store: Callable[[], Any] = _find(
    "torch.distributed.distributed_c10d:_get_default_store",
    lambda: store_of_group(torch.distributed.group.WORLD),
)
store_of_group: Callable[[Any], Any] = _find(
    "torch.distributed.distributed_c10d:_get_process_group_store",
    lambda group: group.get_group_store(),
)


_sequence_number = _find("torch.distributed:ProcessGroup._get_sequence_number_for_group", None)
_world = _find("torch.distributed.distributed_c10d:_world", None)
_gloo_trace = _find("torch:_C._distributed_c10d._dump_fr_trace_json", lambda *_: "{}")


def collectives_begun() -> dict[str, int]:
    """How many calls this rank has begun on each of torch's groups, by name, if they count."""
    counts = {}
    for group, name in list(_world.pg_names.items()) if _world and _sequence_number else ():
        with contextlib.suppress(RuntimeError):
            counts[name] = _sequence_number(group)
    return counts


def still_awaited(counts: dict[str, int]) -> dict[str, int]:
    """`counts` of `collectives_begun`, without gloo's groups whose last collective has finished.

    Gloo counts messages too, so its ranks' counts may differ for good in a right program.
    """
    groups = list(_world.pg_names.items()) if counts else []
    idle = {name for group, name in groups if name in counts and group.name() == "gloo"}
    if idle:  # the trace's `pg_status` will not do: it stays behind if calls end out of order
        entries = json.loads(_gloo_trace(True, True)).get("entries", [])
        last = {entry["process_group"][0]: entry for entry in entries}
        idle = {name for name in idle if name not in last or last[name]["retired"]}
    return {name: count for name, count in counts.items() if name not in idle}


_GlooOptions = _find("torch.distributed:ProcessGroupGloo._Options", None)


def gloo_options(device: Any, threads: int, timeout: timedelta) -> Any:
    """The options of a `ProcessGroupGloo`, whose public constructor chooses its own interface."""
    if _GlooOptions is None:
        raise RuntimeError(f"tpcomm does not know the gloo of torch {torch.__version__}")
    options = _GlooOptions()
    options._devices, options._threads, options._timeout = [device], threads, timeout
    return options


def _refuse_groups(name: str) -> Any:
    raise NotImplementedError(
        f"with torch {torch.__version__}, pass the result of tpcomm.init(group=...) as comm="
    )


group_named: Callable[[str], Any] = _find(
    "torch.distributed.distributed_c10d:_resolve_process_group", _refuse_groups
)


def _refuse_dtensors(x: Any) -> Any:
    raise NotImplementedError(f"with torch {torch.__version__}, tpcomm cannot work with FSDP2")


def dtensor_offsets(x: Any) -> Sequence[int]:
    """Where the local part of a DTensor begins. Looked up late: DTensor is slow to import."""
    chunks = getattr(type(x), "__create_chunk_list__", _refuse_dtensors)
    return chunks(x)[0].offsets


def run_while_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, which would take a second to import the compiler.

    If the mark moves, a call of `function` breaks the graph.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


_eval_frame = _find("torch:_C._dynamo.eval_frame", None)


def never_compile(function: Any) -> None:
    """`torch.compiler.disable` in place, which imports no compiler and adds nothing to a call."""
    function._torchdynamo_disable = True  # for a call from compiled code
    function._torchdynamo_disable_msg = "it communicates"
    if _eval_frame is not None:  # for a call from C++ or after a graph break, and all below it
        skip = _eval_frame._FrameAction.SKIP
        strategy = _eval_frame._FrameExecStrategy(skip, skip)
        _eval_frame.set_code_exec_strategy(function.__code__, strategy)


# A finished future of a function's result. C++ code can read its value as a list of tensors, while
# that of a `torch.futures.Future` is always a Python object.
typed_future: Callable[[Callable[[], list[Tensor]]], Any] = _find("torch:_C.fork", torch.jit.fork)


def is_called_by_ddp() -> bool:
    """Whether the caller's caller is C++ code inside a backward pass, and no Python hook."""
    frame = sys._getframe(1).f_back
    return frame is None or frame.f_code.co_name == "_engine_run_backward"
