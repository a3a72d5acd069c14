"""Replaces a model's layers by parallel ones, following a plan of name patterns."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from tpcomm.communicator import Communicator
from tpcomm.nn.gradients import sum_gradients
from tpcomm.nn.layout import Layout, recorded_layouts
from tpcomm.nn.linear import ColumnParallelLinear, RowParallelLinear
from tpcomm.nn.sharded_layer import ShardedLayer
from tpcomm.nn.split import Split
from tpcomm.nn.vocab import VocabParallelEmbedding

# For each style: what it takes, the attribute with the length that it splits, and what it makes.
_LAYERS: dict[str, tuple[type[nn.Module], str, type[ShardedLayer]]] = {
    "column": (nn.Linear, "out_features", ColumnParallelLinear),
    "row": (nn.Linear, "in_features", RowParallelLinear),
    "vocab": (nn.Embedding, "num_embeddings", VocabParallelEmbedding),
}
_ALIASES = {"colwise": "column", "rowwise": "row"}  # as DTensor and transformers spell them


class Style:
    """How to shard a module: "column", "row", "vocab", or "sum_grad" for `sum_gradients`.

    `unit` keeps that many features together, such as a head's. `options` go to the parallel layer.
    """

    def __init__(self, name: str, *, unit: int = 1, **options: Any) -> None:
        self.name, self.unit, self.options = _ALIASES.get(name, name), unit, options
        if self.name not in (*_LAYERS, "sum_grad"):
            raise ValueError(f"unknown style {name!r}: choose from {', '.join(_LAYERS)}, sum_grad")
        if self.name == "sum_grad" and (options or unit != 1):
            raise ValueError("the style 'sum_grad' takes no options")
        if unit != 1 and "split" in options:
            raise ValueError("give a style either unit or split, not both")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Style) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"Style({self.name!r}, unit={self.unit}, **{self.options})"

    def _blank(self, module: nn.Module, comm: Communicator) -> ShardedLayer:
        """The layer that will replace `module`, with no memory yet."""
        source, length, layer = _LAYERS[self.name]
        if type(module) is not source:  # a subclass may compute something else
            raise ValueError(
                f"the style {self.name!r} takes a plain nn.{source.__name__}, "
                f"not a {type(module).__module__}.{type(module).__name__}"
            )
        split = Split.even(getattr(module, length), comm.size, self.unit)
        return layer._like(module, **{"split": split, **self.options}, comm=comm)


Plan = Mapping[str, str | Style]


class Sharding:
    """A plan that has been checked against a model. Nothing changes until `apply`."""

    def __init__(self, model: nn.Module, plan: Plan, comm: Communicator) -> None:
        self._model, self._comm = model, comm
        self._layers: dict[nn.Module, ShardedLayer] = {}
        self._summed: list[nn.Module] = []
        modules = dict(model.named_modules(remove_duplicate=False))
        for module, (name, style) in _match(modules, plan).items():
            with _refusing(name):
                if any(recorded_layouts(inner) for inner in module.modules()):
                    raise ValueError("it is sharded already")
                if style.name == "sum_grad":
                    self._summed.append(module)
                    continue
                self._layers[module] = layer = style._blank(module, comm)
                _check_replaceable(name, module, layer)
        self._check_ties(modules)

    def _check_ties(self, modules: dict[str, nn.Module]) -> None:
        summed = {inner for module in self._summed for inner in module.modules()}
        first: dict[Tensor, tuple[str, Layout]] = {}
        for path, module in modules.items():
            if module in summed and module in self._layers:
                raise ValueError(f"cannot shard {path}: it is inside a module marked 'sum_grad'")
            records = recorded_layouts(self._layers.get(module, module))
            for name, parameter in module.named_parameters(recurse=False):
                layout = records.get(name) or Layout(parameter.shape, sum_grad=module in summed)
                other, theirs = first.setdefault(parameter, (f"{path}.{name}", layout))
                if theirs != layout:
                    raise ValueError(
                        f"cannot shard {path}.{name}: it is tied to {other}, "
                        "and the plan does not split the two alike"
                    )

    def apply(self) -> None:
        """One layer at a time, so that memory never holds more than the model and one shard."""
        places: dict[nn.Module, list[tuple[nn.Module, str]]] = {}
        for parent in self._model.modules():
            for name, child in parent._modules.items():
                if child is not None and child in self._layers:
                    places.setdefault(child, []).append((parent, name))
        shards: dict[int, nn.Parameter] = {}  # by the id of the whole, which must be let go
        while self._layers:
            module, layer = self._layers.popitem()
            layer._adopt(module)
            for name, shard in list(layer.named_parameters()):
                setattr(layer, name, shards.setdefault(id(getattr(module, name)), shard))
            layer._forward_hooks = module._forward_hooks
            for parent, name in places.pop(module):
                setattr(parent, name, layer)
                if isinstance(parent, nn.TransformerEncoderLayer):
                    # Turns off its inference path, which reads the weights and skips the layers.
                    parent.activation_relu_or_gelu = 0
        for module in self._summed:
            sum_gradients(module, comm=self._comm)


def _match(modules: dict[str, nn.Module], plan: Plan) -> dict[nn.Module, tuple[str, Style]]:
    matches: dict[nn.Module, tuple[str, Style]] = {}
    for pattern, given in plan.items():
        if not isinstance(given, str | Style):
            raise TypeError(f"the style of {pattern!r} must be a name or a Style, not {given!r}")
        style = Style(given) if isinstance(given, str) else given
        names = [pattern] if pattern in modules else [n for n in modules if fnmatchcase(n, pattern)]
        if not names:
            raise ValueError(f"the pattern {pattern!r} matches no module's name")
        for name in names:
            if matches.setdefault(modules[name], (name, style))[1] != style:
                raise ValueError(f"cannot shard {name}: the plan gives it two styles")
    return matches


def _check_replaceable(name: str, module: nn.Module, layer: ShardedLayer) -> None:
    if not name:
        raise ValueError("a model cannot replace itself: use from_linear or from_embedding")
    parameters = dict(module.named_parameters())
    plain = all(type(parameter) is nn.Parameter for parameter in parameters.values())
    if not plain or parameters.keys() != recorded_layouts(layer).keys():
        raise ValueError("its parameters are not just a plain weight and bias")
    hooks: list[Any] = [
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    ]
    if isinstance(module, nn.Embedding):  # its output stays whole, so plain hooks carry over
        hooks.append(module._forward_hooks_with_kwargs)
    else:
        hooks.append(module._forward_hooks)
    if any(hooks) or "forward" in vars(module):
        raise ValueError("it has hooks, or a replaced forward, which expect the whole layer")


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot shard {name or 'the model'}: {error}") from None
