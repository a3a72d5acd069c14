"""Registers the `torch.ops.tpcomm` operators, and decides when a call can do without them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tpcomm.communicator import Communicator
from tpcomm.registry import from_handle
from tpcomm.torch_private import (
    bare_apply,
    in_autocast,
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
CommRef = Sequence[int]

_grad_enabled = torch.is_grad_enabled
_PLAIN = (Tensor, torch.nn.Parameter)


def ref_of(comm: Communicator) -> list[int]:
    return [comm.handle, comm.rank, comm.size]


def comm_from(ref: CommRef) -> Communicator:
    return from_handle(ref[0])


def runs_directly(*tensors: Tensor | None) -> bool:
    """Whether nothing records this call, so that it can skip the dispatcher.

    The answer is a rank's own affair: both ways must make the same collective calls.
    """
    if in_forward_ad(tensors):  # the operators would drop the tangent without a word
        raise NotImplementedError("tpcomm's operations have no forward-mode derivatives")
    if _is_tracing():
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


def only_autograd_records(x: Tensor) -> bool:
    """Whether autograd records a call on `x`, and nothing else sees or alters it."""
    if type(x) not in _PLAIN or not x.requires_grad or _is_tracing():
        return False
    return _grad_enabled() and not (in_autocast() or in_forward_ad((x,)) or x.is_meta)


def _is_tracing() -> bool:
    """Whether anything but autograd looks on. All of these see operators only."""
    return bool(is_compiling() or in_dispatch_mode() or in_functorch() or in_jit_trace())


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
    *,
    eager_kernel: Callable | None = None,
) -> Callable:
    """Registers an operator, and gives the function that calls it.

    Its ordered effect stops a compiler from dropping, merging or moving a call. Where only autograd
    looks on, the function skips the dispatcher, which costs many times a small collective.

    Args:
        schema: Tensors come first, and a `CommRef` last.
        kernel: Takes the same arguments, with a communicator for the `CommRef`.
        fake: Gives outputs of the right shapes, for tracing.
        backward, setup_context: As for `torch.library.register_autograd`. Both ways use them.
        eager_kernel: Replaces `kernel` outside the dispatcher, where it may return its input.
    """
    run = _below_autograd(kernel)

    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, run, "CompositeExplicitAutograd")
    qualified = f"tpcomm::{name}"
    ordered = keep_in_order(_library, qualified)
    torch.library.register_fake(qualified, fake if ordered else _refuse_tracing, lib=_library)
    operator = getattr(torch.ops.tpcomm, name).default
    if backward is None:
        return operator
    torch.library.register_autograd(qualified, backward, setup_context=setup_context, lib=_library)
    eager = _autograd_function(
        name, _below_autograd(eager_kernel or kernel), backward, setup_context
    )
    tensors = schema.partition("->")[0].count("Tensor")

    def call(*args: Any) -> Any:
        if _is_tracing():
            return operator(*args)
        for x in args[:tensors]:
            if x is not None and (type(x) not in _PLAIN or x.is_meta):
                return operator(*args)
        return eager(*args)

    return call


def _below_autograd(kernel: Callable) -> Callable:
    """`kernel` as an operator's body: its operands are already cast, and its result is no view."""

    def run(*args: Any) -> Any:
        comm = from_handle(args[-1][0])
        with without_view_tracking():
            if not in_autocast():
                return kernel(*args[:-1], comm)
            with without_autocast():
                return kernel(*args[:-1], comm)

    return run


def _autograd_function(
    name: str, run: Callable, backward: Callable, setup_context: Callable
) -> Callable:
    def forward(ctx: Any, *args: Any) -> Any:
        output = run(*args)
        setup_context(ctx, args, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return bare_apply(type(name.title().replace("_", ""), (torch.autograd.Function,), methods))
