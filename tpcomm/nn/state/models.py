"""State dicts of a sharded model: the gathered one, and its own, of `WholeTensor`s."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tpcomm.communicator import Communicator
from tpcomm.nn.layout import Layout, layouts, model_comm, recorded_layouts, tensor_layouts
from tpcomm.nn.shards import cut_like, joined
from tpcomm.nn.state.whole import REMEDY, Place, WholeTensor, fitted, is_unmarked_shard
from tpcomm.nn.surgery import whole_now
from tpcomm.resolve import CommLike
from tpcomm.roll_call import report_progress

# The modules of this process that hold shards of two ranks or more.
holders: weakref.WeakSet[nn.Module] = weakref.WeakSet()
shardings = 0  # counts the calls of `add_holder`, so that optimizers know when to look again


def full_state_dict(
    model: nn.Module, *, device: torch.types.Device = None, comm: CommLike = None
) -> dict[str, Tensor]:
    """Collective, and under FSDP2 over its mesh too. The unsharded model's `state_dict`.

    Args:
        model: A sharded model. One that merged its checkpoint's weights cuts them apart again in
            its `original_state` method.
        device: Where each tensor moves once it is gathered, so that a GPU holds one at a time.
            A rank that passes "meta" keeps none.
        comm: By default, the model's.

    Returns:
        The whole tensors by name, on every rank. Tied weights stay one tensor.
    """
    return _original_names(model)(gathered_state(model, device=device, comm=comm))


def gathered_state(
    model: nn.Module,
    wanted: Callable[[str], bool] = lambda name: True,
    *,
    device: torch.types.Device = None,
    comm: CommLike = None,
) -> dict[str, Any]:
    """Collective. `full_state_dict` under the model's own names, of the `wanted` entries."""
    state, by_parameter = _state_and_layouts(model)
    comm, wholes = model_comm(model, comm), {}
    for name, local in list(state.items()):
        if not wanted(name):
            del state[name]
        elif isinstance(local, Tensor):  # and not a module's extra state
            if local not in wholes:
                layout = by_parameter.get(local)
                whole = joined(local) if layout is None else layout.gather(joined(local), comm)
                wholes[local] = whole.to(device=device)
            state[name] = wholes[local]
    return state


def load_full_state_dict(
    model: nn.Module, state: Mapping[str, Any], *, strict: bool = True, comm: CommLike = None
) -> Any:
    """The inverse of `full_state_dict`: copy this rank's shards of `state`. Nothing is sent.

    Args:
        model: A sharded model.
        state: The unsharded model's `state_dict`, on any device. Every rank passes the same.
        strict: Whether `state` must have exactly the model's names.
        comm: By default, the model's.

    Returns:
        The `missing_keys` and `unexpected_keys`, as from `load_state_dict`.

    Raises:
        ValueError: A name or a shape does not fit. Nothing has changed.
    """
    targets, by_parameter = _state_and_layouts(model)
    rank, original = model_comm(model, comm).rank, _original_names(model)
    sources: dict[str, list[str]] = {}  # for each of the model's tensors, its names in `state`
    missing: list[str] = []
    for name, target in targets.items():
        parts = {name: target}
        if isinstance(target, Tensor):
            shape = by_parameter.get(target, target).shape
            parts = original({name: torch.empty(shape, device="meta")})
        for part, expected in parts.items():
            if part not in state:
                missing.append(part)
            elif isinstance(expected, Tensor):
                _require_shape(part, state[part], expected.shape)
        sources[name] = list(parts)
    known = {part for parts in sources.values() for part in parts}
    unexpected = [name for name in state if name not in known]
    if strict and missing:
        raise ValueError(f"the state lacks {missing[0]}, and {len(missing)} names in all")
    if strict and unexpected:
        raise ValueError(f"the model lacks {unexpected[0]}, and {len(unexpected)} names in all")

    others, held = {}, {getattr(m, n): (m, n) for m in model.modules() for n in split_layouts(m)}
    for name, target in targets.items():
        given = {part: state[part] for part in sources[name] if part in state}
        if given and isinstance(target, Tensor) and target in by_parameter:
            whole = _load_parameter(target, by_parameter[target], rank, name, given, original)
            if target in held:
                _note_loaded(*held[target], whole)
        else:
            others.update(given)
    result = model.load_state_dict(others, strict=False)
    return result._replace(missing_keys=missing, unexpected_keys=unexpected)


@torch.no_grad()
def _load_parameter(
    target: Tensor, layout: Layout, rank: int, name: str, given: dict, original: Callable
) -> Tensor:
    if target.is_meta:
        raise ValueError(f"{name} is on the meta device: call the model's to_empty first")
    whole = given.get(name)
    if whole is None:  # a merged weight, whose parts that are not given keep their values
        whole = torch.empty(layout.shape, dtype=target.dtype, device="cpu")
        views = original({name: whole})
        if views.keys() != given.keys():
            raise ValueError(f"{name} is loaded from {', '.join(views)} together: give them all")
        for part, view in views.items():
            view.copy_(given[part])
    if isinstance(whole, WholeTensor):
        whole = whole.contiguous()
    target.copy_(cut_like(target, layout.shard(whole, rank)))
    return whole


