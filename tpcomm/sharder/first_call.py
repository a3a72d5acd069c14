"""Checks a plan that came without example inputs: each kind of block, on its first real ones.

The check runs on a skeleton of the unsharded block, with random weights. So it needs memory for one
block, and it does not touch the model.
"""

import copy
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from tpcomm.communicator import Communicator
from tpcomm.nn.guard.enabled import unguarded
from tpcomm.nn.layout import recorded_layouts
from tpcomm.nn.replication import rng_state
from tpcomm.ops.library import define, ref_of
from tpcomm.sharder.attention import features
from tpcomm.sharder.causes import block_of, inside, kind_of, suspicion
from tpcomm.sharder.plan import enclosing
from tpcomm.sharder.styles import Style
from tpcomm.sharder.trial import drawn, replace_tensors, skeleton, trial
from tpcomm.sharder.verify import CannotRunError, WrongPlanError, compare_runs, floats_in
from tpcomm.torch_private import (
    in_dispatch_mode,
    in_functorch,
    mapped_tensors,
    store_hooks_in_order,
)

# Options with which a layer relies on code outside its block.
_NOT_ALONE = {"sum_input_grad": False, "reduce_output": False, "sequence_parallel": True}

_checks: weakref.WeakValueDictionary[int, "BlockCheck"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def warn_unchecked(what: str, obstacle: str, comm: Communicator) -> None:
    if comm.rank == 0:
        warnings.warn(
            f"the plan for {what} is unchecked ({obstacle}), and a wrong plan can give wrong "
            "results with no error: pass example inputs as verify=, or verify=False",
            stacklevel=2,
        )


def block_checks(
    model: nn.Module, styles: dict[str, Style], comm: Communicator
) -> dict[nn.Module, "BlockCheck"]:
    """Collective, before sharding. The checks, by the module whose input each needs.

    Raises:
        ValueError: A block whose styles look wrong is wrong on a random input.
    """
    checks, seen = {}, set()
    for path, entry, block, own in _blocks(model, styles):
        if (kind := repr([own, *map(kind_of, block.named_modules())])) in seen or entry in checks:
            continue
        seen.add(kind)
        layers = (style for style in own.values() if style.name != "block")
        if any(s.options.get(k) is v for s in layers for k, v in _NOT_ALONE.items()) or any(
            map(recorded_layouts, block.modules())
        ):
            warn_unchecked(path or "the model", "its layers rely on code around them", comm)
            continue
        checks[entry] = check = BlockCheck(path, block, own, comm)
        if suspicion(block, own):
            first: Any = block.get_submodule(next(n for n, s in own.items() if s.name == "column"))
            x = torch.randn(2, 5, features(first)[1], generator=torch.Generator(), device="cpu")
            x = x if first.weight.is_meta else x.to(first.weight.device)
            check.compare({0: x}, gradients=False, strict=True)
    if not seen:
        warn_unchecked(f"this {type(model).__name__}", "it has no block to run", comm)
    return checks


def _blocks(model: nn.Module, styles: dict[str, Style]) -> Iterator[tuple[str, Any, Any, dict]]:
    """For each row layer: the name, first module, whole and styles of what leads up to it."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for row, style in styles.items():
        if style.name != "row" or style.options.get("scatter_input"):
            continue
        path = block_of(row, styles)
        if path == row:  # no column layer comes before it
            continue
        for outer in list(enclosing(path)):
            is_list = type(modules[path]).forward is nn.Module.forward
            if is_list or (outer in styles and styles[outer].name == "block"):
                path = outer
        block, own = modules[path], inside(path, styles)
        if type(block).forward is not nn.Sequential.forward or "" in own:
            yield path, block, block, own
            continue
        steps = [name for name in inside(path, modules) if name and "." not in name]
        steps = steps[: steps.index(next(iter(inside(path, {row: None}))).split(".")[0]) + 1]
        starts = [at for at, name in enumerate(steps) if own.get(name, style).name == "column"]
        part = nn.Sequential()
        for name in steps[starts[-1] if starts else 0 :]:
            part.add_module(name, block.get_submodule(name))
        kept = {n: s for n, s in own.items() if hasattr(part, n.split(".")[0])}
        yield path, part[0] if starts else block, part, kept


class BlockCheck:
    """A forward pre-hook. It checks outputs on the first call, gradients on the first with any."""

    def __init__(
        self, path: str, block: nn.Module, styles: dict[str, Style], comm: Communicator
    ) -> None:
        self._path, self._styles, self._comm = path, styles, comm
        self._block = skeleton(block, set(styles))
        self._originals = weakref.WeakValueDictionary(block.named_modules())
        self._unchecked = {False, True}  # without gradients, and with them
        self._number = torch.tensor([next(_numbers)], device="cpu")
        _checks[int(self._number)] = self

    def __deepcopy__(self, memo: dict) -> "BlockCheck":
        return self

    def attach(self, module: nn.Module) -> None:
        self._handle = module.register_forward_pre_hook(self, prepend=True, with_kwargs=True)
        store_hooks_in_order(module, "forward_pre")

    def __call__(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        if is_compiling() or in_dispatch_mode():  # an operator can carry only tensors
            names = " ".join([f"{key}" for key in given])
            if not all(each is None or isinstance(each, Tensor) for each in given.values()):
                given, names = {}, ""
            values = [None if each is None else each.detach() for each in given.values()]
            _check_op(self._number, values, names, torch.is_grad_enabled(), ref_of(self._comm))
        elif not in_functorch():
            self.run(given, torch.is_grad_enabled())
            if not self._unchecked:
                self._handle.remove()

    def run(self, given: dict[Any, Any], gradients: bool) -> None:
        """Collective. `given` has the block's arguments, by position or keyword."""
        comm, on_gpu = self._comm, self._comm.device.type == "cuda"
        if gradients not in self._unchecked or any(x.is_meta for x in floats_in(given)):
            return
        if on_gpu and torch.cuda.is_current_stream_capturing():
            return
        comm.synchronize(messages=False)
        if on_gpu:
            torch.cuda.current_stream().synchronize()
        # A new thread is outside the caller's autocast, checkpoints, modes and compiler.
        with ThreadPoolExecutor(1) as thread:
            obstacle = thread.submit(self.compare, given, gradients).result()
        self._unchecked -= {False, gradients or bool(obstacle)}
        if obstacle:
            warn_unchecked(self._path or "the model", obstacle, comm)

    @unguarded()
    def compare(self, given: dict[Any, Any], gradients: bool, strict: bool = False) -> str:
        """Collective. Raise if the plan is wrong. Returns why the block cannot be run, or "".

        Unless `strict`, an error or another shape on shards is no proof: the user may have fitted
        the block to its shards, or want a split output.
        """
        comm, block = self._comm, self._block
        tensors: list[Tensor] = []
        inputs: dict[str, Tensor] = {}  # those whose gradients count
        drew: list[bool] = []  # whether each run drew random numbers; the first is unsharded
        mapped_tensors(tensors.append, given)
        shapes = comm.all_gather_json([[str(x.dtype), *x.shape] for x in tensors])
        if not tensors or shapes != shapes[:1] * comm.size:
            return "its arguments are not replicated tensors"
        device = tensors[0].device
        if device.type == "cuda":
            torch.cuda.set_device(device)

        def widened(x: Tensor) -> Tensor:
            dtype = torch.float32 if x.is_floating_point() else x.dtype
            values = torch.ones(x.shape) if x.is_meta else x.detach()
            return values.to(device, dtype, copy=True, memory_format=torch.contiguous_format)

        def argument(x: Tensor) -> Tensor:
            values = comm.broadcast_(widened(x))
            if gradients and x.is_floating_point() and (x.requires_grad or not inputs):
                inputs[f"input {len(inputs)}"] = values.requires_grad_()
            return values

        def parameter(name: str, old: Tensor) -> Tensor:
            if not old.is_floating_point():
                return widened(old)
            values = drawn(name, tuple(old.shape), old.shape[-1] if old.ndim else 1)
            return values.to(device).requires_grad_(gradients and old.requires_grad)

        def run(module: nn.Module) -> list[Tensor]:
            # The block may write to a cache. Its further outputs may hold a rank's own heads.
            tensors_apart = mapped_tensors(Tensor.clone, arguments)
            own = copy.deepcopy(tensors_apart, {id(x): x for x in floats_in(tensors_apart)})
            keywords = {key: own.pop(key) for key in list(own) if isinstance(key, str)}
            before = rng_state(comm)
            out = module(*own.values(), **keywords)
            drew.append(not before.equal(rng_state(comm)))
            return list(floats_in(out))[:1]

        with trial(block, comm):
            replace_tensors(block, parameter, widened)
            arguments = mapped_tensors(argument, given)
            try:
                self._compare_runs(run, inputs)
            except (CannotRunError, WrongPlanError) as error:
                if any(drew[:1]):
                    return "it draws random numbers in eval mode"
                if isinstance(error, WrongPlanError) and (error.is_silent or strict):
                    raise
                return str(error)
        return ""

    def _compare_runs(self, run: Callable, inputs: dict[str, Tensor]) -> None:
        """A block is also right if it is so with the sizes that the user has given it since."""
        compare = partial(
            compare_runs, self._block, self._styles, run, self._comm, inputs, self._path
        )
        try:
            compare()
        except WrongPlanError as error:
            if not error.is_silent:
                raise
            try:
                compare(self._take_sizes)
            except WrongPlanError:
                raise error from None

    def _take_sizes(self, _: Communicator) -> None:
        for path, original in self._originals.items():
            sizes = {name: each for name, each in vars(original).items() if type(each) is int}
            vars(self._block.get_submodule(path)).update(sizes)


def _run_check(number: Tensor, values: list, names: str, gradients: bool, comm: Any) -> Tensor:
    if (check := _checks.get(int(number))) is not None:
        keys = [int(name) if name.isdigit() else name for name in names.split()]
        check.run(dict(zip(keys, values, strict=True)), gradients)
    return number.new_empty(0)


_check_op = define(
    "check_block(Tensor check, Tensor?[] values, str names, bool gradients, int[] comm) -> Tensor",
    _run_check,
    lambda number, *_: number.new_empty(0),
)
