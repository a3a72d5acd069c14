"""peft's LoRA on a sharded model. peft's names are used in this module only.

peft makes whole adapters, as it would in one process, and they are then sharded. Of an adapter's
two matrices, the one that meets the split dimension is split as the layer's weight is. Their
product is then this rank's shard of the change, so peft's own merging stays right.
"""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

from peft import LoraModel, PeftModel
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tpcomm.communicator import Communicator
from tpcomm.nn import ColumnParallelLinear, sum_gradients
from tpcomm.nn.gradients import count_once
from tpcomm.nn.guard.checks import protect
from tpcomm.nn.guard.dropout import has_dropout, keep_masks_equal
from tpcomm.nn.guard.enabled import unguarded
from tpcomm.nn.guard.structure import require_same_model
from tpcomm.nn.layout import Layout, layouts, model_comm, recorded_layouts
from tpcomm.nn.replication import share_rng, share_state
from tpcomm.nn.sharded_layer import ShardedLayer
from tpcomm.nn.shards import joined
from tpcomm.nn.surgery import cut_, gathered
from tpcomm.sharder import attention
from tpcomm.sharder.plan import Sharding
from tpcomm.sharder.styles import Plan, Style
from tpcomm.sharder.transformers.methods import num_parameters, wrap_saving
from tpcomm.sharder.transformers.overriding import replaced
from tpcomm.torch_private import hook_table

_ONLY_LORA = "of peft's methods only LoRA can be split"
_DRAWN = True, False, "gaussian"  # the values of `init_lora_weights` that read no weight
_PREFIX = "base_model.model."
_Wrapped = tuple[nn.Module, str, Any]  # a parent, a child's name, and peft's wrapper of that child


@contextmanager
def without_adapters(
    model: nn.Module, plan: Plan | None, comm: Communicator
) -> Iterator[tuple[nn.Module, Plan | None]]:
    """Collective. Gives the plain model and its plan, to be sharded inside the block.

    Afterwards the adapters go back on, and are sharded.

    Raises:
        ValueError: An adapter is not plain LoRA. The model is as it was.
    """
    base: Any = model.get_base_model() if isinstance(model, PeftModel) else model
    if isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning:
        raise ValueError(f"{_ONLY_LORA}, not learned prompts")
    wrapped = _wrapped_children(base, "")
    if plan is not None:
        plan = {pattern.removeprefix(_PREFIX): style for pattern, style in plan.items()}
    for parent, name, wrapper in wrapped:
        setattr(parent, name, _inner(wrapper))
    try:
        yield base, plan
    finally:
        for parent, name, wrapper in wrapped:
            setattr(parent, name, wrapper)
    _shard_additions(wrapped, comm)
    if isinstance(model, PeftModel):
        wrap_owner(model.base_model, base)
        wrap_owner(model, model.base_model)


def wrap_owner(owner: Any, model: nn.Module) -> None:
    """Make the methods of a tuner or `PeftModel` collective, as it takes a sharded `model`.

    Raises:
        ValueError: It is not LoRA's.
    """
    comm = model_comm(model)
    if isinstance(owner, PeftModel) and isinstance(model, LoraModel):
        wrap_saving(owner, adapter_state, comm)
        vars(owner)["save_pretrained"] = partial(_save_converted, owner, owner.save_pretrained)
        vars(owner)["get_nb_trainable_parameters"] = partial(_trainable_and_all, owner)
    elif type(owner) is LoraModel:
        vars(owner)["inject_adapter"] = partial(_inject, owner, comm)
        vars(owner)["_create_and_replace"] = partial(_create_adapter, owner)
    else:
        method = owner.peft_type.value if isinstance(owner, PeftModel) else type(owner).__name__
        raise ValueError(f"{_ONLY_LORA}, not {method}")


def _trainable_and_all(model: PeftModel) -> tuple[int, int]:
    return num_parameters(model, only_trainable=True), num_parameters(model)


