"""Registers the `torch.ops.tpcomm` operators, and decides when a call can do without them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tpcomm.communicator import Communicator
from tpcomm.registry import from_handle
from tpcomm.torch_private import (
    in_dispatch_mode,
    in_forward_ad,
    in_functorch,
    in_jit_trace,
    keep_in_order,
    without_autocast,
    without_view_tracking,
)

_library = torch.library.Library("tpcomm", "FRAGMENT")

# How an operator's schema holds a communicator: [handle, rank, size]. Shapes and backward graphs
# depend on the last two, and ranks share torch.compile's cache, which is keyed on the graph.
Place = Sequence[int]

_grad_enabled = torch.is_grad_enabled
_PLAIN = (Tensor, torch.nn.Parameter)


def place_of(comm: Communicator) -> list[int]:
    return [comm.handle, comm.rank, comm.size]


def comm_at(place: Place) -> Communicator:
    return from_handle(place[0])


def runs_directly(*tensors: Tensor | None) -> bool:
    """Whether nothing records this call, so that it can skip the dispatcher.

    The answer is a rank's own affair: both ways must make the same collective calls.
    """
    if in_forward_ad(tensors):  # the operators would drop the tangent without a word
        raise NotImplementedError("tpcomm's operations have no forward-mode derivatives")
    if is_compiling() or in_dispatch_mode() or in_functorch() or in_jit_trace():
        return False
    recording = _grad_enabled()
    for x in tensors:
        if x is None:
            continue
        if type(x) not in _PLAIN:
            if not isinstance(x, Tensor):
                raise TypeError(f"expected a tensor, got {type(x).__name__}")
            return False
        if recording and x.requires_grad:
            return False
    return True


def needs_grad(x: Tensor) -> bool:
    return _grad_enabled() and x.requires_grad


def _keep_options(ctx: Any, inputs: tuple, output: Any) -> None:
    ctx.options = inputs[1:]


def _refuse_tracing(*_: Any) -> None:
    raise NotImplementedError(
        f"torch {torch.__version__} may reorder tpcomm's collectives when it compiles them: "
        "run the model eagerly, or upgrade tpcomm"
    )


def define(
    schema: str,
    kernel: Callable,
    fake: Callable,
    backward: Callable | None = None,
    setup_context: Callable = _keep_options,
) -> Callable:
    """An operator whose last argument is a `Place`, which `kernel` gets as a communicator.

    Its ordered effect stops a compiler from dropping, merging or moving a call.
    """

    def run(*args: Any) -> Any:
        with without_view_tracking(), without_autocast():
            return kernel(*args[:-1], comm_at(args[-1]))

    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, run, "CompositeExplicitAutograd")
    qualified = f"tpcomm::{name}"
    ordered = keep_in_order(_library, qualified)
    torch.library.register_fake(qualified, fake if ordered else _refuse_tracing, lib=_library)
    if backward is not None:
        torch.library.register_autograd(
            qualified, backward, setup_context=setup_context, lib=_library
        )
    return getattr(torch.ops.tpcomm, name).default
