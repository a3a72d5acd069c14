"""How a call shows itself to the profiler, and which other observers it must refuse."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tpcomm.torch_private import (
    dispatch_modes,
    end_span_with,
    in_dispatch_mode,
    in_profiler,
    profiler_span,
)

# These learn of a call from the operators that torch's C++ backends go through. A backend in Python
# goes through none, so a graph or a count would lack the call.
_BLIND_MODES = {
    "ProxyTorchDispatchMode": "make_fx",
    "CommDebugMode": "CommDebugMode",
    "FakeTensorMode": "FakeTensorMode",
}


def is_observed() -> bool:
    return bool(in_profiler() or in_dispatch_mode())


def observed(name: str, tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager:
    """The span of the call `name`, named as gloo names its own."""
    for mode in dispatch_modes():
        for kind in type(mode).__mro__:
            if kind.__name__ in _BLIND_MODES:
                raise NotImplementedError(
                    f"{_BLIND_MODES[kind.__name__]} cannot see {name} on the tpcomm backend: use "
                    "torch's functional collectives or tpcomm's own operations, which it does see"
                )
    return profiler_span(f"tpcomm:{name}", list(tensors))


def until_it_returns(name: str, function: Callable[..., None]) -> Callable[..., None]:
    """`function`, with a span `name` from now until it has run in the background."""
    ended: torch.futures.Future = torch.futures.Future()
    with torch.profiler.record_function(f"tpcomm:{name}") as span:
        end_span_with(span, ended)

    def run(*arguments: object) -> None:
        try:
            function(*arguments)
        finally:
            ended.set_result(None)

    return run