def _inject(
    tuner: Any,
    comm: Communicator,
    /,
    model: nn.Module,
    adapter_name: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Collective. A tuner's `inject_adapter`, through which every adapter is added or loaded."""
    _require_plain_lora(tuner.peft_config[adapter_name])
    share_rng(comm)
    with unguarded():
        LoraModel.inject_adapter(tuner, model, adapter_name, *args, **kwargs)
    _shard_additions(_wrapped_children(model, ""), comm)
    require_same_model(model, comm)
    if has_dropout(model):
        keep_masks_equal(model, comm)
    protect(model, comm)


def _require_plain_lora(config: Any) -> None:
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        is_variant = (
            field.metadata.get("is_lora_variant") or field.name == "trainable_token_indices"
        )
        if (is_variant and value) or value in field.metadata.get("lora_variants", ()):
            raise ValueError(f"only plain LoRA can be split, not {field.name}={value!r}")


def _create_adapter(
    tuner: Any, /, config: Any, adapter_name: str, target: nn.Module, *args: Any, **kwargs: Any
) -> None:
    """Collective. For PiSSA and the like, which read and change the weight, that is whole."""
    if kwargs.get("parameter_name") is not None:
        raise ValueError(
            f"LoRA can be split on layers, but not on the parameter {kwargs['parameter_name']}, "
            "such as fused experts are: name the other layers in target_modules"
        )
    layer = _inner(target) if _is_wrapper(target) else target
    reads_weight = config.init_lora_weights not in _DRAWN
    transposed = getattr(layer, "transposed", False)
    if reads_weight and (transposed or _is_quantized(layer)):
        raise ValueError(
            f"init_lora_weights={config.init_lora_weights!r} cannot read a quantised or transposed "
            "shard: add this adapter before tpcomm.parallelize"
        )
    if transposed:  # peft takes transformers' Conv1D, once it is sharded, for an nn.Linear
        config.fan_in_fan_out = False
    with gathered(layer) if reads_weight else nullcontext():
        LoraModel._create_and_replace(tuner, config, adapter_name, target, *args, **kwargs)
    config.fan_in_fan_out |= transposed


def _is_quantized(layer: nn.Module) -> bool:
    return isinstance(layer, ShardedLayer) and layer.weight_format != "dense"


def _inner(wrapper: Any) -> nn.Module:
    is_copy = isinstance(wrapper, ModulesToSaveWrapper)
    return wrapper.original_module if is_copy else wrapper.base_layer


def _is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def _wrapped_children(parent: nn.Module, prefix: str) -> list[_Wrapped]:
    wrapped: list[_Wrapped] = []
    for name, child in parent.named_children():
        if not _is_wrapper(child):
            wrapped += _wrapped_children(child, f"{prefix}{name}.")
            continue
        if problem := _problem(child):
            raise ValueError(f"cannot shard {prefix}{name}: {problem}")
        wrapped.append((parent, name, child))
    return wrapped


def _problem(wrapper: Any) -> str:
    kind = type(wrapper)
    if kind not in (lora.Linear, lora.Embedding, lora.Conv2d, ModulesToSaveWrapper):
        return f"{_ONLY_LORA}, not {kind.__module__}.{kind.__name__}"
    if any(map(_is_wrapper, _inner(wrapper).modules())):
        return "one of peft's layers lies inside another"
    if kind is not ModulesToSaveWrapper and wrapper.lora_variant:
        variant = type(next(iter(wrapper.lora_variant.values()))).__name__
        return f"only plain LoRA can be split, not {variant}"
    return ""


def _shard_additions(wrapped: list[_Wrapped], comm: Communicator) -> None:
    """Collective. Shard those of peft's adapters and trainable copies that are still whole."""
    added = nn.ModuleList()
    for _, _, wrapper in wrapped:
        added.extend(child for child in wrapper.children() if child is not _inner(wrapper))
    share_state(added, comm)
    shards = {getattr(each, name) for each in added.modules() for name in recorded_layouts(each)}
    for _, _, wrapper in wrapped:
        if isinstance(wrapper, ModulesToSaveWrapper):
            _shard_copies(wrapper, shards, comm)
        elif recorded_layouts(_inner(wrapper)):
            _shard_adapters(wrapper, _inner(wrapper), comm)


def _shard_adapters(wrapper: Any, layer: Any, comm: Communicator) -> None:
    layout = recorded_layouts(layer)["weight"]
    if layout.split is not None and not isinstance(layer, ShardedLayer):
        raise ValueError("a layer with an adapter needs a style of its own, not one for its weight")
    if _is_quantized(layer):
        wrapper.merge = _refuse_merging
        wrapper.cast_input_dtype_enabled = False  # `_cast_late` does it
    if hasattr(layer, "transposed"):
        wrapper.fan_in_fan_out = layer.transposed
    if isinstance(wrapper, lora.Embedding) and layout.split is not None:
        # Its input and output are whole, as its adapter is.
        wrapper.get_delta_weight = partial(_embedding_change, wrapper, layout, comm.rank)
    for down, up in zip(wrapper.lora_A.values(), wrapper.lora_B.values(), strict=True):
        if recorded_layouts(down) or recorded_layouts(up):
            continue
        if isinstance(layer, ColumnParallelLinear):
            _shard_column_adapter(layer, down, up)
        elif layout.split is not None:
            _shard_row_adapter(layer, down, up)
        elif layout.sum_grad:
            sum_gradients(down, comm=comm)
            sum_gradients(up, comm=comm)
        if _is_quantized(layer):
            down.forward = partial(_cast_late, down, down.forward)


def _shard_column_adapter(layer: Any, down: nn.Linear, up: nn.Linear) -> None:
    _shard_like(layer, up, "column", "gather_output", "sum_input_grad")
    if layer.sequence_parallel or not layer.sum_input_grad:
        sum_gradients(down, comm=layer.comm)
    # A sharded attention gathers its layers' inputs and repeats KV heads by hooks. Those are
    # linear, so each term of the sum can have them.
    for hook in filter(_is_attention_hook, hook_table(layer, "forward_pre").values()):
        down.register_forward_pre_hook(hook)
    for hook in filter(_is_attention_hook, hook_table(layer, "forward").values()):
        up.register_forward_hook(hook)


def _is_attention_hook(hook: Callable) -> bool:
    return isinstance(hook, partial) and hook.func.__module__ == attention.__name__


def _shard_row_adapter(layer: Any, down: nn.Linear, up: nn.Linear) -> None:
    _shard_like(layer, down, "row", "scatter_input", "reduce_output")
    if not layer.reduce_output and up.bias is not None:
        count_once(up, ["bias"], layer.comm)
    if layer.sequence_parallel or not layer.reduce_output:
        sum_gradients(up, comm=layer.comm)


def _shard_like(layer: Any, matrix: nn.Linear, style: str, *options: str) -> None:
    names = "split", "sequence_parallel", "sequence_dim", *options
    plan = {"0": Style(style, **{name: getattr(layer, name) for name in names})}
    Sharding(nn.ModuleList([matrix]), plan, layer.comm).apply()


def _cast_late(down: nn.Linear, forward: Callable, x: Tensor) -> Tensor:
    """An adapter's first matrix. Backward keeps the layers' one input, and no fp32 copy of it."""
    if x.dtype == down.weight.dtype:
        return forward(x)

    def run(x: Tensor) -> Tensor:
        return forward(x.to(down.weight.dtype))

    return checkpoint(run, x, use_reentrant=False, preserve_rng_state=False)


def _refuse_merging(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "an adapter cannot be merged into a quantised layer: save it, and merge it into the model "
        "that is not quantised"
    )


def _embedding_change(wrapper: Any, layout: Layout, rank: int, adapter: str) -> Tensor:
    return layout.shard(type(wrapper).get_delta_weight(wrapper, adapter), rank)


def _shard_copies(wrapper: Any, shards: set[Tensor], comm: Communicator) -> None:
    """Shard the trainable copies of a module in `modules_to_save` as the module itself is.

    A copy of a sharded module is sharded already. `shards` are the parameters that are cut.
    """
    original = wrapper.original_module
    if any(map(_is_quantized, original.modules())):
        raise ValueError("a quantised layer cannot be trained: take it out of modules_to_save")
    if not any(map(recorded_layouts, original.modules())):
        return
    records = layouts(original)
    for name, whole in list(wrapper.modules_to_save.items()):
        if any(map(recorded_layouts, whole.modules())):
            continue
        tensors = dict(whole.named_parameters()) | dict(whole.named_buffers())
        wrapper.modules_to_save[name] = sharded = copy.deepcopy(original)
        for path, tensor in tensors.items():
            if path in records and records[path].split is not None and tensor not in shards:
                cut_(tensor, records[path], comm)
                shards.add(tensor)
            holder, _, attribute = path.rpartition(".")
            setattr(sharded.get_submodule(holder), attribute, tensor)


def _save_converted(model: Any, save: Callable, /, *args: Any, **kwargs: Any) -> None:
    """Collective. To convert PiSSA to plain LoRA, the writer alone would load the first adapter."""
    path = kwargs.get("path_initial_model_for_weight_conversion")
    if path is None:
        save(*args, **kwargs)
        return
    kwargs["selected_adapters"] = kwargs.get("selected_adapters") or list(model.peft_config)
    name, config = os.path.basename(path), copy.deepcopy(model.active_peft_config)
    config.init_lora_weights, config.inference_mode = True, True
    model.add_adapter(name, config)
    tuner = model.base_model
    entries = [
        (vars(model), "load_adapter", lambda *_, **__: None),
        (vars(model), "delete_adapter", lambda *_, **__: None),
        (vars(tuner), "subtract_mutated_init", partial(_subtract_start, tuner)),
    ]
    try:
        model.load_adapter(path, name)
        with replaced(entries):
            save(*args, **kwargs)
    finally:
        model.delete_adapter(name)


def _subtract_start(tuner: Any, trained: dict, start: str, kwargs: dict) -> dict:
    """peft reads the gathered state here by the tuner's names, and not by the model's."""
    state = {key.removeprefix("base_model."): each for key, each in kwargs["state_dict"].items()}
    return LoraModel.subtract_mutated_init(tuner, trained, start, {"state_dict": state})


def adapter_state(model: Any, device: str) -> dict[str, Tensor]:
    """Collective. The whole tensors that peft may save: all but the frozen, split linear layers."""
    embeddings = [
        getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")
    ]
    tables = [each for table in filter(None, embeddings) for each in table.modules()]
    saved = {id(p) for each in tables if not _is_quantized(each) for p in each.parameters(False)}
    records, comm = layouts(model), model_comm(model)
    return {
        name: records[name].gather(joined(parameter), comm).to(device)
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if records[name].split is None
        or parameter.ndim == 1
        or id(parameter) in saved
        or ".lora_" in name
        or ".modules_to_save." in name
    }
