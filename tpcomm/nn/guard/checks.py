"""Puts a layer or a model under the guard, and chooses where its watches lie."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from tpcomm.communicator import Communicator
from tpcomm.nn.guard import weights
from tpcomm.nn.guard.enabled import guard_is_wanted, this_thread
from tpcomm.nn.guard.structure import Outline
from tpcomm.nn.guard.watches import Entry, Guarded, Watch, on_entry
from tpcomm.nn.state.models import add_holder, split_layouts
from tpcomm.torch_private import hook_table, store_hooks_in_order


def watch_for(layer: nn.Module, comm: Communicator) -> Watch | None:
    """Enrol a new parallel layer. It needs no watch on one rank, or with the guard off."""
    if comm.size == 1:
        return None
    add_holder(layer)
    if not guard_is_wanted():
        return None
    layer.register_load_state_dict_post_hook(_note_load)
    return Watch(layer, comm)


def _note_load(layer: Any, _: Any) -> None:
    loaded = vars(layer).get("_tpcomm_loaded", {})
    weights.note_cut(layer, [name for name, whole in loaded.items() if whole is not None])
    for watch in vars(layer).get("_watch"), vars(layer).get("_tpcomm_entry"):
        if watch is not None:
            watch.model.is_fresh = True


def protect(model: nn.Module, comm: Communicator, *, entries: bool = True, **settings: Any) -> None:
    """Guard a sharded `model` as a whole, as it is now. Nothing is sent.

    Its replicated weights are compared too, and `settings` on the first call. Most of its layers
    stop watching, since a few see all that differs. Without `entries` it gets no hooks.
    """
    modules = dict(model.named_modules())
    holders = {path: each for path, each in modules.items() if split_layouts(each)}
    for holder in holders.values() if comm.size > 1 else ():
        add_holder(holder)
    if comm.size == 1 or not guard_is_wanted():
        return
    whole = vars(model)["_tpcomm_guarded"] = Guarded(model, comm, settings)
    vars(model)["_tpcomm_outline"] = Outline(model)
    weights.note_all_cut(model)
    layers = {path: vars(each) for path, each in holders.items() if "_watch" in vars(each)}
    watched, entered = _watched_layers(layers), _entries(layers) if entries else set()
    rows_follow = any(layers[path].get("reduce_output") for path in watched)
    for path, module in modules.items():
        vars(module)["_tpcomm_known"] = True
        if path in entered or "_tpcomm_entry" in vars(module):
            entry = vars(module)["_tpcomm_entry"] = Entry(module, comm, whole)
            entry.name, entry.can_wait = path or "the model", rows_follow
            entry.widths = None if path else _widths(layers, comm)
            if on_entry not in hook_table(module, "forward_pre").values():
                module.register_forward_pre_hook(on_entry, prepend=True, with_kwargs=True)
                store_hooks_in_order(module, "forward_pre")
                module.register_load_state_dict_post_hook(_note_load)
        if path in layers:
            watch = layers[path]["_watch"] = Watch(module, comm, whole) if path in watched else None
            if watch is not None:
                watch.name = path or watch.name
                watch.can_wait = rows_follow and "num_embeddings" in layers[path]


def _stack_of(path: str) -> str | None:
    """The name of the outermost list of modules around `path`."""
    found = re.match(r"(.*?)(^|\.)\d+(\.|$)", path)
    return found and found[1]


def _watched_layers(layers: Mapping[str, dict]) -> set[str]:
    """The embeddings; and of each stack, the first and last column layers and the last to send."""
    watched = {path for path, each in layers.items() if "num_embeddings" in each}
    columns: dict[str | None, list[str]] = {}
    last_sender = {}
    for path, each in layers.items():
        if each.get("gather_output") is False and not each["sequence_parallel"]:
            columns.setdefault(_stack_of(path), []).append(path)
        elif each.get("reduce_output", True):
            last_sender[_stack_of(path)] = path
    ends = (path for paths in columns.values() for path in (paths[0], paths[-1]))
    return {*watched, *ends, *last_sender.values()}


def _widths(layers: Mapping[str, dict], comm: Communicator) -> frozenset[int]:
    """The widths that only split activations have, and that of a first layer which takes one."""
    linear = [each for each in layers.values() if "in_features" in each]
    ends = "gather_output", "scatter_input"
    split = [each for each in linear if not any(map(each.get, ends))]
    widths = {piece.length for each in split for piece in each["split"].pieces(comm.rank)}
    widths -= {each["in_features"] for each in linear if "gather_output" in each}
    firsts = (each["split"].sizes[comm.rank] for each in split[:1] if "scatter_input" in each)
    return frozenset({*widths, *firsts})


def _entries(layers: Mapping[str, dict]) -> set[str]:
    """The model, and the modules around its stacks. Empty if it may take a rank's own tokens."""
    if any(each["sequence_parallel"] for each in layers.values()):
        if not any("num_embeddings" in each for each in layers.values()):
            return set()
    stacks = {_stack_of(path) or "" for path in layers}
    ups = ((stack, up + 1) for stack in stacks for up in range(stack.count(".")))
    return {"", *(stack.rsplit(".", up)[0] for stack, up in ups)}


def compare_model(model: nn.Module) -> None:
    """Collective. Count a use of a protected model that runs `unguarded`, and compare it if due.

    Raises:
        MismatchError: The ranks' settings or replicated weights differ.
    """
    whole = vars(model).get("_tpcomm_guarded")
    if whole is not None and not this_thread.paused:
        whole.calls += 1
        vars(model)["_tpcomm_outline"].require_intact(model)
        if whole.exchange.settle({}, flag=whole.is_due()):
            whole.inspect()