def require_whole(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Refuse a `state` for the unsharded model that holds shards of `model`'s parameters.

    Raises:
        ValueError: Naming the first shard.
    """
    for name, layout in layouts(model).items():
        if layout.split is not None and name in state:
            if isinstance(state[name], WholeTensor):
                raise ValueError(f"{name} is sharded: {REMEDY}")
            _require_shape(name, state[name], layout.shape)


def _require_shape(name: str, value: Any, shape: tuple[int, ...]) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a tensor, not a {type(value).__name__}")
    if value.shape != shape:
        raise ValueError(
            f"{name} has shape {list(value.shape)}, but the unsharded model's has {list(shape)}. "
            f"If it is one rank's shard, {REMEDY}"
        )


def _state_and_layouts(model: nn.Module) -> tuple[dict[str, Any], dict[Tensor, Any]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"pass the model, which knows its layouts, not a {type(model).__name__}")
    state = model.state_dict(keep_vars=True)  # first: FSDP2 puts its own parameters back in it
    records = {
        each: layout for each, layout in tensor_layouts(model).items() if each not in whole_now
    }
    return state, {each: Layout(each.shape) for each in model.parameters()} | records


def _original_names(model: nn.Module) -> Callable[[dict], dict]:
    return getattr(model, "original_state", lambda unchanged: unchanged)


# `state_dict` and `load_state_dict`


def split_layouts(module: nn.Module) -> dict[str, Layout]:
    """The layouts of those of a module's own parameters that are split."""
    return {name: each for name, each in recorded_layouts(module).items() if each.split is not None}


def comm_of(holder: nn.Module) -> Communicator:
    """The communicator of a module that has layouts."""
    return vars(holder)["_tpcomm_comm"]


def places() -> dict[Any, tuple[Layout, Communicator]]:
    """Every shard that this process holds, also those for which FSDP2 now shows a copy."""
    return {
        shard: (layout, comm_of(module))
        for module in list(holders)
        for name, layout in split_layouts(module).items()
        for shard in (
            getattr(module, name, None),
            vars(module).get("_tpcomm_dtensors", {}).get(name),
        )
    }


def add_holder(module: nn.Module) -> None:
    """Give `module.state_dict()` whole shapes, and let `load_state_dict` take whole tensors."""
    global shardings
    shardings += 1
    report_progress(vars(module).get("_tpcomm_comm") or module.comm)  # type: ignore[arg-type]
    if module not in holders:
        vars(module)["_tpcomm_membership"] = _Membership(module)
        module.register_state_dict_post_hook(_wrap_shards)
        module.register_load_state_dict_pre_hook(_fit_shards)


class _Membership:
    """Keeps a module in `holders`, and its deep copies too."""

    def __init__(self, module: nn.Module) -> None:
        holders.add(module)
        self._module_id = id(module)

    def __deepcopy__(self, memo: dict) -> "_Membership":
        return _Membership(memo[self._module_id]) if self._module_id in memo else self


def _wrap_shards(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """A `state_dict` hook. With `keep_vars` the values are the parameters, and stay so."""
    for name, layout in split_layouts(module).items():
        key, own = prefix + name, getattr(module, name, None)
        if key in state and state[key] is not own and own not in whole_now:
            value = WholeTensor(state[key], Place(layout, comm_of(module), key))
            tied = _values.setdefault((id(state), id(own)), value)
            is_tied = state.get(tied.place.name) is tied  # and not from an earlier dict of that id
            _values[id(state), id(own)] = state[key] = tied if is_tied else value


def _fit_shards(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: dict,
    _: bool,
    missing: list,
    *__: Any,
) -> None:
    for name, layout in split_layouts(module).items():
        key, target = prefix + name, getattr(module, name, None)
        if target is None or target in whole_now:
            continue
        if isinstance(value := state.get(key), Tensor):
            state[key] = fitted(value, target, Place(layout, comm_of(module), key))
            if is_unmarked_shard(value, layout):
                _note_loaded(module, name, None)
            elif type(value.detach()) is Tensor and value.shape == layout.shape:
                _note_loaded(module, name, value)
            elif isinstance(value, WholeTensor) and value.is_loaded:  # no rank has seen it whole
                _note_loaded(module, name, torch.empty(layout.shape, device="meta"))
        if not metadata.get("assign_to_params_buffers"):
            _ties.excuse(key, target, state, missing)


def _note_loaded(module: nn.Module, name: str, whole: Tensor | None) -> None:
    """Leave the guard a sample of a whole tensor to compare, or None for an unmarked shard."""
    if whole is not None:
        whole = whole.detach().flatten()[:: max(1, whole.numel() // 64)].clone()
    vars(module).setdefault("_tpcomm_loaded", {})[name] = whole


class _Ties(threading.local):
    """Lets one name of a tied weight stand for all in a `load_state_dict`.

    safetensors stores one name, and cannot see from a `WholeTensor` that the others are tied to it.
    """

    missing: list[str] | None = None  # the list of the present call, by which it is recognised
    loaded: set[int]
    lacking: dict[int, list[str]]

    def excuse(self, key: str, target: Tensor, state: dict[str, Any], missing: list[str]) -> None:
        if missing is not self.missing:
            self.missing, self.loaded, self.lacking = missing, set(), defaultdict(list)
        if key in state:
            self.loaded.add(id(target))
            for earlier in set(self.lacking.pop(id(target), ())).intersection(missing):
                missing.remove(earlier)
        elif id(target) in self.loaded:
            state[key] = target.detach()
        else:
            self.lacking[id(target)].append(key)


_ties = _Ties()
# By state dict and parameter. The names of a tied weight get one object, so that copies stay tied.
_values: weakref.WeakValueDictionary[tuple[int, int], WholeTensor] = weakref.WeakValueDictionary()
