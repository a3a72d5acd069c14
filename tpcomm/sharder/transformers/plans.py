"""Turns a transformers model's `tp_plan` into a plan.

A `tp_plan` says which layers are columns and rows. It knows nothing of heads, leaves out experts,
and often leaves out the parameters that act on split activations. `Draft` adds these.
"""

import inspect
import re
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from tpcomm.communicator import Communicator
from tpcomm.nn.layout import recorded_layouts
from tpcomm.nn.split import Split
from tpcomm.sharder.attention import features, is_conv1d, stored_heads
from tpcomm.sharder.plan import dotted, enclosing, exact_names
from tpcomm.sharder.styles import Plan, Style
from tpcomm.sharder.transformers.attention import KernelAttention
from tpcomm.sharder.transformers.experts import expert_styles, is_experts
from tpcomm.sharder.transformers.vocabulary import vocabulary_styles

# The common names of a module's column layers and of its row layer, for where no plan has them.
_COMMON = [
    ("q_proj k_proj v_proj", "o_proj"),
    ("q_proj k_proj v_proj", "out_proj"),
    ("q k v", "o"),
    ("q_lin k_lin v_lin", "out_lin"),
    ("q_b_proj kv_b_proj", "o_proj"),
    ("self.query self.key self.value", "output.dense"),
    ("attention.query attention.key attention.value", "output.dense"),
    ("q_attn c_attn", "c_proj"),
    ("c_attn", "c_proj"),
    ("Wqkv", "Wo"),
    ("gate_proj up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("up_proj", "down_proj"),
    ("c_fc", "c_proj"),
    ("fc1", "fc2"),
    ("lin1", "lin2"),
    ("Wi", "Wo"),
    ("wi_0 wi_1", "wo"),
    ("wi", "wo"),
    ("intermediate.dense", "output.dense"),
]
_QUERIES = ("q_proj", "query", "q", "q_lin")
_KEYS = ("k_proj", "key", "k", "k_lin")
_KEYS_AND_VALUES = (*_KEYS, "v_proj", "value", "v", "v_lin")
_FUSED_QKV = ("qkv_proj", "c_attn", "Wqkv")
_FUSED_GATE_UP = ("gate_up_proj", "Wi")
_ONLY_IN_ATTENTION = (*_QUERIES, *_FUSED_QKV, "kv_b_proj", "query_key_value")

_COLUMNS = ("colwise", "unit_colwise", "packed_colwise")
_ROWS = ("rowwise", "unit_rowwise")
# Inside a block these say nothing more than the block does.
_IMPLIED = ("replicated_with_grad_allreduce", "mla_kv_a_proj", "local_params")


class Draft:
    """The plan for `model`, from its own `tp_plan` or from the one that is `given`.

    transformers' style names are completed. A `Style`, and tpcomm's own names, stay as they are.

    Attributes:
        plan: The styles by exact name.
        any_length: The names in `plan` whose split dimension could have any other length.
        guessed: Whether the plan rests on nothing but the layers' names.
        fast: Whether the model gets the fast path. The plan's attention styles refer to it.
    """

    def __init__(
        self, model: Any, given: Plan | None, comm: Communicator, mlp_unit: int = 1
    ) -> None:
        self._model, self._comm, self._mlp_unit = model, comm, mlp_unit
        self._by_name: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self.any_length: set[str] = set()
        self.fast = KernelAttention()
        self.plan = self._shipped() if given is None else self._given(given)
        self.guessed = given is None and not self.plan
        if given is None:
            self._add_common()
        self._refuse_packed_weights()
        experts = [path for path in self._paths() if is_experts(self._by_name[path])]
        experts = [path for path in experts if self._take_experts(path) or given is None]
        for path in self._paths():
            self._complete(path)
        for path in experts:
            self._add(expert_styles(path, self._by_name, self.plan, comm.size))
        self._add_vocabulary(asked=given is not None)

    def _paths(self) -> list[str]:
        """The modules of the language model. The towers for images and sound stay whole."""
        apart = towers(self._model)
        return [path for path in self._by_name if apart.isdisjoint([path, *enclosing(path)])]

    def _shipped(self) -> dict[str, str | Style]:
        shipped, apart = self._model.tp_plan or {}, towers(self._model)
        names = [*self._by_name, *dict(self._model.named_parameters(remove_duplicate=False))]
        general = {name: re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name) for name in names}
        return {
            name: shipped.get(name) or shipped[general[name]]
            for name in names
            if (name in shipped or general[name] in shipped) and apart.isdisjoint(enclosing(name))
        }

    def _given(self, given: Plan) -> dict[str, str | Style]:
        """A `tp_plan` serves all configs of its family, so its own patterns may match nothing."""
        shipped = self._model.tp_plan or {}
        names = [*self._by_name, *dict(self._model.named_parameters(remove_duplicate=False))]
        idle = [p for p in given if p in shipped and not any(fnmatchcase(n, p) for n in names)]
        return exact_names(self._model, {p: given[p] for p in given if p not in idle})

    def _add(self, styles: dict[str, Style]) -> None:
        self.plan |= styles
        self.any_length |= {n for n, s in styles.items() if s.name in ("column", "row", "vocab")}

    def _add_common(self) -> None:
        found = set()
        for path in self._paths():
            for columns, row in _COMMON:
                styles = {dotted(path, name): "colwise" for name in columns.split()}
                styles[dotted(path, row)] = "rowwise"
                if not all(_is_linear(self._by_name.get(n)) and n not in self.plan for n in styles):
                    continue
                if self.guessed or self._splits_simply(path, styles):
                    self.plan |= styles
                    found.add(_is_attention(list(styles)))
        if self.guessed and found != {True, False}:
            raise ValueError(
                f"{type(self._model).__name__} (model type {self._model.config.model_type!r}) "
                "needs a plan: it has no tp_plan, and its layers have no common names"
            )

    def _refuse_packed_weights(self) -> None:
        """Another library's quantised layer has bytes for a weight, whose shape says nothing."""
        for name, layer in self._by_name.items():
            weight = getattr(layer, "weight", None)
            if name not in self.plan or not isinstance(layer, nn.Linear) or recorded_layouts(layer):
                continue
            features = layer.out_features, layer.in_features
            if weight is None or weight.itemsize == 1 or weight.shape != features:
                raise ValueError(
                    f"cannot shard {name}: it is a {type(layer).__name__} with a quantised weight. "
                    "Load an unquantised checkpoint by tpcomm.from_pretrained(name, quantize="
                    "'int4' or 'int8'), or call model.dequantize() first"
                )

    def _splits_simply(self, path: str, layers: dict[str, str]) -> bool:
        """A `tp_plan` may leave a module out for a reason: parameters that span its features."""
        module = self._by_name[path]
        heads = getattr(getattr(module, "config", None), "num_attention_heads", None)
        others = [
            parameter
            for name, parameter in module.named_parameters(path)
            if name.rpartition(".")[0] not in layers and "_a_" not in name.removeprefix(path)
        ]
        harmless = [(heads,), (getattr(module, "head_dim", None),), (1,), ()]
        return all(tuple(parameter.shape) in harmless for parameter in others)

    def _take_experts(self, path: str) -> bool:
        """Remove what transformers' names say of an experts module. Whether there was any."""
        names = [name for name in self.plan if name == path or path in enclosing(name)]
        if not any(self.plan[name] == "moe_tp_experts" for name in names):
            return False
        for name in names:
            del self.plan[name]
        return True

    def _complete(self, path: str) -> None:
        """Make an attention or an MLP of the module at `path`, if it has columns and one row."""
        module = self._by_name[path]
        nested = [name for pair in _COMMON for name in " ".join(pair).split() if "." in name]
        names = [*(name for name, _ in module.named_children()), *dict.fromkeys(nested)]
        own = {name: self.plan.get(dotted(path, name)) for name in names}
        own = {n: s for n, s in own.items() if s and _is_linear(self._by_name[dotted(path, n)])}
        gathered = [name for name, style in own.items() if style == "colwise_gather_output"]
        if gathered in (["qkv_proj"], ["gate_up_proj"]):  # transformers cannot split these by part
            joins = {"colwise_gather_output": "colwise", "rowwise_split_input": "rowwise"}
            own = {n: joins.get(s, s) if isinstance(s, str) else s for n, s in own.items()}
        columns = [name for name, style in own.items() if style in _COLUMNS]
        rows = [name for name, style in own.items() if style in _ROWS]
        others = [s for n, s in own.items() if n not in columns + rows and s not in _IMPLIED]
        if (
            not columns
            or len(rows) != 1
            or others
            or self.plan.get(path, _IMPLIED[0]) not in _IMPLIED
        ):
            return
        if _is_attention(columns):
            self._attention(path, columns, rows[0])
        else:
            self._mlp(path, columns, rows[0])

    def _mlp(self, path: str, columns: list[str], row: str) -> None:
        units, rest = divmod(features(self._by_name[dotted(path, row)])[1], self._mlp_unit)
        unit = self._mlp_unit if units >= self._comm.size and not rest else 1
        styles = {dotted(path, row): Style("row", unit=unit)}
        for name in (dotted(path, column) for column in columns):
            packed = name.endswith(_FUSED_GATE_UP) or self.plan[name] == "packed_colwise"
            styles[name] = Style("column", unit=unit, **({"parts": 2} if packed else {}))
        module = self._by_name[path]
        others = [
            name
            for name, _ in module.named_parameters()
            if name.split(".")[0] not in (*columns, row)
        ]
        if all(name.startswith("act") for name in others):  # else it may be a whole layer
            self._make_block(path)
            self.plan[path] = Style("block")
        self._add(styles)

    def _attention(self, path: str, columns: list[str], row: str) -> None:
        module = self._by_name[path]
        holder = module.get_submodule(columns[0].rpartition(".")[0])  # BERT has one in between
        if _is_linear(getattr(holder, "q_proj", None)) and "q_proj" not in columns:
            columns = ["q_proj", *columns]  # latent attention with no compressed queries
        width = features(module.get_submodule(row))[1]
        size = getattr(holder, "v_head_dim", None) or getattr(holder, "head_dim", None)
        heads = stored_heads(holder)
        if heads is None:
            heads = width // size if size else holder.config.num_attention_heads
        last = {name: name.rpartition(".")[2] for name in columns}
        qkv: Any = [name for name in columns if last[name] in _QUERIES]
        qkv += [name for name in columns if last[name] in _KEYS_AND_VALUES]
        options: dict[str, Any] = {"out": row, "heads": heads}
        if "q_attn" in columns:  # GPT-2's cross-attention, whose c_attn has keys and values
            raise ValueError(f"cannot shard {path}: its keys and values are fused, but no queries")
        if columns[0] in _FUSED_QKV:
            qkv = columns[0]
        elif keys := [name for name in qkv if last[name] in _KEYS]:
            key_size = getattr(holder, "head_dim", None) or width // heads
            options["kv_heads"] = features(module.get_submodule(keys[0]))[0] // key_size
        elif qkv and hasattr(holder, "num_key_value_groups"):  # it uses another layer's keys
            options["kv_heads"] = heads // holder.num_key_value_groups
        per_head = [
            name for name in columns if name not in ([qkv] if isinstance(qkv, str) else qkv)
        ]
        for name, parameter in module.named_parameters(recurse=False):
            if self.plan.get(dotted(path, name)) in _COLUMNS or parameter.shape == (heads,):
                per_head.append(name)
        for name in (*columns, *per_head, row):
            self.plan.pop(dotted(path, name), None)
        if self._model.is_backend_compatible():  # all its attention goes through the interface
            options["takes_unequal_groups"] = self.fast
        # A block would sum the gradient of a bias for this rank's heads, which T5 hands on.
        if not self._split_position_biases(path, heads):
            block = dotted(path, columns[0].rpartition(".")[0])
            self._make_block(block)
            self.plan[block], options["block"] = Style("block"), block == path
        self.plan[path] = Style("attention", qkv=qkv, per_head=per_head, **options)

    def _split_position_biases(self, path: str, heads: int) -> bool:
        """Split an attention's tables with a column for each head. Whether it uses any such."""
        module = self._by_name[path]
        tables = [
            dotted(path, f"{name}.weight")
            for name, table in module.named_children()
            if type(table) is nn.Embedding and table.embedding_dim == heads
        ]
        style = Style("column", dim=1, split=Split.even(heads, self._comm.size))
        self.plan |= dict.fromkeys(tables, style)
        return bool(tables) or "position_bias" in inspect.signature(module.forward).parameters

    def _make_block(self, path: str) -> None:
        for name in [name for name in self.plan if path in enclosing(name)]:
            if self.plan[name] in _IMPLIED or name.startswith(dotted(path, "indexer.")):
                del self.plan[name]
        if dotted(path, "indexer") in self._by_name:  # it picks tokens, alike on all ranks
            self.plan[dotted(path, "indexer")] = "replicate"

    def _add_vocabulary(self, asked: bool) -> None:
        """With a given plan, only the tables that it splits by transformers' names."""
        tables = ("embedding_rowwise", "embedding_colwise")
        named = [name for name, style in self.plan.items() if style in tables]
        styles = vocabulary_styles(self._model, named, also_its_own=not asked, comm=self._comm)
        for name, style in styles.items():
            earlier = self.plan.get(name)
            if earlier is None or earlier in (*tables, "colwise_gather_output", "colwise_rep"):
                self._add({name: style})


def towers(model: Any) -> set[str]:
    """The names of the models inside a multimodal one that are not its language model."""
    language = {type(model.config), type(model.config.get_text_config())}
    return {
        path
        for path, module in model.named_modules()
        if isinstance(module, PreTrainedModel)
        and not any(type(getattr(each, "config", None)) in language for each in module.modules())
    }


def _is_linear(module: nn.Module | None) -> bool:
    return module is not None and (isinstance(module, nn.Linear) or is_conv1d(module))


def _is_attention(layers: list[str]) -> bool:
    return any(name.rpartition(".")[2] in _ONLY_IN_ATTENTION for name in layers)
