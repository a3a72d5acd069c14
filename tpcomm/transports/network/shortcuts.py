"""The commonest call between hosts: a sum so small that Python costs as much as the network."""

from collections.abc import Callable

import torch
from torch import Tensor

from tpcomm._C import is_contiguous_on
from tpcomm.torch_private import mark_written
from tpcomm.transports.base import Shortcuts
from tpcomm.transports.calls import Call
from tpcomm.transports.network.arithmetic import reduce_into

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MAX_BYTES = 1 << 20  # of the peers' terms together
_MAX_PLANS = 64


class OneRound:
    """A sum of tensors like `x` in which every rank sends its own to every other."""

    def __init__(self, x: Tensor, rank: int, size: int, memory: Tensor) -> None:
        self.call = Call("all_reduce", x.dtype, x.shape, "sum")
        self.digest = self.call.digest
        self._rank, self._size = rank, size
        terms = memory[: (size - 1) * x.nbytes].view(x.dtype).view(size - 1, *x.shape)
        self._terms = list(terms.unbind())
        peers = [peer for peer in range(size) if peer != rank]
        self.receives = list(zip(peers, self._terms, strict=True))

    def sum_into(self, out: Tensor, mine: Tensor) -> None:
        """Once the terms have arrived. The order is that of the ranks, as in the general path."""
        terms = self._terms.copy()
        terms.insert(self._rank, mine)
        if self._size == 2:
            torch.add(*terms, out=out)
        else:
            reduce_into(out, terms, "sum", self._size)


class SumShortcuts(Shortcuts):
    """`run(plan, x, out)` makes the call. It takes tensors of up to `most_bytes`."""

    def __init__(
        self, run: Callable[[OneRound, Tensor, Tensor], None], rank: int, size: int, most_bytes: int
    ) -> None:
        self._run, self._rank, self._size = run, rank, size
        self._most_bytes = min(most_bytes, _MAX_BYTES // (size - 1))
        self._plans: dict[tuple, OneRound] = {}
        with torch.inference_mode(False):  # or calls outside the mode could not use it
            self._memory = torch.empty(_MAX_BYTES, dtype=torch.uint8, device="cpu")

    def all_reduce_(self, x: Tensor, op: str, /) -> Tensor | None:
        if (plan := self._plan(x, op)) is None:
            return None
        mark_written((x,))
        self._run(plan, x, x)
        return x

    def all_reduce(self, x: Tensor, op: str, /) -> Tensor | None:
        if (plan := self._plan(x, op)) is None:
            return None
        out = x.new_empty(x.shape)
        self._run(plan, x, out)
        return out

    def _plan(self, x: Tensor, op: str) -> OneRound | None:
        if op != "sum" or not is_contiguous_on(x, None):
            return None
        plan = self._plans.get(key := (x.shape, x.dtype))
        if plan is None and x.dtype in _FLOATS and 0 < x.nbytes <= self._most_bytes:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = OneRound(x, self._rank, self._size, self._memory)
        return plan
