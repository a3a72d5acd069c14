"""Compares across the ranks, on every call, what a sharded model needs to be replicated.

A *watch* lies at a model's entry, or in a layer. One that communicates anyway compares at once. A
column-parallel layer sends nothing, and may be called on one rank alone. So its watch only leaves a
copy of the input, for the next comparison.

Calls are counted when they run, not when they are traced, so compiled and eager ranks stay in step.
Calls inside a CUDA graph capture are neither counted nor compared.
"""

import copy
import itertools
import math
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from tpcomm.agreement import require_same
from tpcomm.communicator import Communicator
from tpcomm.nn.guard import weights
from tpcomm.nn.guard.comparison import CALL, COARSE, FINE, Comparer, Item, is_comparable, snapshot
from tpcomm.nn.guard.enabled import this_thread
from tpcomm.nn.guard.structure import SAME_MODEL, is_known, structure
from tpcomm.nn.shards import is_dtensor, local_values
from tpcomm.ops.library import define, ref_of
from tpcomm.torch_private import in_autocast, in_dispatch_mode, in_functorch

PREPARE_ADVICE = (
    "Under a trainer or an accelerator, add the line tpcomm.prepare(trainer) before it trains, or "
    "tpcomm.prepare(accelerator) before its own prepare(). For Lightning, see "
    "docs/checkpoints.md#lightning."
)
_SAME_INPUTS = (
    f"the ranks that share a model must give it the same batch. {PREPARE_ADVICE} A trainer that "
    "runs the model while it is built needs tpcomm.prepare(args) before that."
)
_SAME_ACTIVATIONS = (
    "if the model draws random numbers, as dropout and SpecAugment do, seed torch, numpy and "
    f"random alike on all ranks. And {_SAME_INPUTS}"
)
_SAME_LOSS = (
    "all ranks must compute the same loss, from the same labels, and read no split weight as if it "
    f"were whole. {PREPARE_ADVICE}"
)
# A column-parallel layer that nothing communicates after stops leaving copies after this many.
_MAX_UNSENT = 4

