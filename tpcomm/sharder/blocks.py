"""The style "block": a module inside which each rank does its own part of the work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled, nn

from tpcomm import ops
from tpcomm.communicator import Communicator
from tpcomm.torch_private import hook_table, store_hooks_in_order


@dataclass(frozen=True)
class Block:
    """The options of the style.

    Args:
        sum_input_grad: Sum the gradients of the module's tensor arguments, once for all the column
            layers inside it, and the gradients of the parameters inside it that have no style.
        reduce_output: The module's (first) output is this rank's term of a sum, to be all-reduced.
            Row layers inside it then send nothing.
        biases: The names of its own parameters that are added to that sum, and must count once.
    """

    sum_input_grad: bool = True
    reduce_output: bool = False
    biases: Sequence[str] = ()

    def attach(self, module: nn.Module, comm: Communicator) -> None:
        """Put the collectives around the `forward` of `module`."""
        if self.sum_input_grad:
            module.register_forward_pre_hook(partial(_enter, comm), with_kwargs=True)
        if self.reduce_output:  # first, so that other hooks see the whole output
            module.register_forward_hook(partial(_leave, comm), prepend=True)
            store_hooks_in_order(module, "forward")


def wrap_entry(module: nn.Module, wrapper: Callable) -> bool:
    """Have a block call `wrapper(hook, ...)` in place of its pre-hook. False if it has none."""
    hooks = hook_table(module, "forward_pre")
    keys = [key for key, hook in hooks.items() if getattr(hook, "func", None) is _enter]
    for key in keys:
        hooks[key] = partial(wrapper, hooks[key])
    return bool(keys)


def _enter(comm: Communicator, block: nn.Module, args: tuple, kwargs: dict) -> tuple | None:
    if not is_grad_enabled():
        return None

    def entered(value: Any) -> Any:
        return ops.all_reduce_grad(value, comm=comm) if isinstance(value, Tensor) else value

    return tuple(entered(each) for each in args), {k: entered(v) for k, v in kwargs.items()}


def _leave(comm: Communicator, block: nn.Module, args: tuple, out: Any) -> Any:
    if isinstance(out, tuple):
        return ops.all_reduce(out[0], comm=comm), *out[1:]
    return ops.all_reduce(out, comm=comm)