_watches: weakref.WeakValueDictionary[int, "Watch"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Exchange(Comparer):
    """What the watches of one communicator have in common."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        self.latest_of_kind: dict[str, int] = {}  # the order of the last such watch to be called
        self.left: dict[str, tuple[int, Item, Watch]] = {}  # how often, what last, and by which
        comm.before_close(partial(_exchanges.pop, comm))
        comm.after_close(partial(self.read, wait=True))

    def settle(self, items: dict[str, Item], occasion: int = CALL, flag: bool = False) -> bool:
        """Collective. `compare` what has been left, and `items`."""
        # Ranks that have called a layer unequally often give different names.
        left = {f"{name}#{count}": item for name, (count, item, _) in self.left.items()}
        self.left = {}
        return self.compare(left | items, occasion, flag=flag)


_exchanges: dict[Communicator, Exchange] = {}
guarded: weakref.WeakSet["Guarded"] = weakref.WeakSet()


def exchange_of(comm: Communicator) -> Exchange:
    if comm not in _exchanges:
        _exchanges[comm] = Exchange(comm)
    return _exchanges[comm]


class Guarded:
    """A model, or a layer outside any that the guard knows, and when its weights are compared.

    Attributes:
        calls: How many have begun.
        fresh_at: The call before which its weights were last made or loaded.
        is_fresh: They have not been compared since.
    """

    def __init__(self, root: nn.Module, comm: Communicator, settings: Mapping | None) -> None:
        """`settings` are compared with the structure. A lone layer has None."""
        self.root, self.comm, self.settings = weakref.ref(root), comm, settings
        self.exchange = exchange_of(comm)
        self.calls, self.fresh_at, self.is_fresh = 0, 0, True
        self.latest: float = math.inf  # the order of the last watch that compared
        self.number = next(_numbers)
        guarded.add(self)

    def __deepcopy__(self, memo: dict) -> "Guarded | None":
        root = memo.get(id(self.root()))  # None if only a part of the model is copied
        return None if root is None else Guarded(root, self.comm, self.settings)

    def modules(self) -> dict[str, nn.Module]:
        if (root := self.root()) is None:
            return {}
        if self.settings is None:
            return {type(root).__name__: root}
        return {path: each for path, each in root.named_modules() if is_known(each)}

    def is_due(self) -> bool:
        """Whether this call compares the weights. On a GPU that waits, so it is done seldom."""
        now_and_then = self.calls & (self.calls - 1) == 0 and self.comm.device.type == "cpu"
        return self.is_fresh or self.comm.check or now_and_then

    def inspect(self, others: Mapping[str, nn.Module] | None = None) -> None:
        """Collective. Compare the weights, and those of `others`, which some ranks may lack."""
        comm, exchange, modules = self.comm, self.exchange, self.modules()
        exchange.read(wait=True)
        # The garbage collector may have freed the rest of the model on some ranks only.
        whole, fresh = zip(*comm.all_gather_json([bool(modules), self.is_fresh]), strict=True)
        if any(fresh):
            self.fresh_at = self.calls
            if all(whole):
                require_same(comm, {**(self.settings or {}), **structure(modules)}, SAME_MODEL)
        self.is_fresh = True  # if it raises, so that the next call compares too
        modules = {**(others or {}), **modules}
        calls = self.calls - self.fresh_at
        exchange.compare(weights.weight_items(modules, comm.rank, calls, exchange))
        exchange.read(wait=True)
        weights.require_distinct_shards(modules, comm)
        self.is_fresh = False


class Watch:
    """The guard's part in one layer or entry.

    Attributes:
        can_wait: A later watch will compare in the same call, so it does only if it begins one.
        order: It is higher for watches that come later in a model.
    """

    can_wait = False

    def __init__(self, module: nn.Module, comm: Communicator, model: Guarded | None = None) -> None:
        self.name = type(module).__name__
        self.model = model or Guarded(module, comm, None)
        self._module, self._comm = weakref.ref(module), comm
        self._on_gpu = comm.device.type == "cuda"
        self._kind, self._has_compared = "", False
        self.order = next(_numbers)
        # A tensor, since torch.compile would compile a repeated block anew for each integer.
        self._number = torch.tensor([self.order], device="cpu")
        _watches[self.order] = self

    def __deepcopy__(self, memo: dict) -> "Watch":
        watch = type(self)(memo[id(self._module())], self._comm, copy.deepcopy(self.model, memo))
        vars(watch).update({k: v for k, v in vars(self).items() if k[0] != "_" and k != "model"})
        return watch

    def __call__(self, sends: bool, x: Tensor | None, residual: Tensor | None = None) -> None:
        """Note a call of the layer, whose replicated operands are `x` and `residual`."""
        self.note(sends, {"inputs to {}": x, "residuals to {}": residual})

    def note(self, sends: bool, operands: dict[str, Any]) -> None:
        """`operands` are named by patterns, in which the watch's name takes the place of "{}"."""
        if this_thread.paused:  # a graph that is traced now gets no watch
            return
        tensors = {name: x for name, x in operands.items() if x is not None and is_comparable(x)}
        if is_compiling() or in_dispatch_mode():
            values, names = [x.detach() for x in tensors.values()], "\n".join(tensors)
            _watch_op(self._number, values, names, sends, in_autocast(), ref_of(self._comm))
        elif not in_functorch():
            self.run(tensors, sends, in_autocast())

    def run(self, tensors: Mapping[str, Tensor], sends: bool, autocast: bool) -> None:
        model, self._has_compared = self.model, False
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            return
        # A watch that is no later than the last one begins a new call.
        begins = self.order <= model.latest and (sends or model.settings is None)
        if begins or sends:
            model.calls, model.latest = model.calls + begins, self.order
        if model.settings is None and self._follows_its_like():
            if model.calls & (model.calls - 1) and not self._comm.check:
                return
        if sends and (begins or not self.can_wait):
            self._compare(tensors, autocast, begins)
            return
        for name, x in tensors.items():
            self._leave(name.replace("{}", self.name), x, autocast)

    def _compare(self, tensors: Mapping[str, Tensor], autocast: bool, begins: bool) -> None:
        model, exchange = self.model, self.model.exchange
        model.latest = math.inf  # an error ends the call
        if begins and model.settings is not None and (root := model.root()) is not None:
            vars(root)["_tpcomm_outline"].require_intact(root)
        items = {k.replace("{}", self.name): self._item(x, autocast) for k, x in tensors.items()}
        waiting = [watch for *_, watch in exchange.left.values()] if model.settings is None else []
        if exchange.settle(items, flag=begins and model.is_due()):
            lone = (each.model.modules() for each in waiting if each.model.settings is None)
            model.inspect({name: layer for each in lone for name, layer in each.items()})
        model.latest, self._has_compared = self.order, True

    def _leave(self, name: str, x: Tensor, autocast: bool, remedy: str = "") -> None:
        left, name = self.model.exchange.left, f"{name}#{self._kind}"
        if (count := left[name][0] + 1 if name in left else 1) <= _MAX_UNSENT:
            item = self._item(x, autocast)
            left[name] = (
                count,
                item._replace(values=snapshot(x), remedy=remedy or item.remedy),
                self,
            )

    def _follows_its_like(self) -> bool:
        """For a lone layer: whether one of its kind has been called before it in this pass."""
        self._kind = self._kind or repr(self._module())
        latest = self.model.exchange.latest_of_kind
        before, latest[self._kind] = latest.get(self._kind, math.inf), self.order
        return before < self.order

    def _item(self, x: Tensor, autocast: bool) -> Item:
        coarse = autocast or x.itemsize < 4 or x.is_cuda
        self.model.exchange.is_coarse |= coarse and x.is_floating_point()
        return Item(x, _SAME_ACTIVATIONS, COARSE if coarse else FINE, True)

    def output(self, out: Tensor) -> Tensor:
        """Have backward leave the gradient of the replicated `out`, which depends on the loss."""
        if not is_compiling() and self._has_compared and out.requires_grad:
            self._has_compared = False
            out.register_hook(partial(self._leave_gradient, in_autocast()))
        return out

    def _leave_gradient(self, autocast: bool, grad: Any) -> None:
        if is_compiling() or in_dispatch_mode() or in_functorch() or not is_comparable(grad):
            return
        if not (grad.is_cuda and torch.cuda.is_current_stream_capturing()):
            self._leave(f"gradients of {self.name}'s output", grad, autocast, _SAME_LOSS)


def _run_watch(
    number: Tensor, values: list[Tensor], names: str, sends: bool, autocast: bool, comm: Any
) -> Tensor:
    watch = _watches.get(int(number))  # an exported graph may outlive its model
    if watch is not None and not this_thread.paused:
        watch.run(dict(zip(names.splitlines(), values, strict=True)), sends, autocast)
    return number.new_empty(0)


# Its result is on the CPU, which keeps it out of the CUDA graphs that inductor records.
_watch_op = define(
    "watch(Tensor watch, Tensor[] values, str names, bool sends, bool autocast, int[] comm)"
    " -> Tensor",
    _run_watch,
    lambda number, *_: number.new_empty(0),
)


class Entry(Watch):
    """Compares the tensors that a model is given, or a part of it that can be called alone.

    Attributes:
        widths: Those of this rank's split activations. None compares no floats at all.
    """

    widths: frozenset[int] | None = None

    def run(self, tensors: Mapping[str, Tensor], sends: bool, autocast: bool) -> None:
        replicated = {name: x for name, x in tensors.items() if not self._may_be_split(name, x)}
        super().run(replicated, sends, autocast)

    def _may_be_split(self, name: str, x: Tensor) -> bool:
        """A cache holds this rank's heads. Floats that are passed over meet the layers' watches."""
        if not x.is_floating_point() or x.ndim == 0:
            return False
        if self.widths is None or (x.ndim > 3 and "." in name):
            return True
        *others, last = x.shape
        return any(last * length in self.widths for length in (1, *others[1:]))

    def _item(self, x: Tensor, autocast: bool) -> Item:
        return Item(x, _SAME_INPUTS, COARSE if autocast or x.itemsize < 4 else FINE)


def on_entry(module: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    """The forward pre-hook of a module with an `Entry`."""
    if not this_thread.paused:
        found: dict[str, Any] = {}
        _collect({f"argument {at}": each for at, each in enumerate(args)} | kwargs, "", found)
        module._tpcomm_entry.note(True, found)


def _collect(values: Any, prefix: str, found: dict[str, Any]) -> None:
    for key, value in values.items() if isinstance(values, Mapping) else enumerate(values):
        if isinstance(value, Tensor):
            name = "inputs to {}, in " + f"{prefix}{key}"
            found[name] = local_values(value) if is_dtensor(value) else value
        elif value is None or isinstance(value, int | float | str):
            continue
        elif isinstance(value, Mapping | list | tuple):
            _collect(value, f"{prefix}{key}.", found)
        elif hasattr(value, "__dataclass_fields__"):
            fields = {name: getattr(value, name, None) for name in value.__dataclass_fields__}
            _collect(fields, f"{prefix}{key}.", found)
