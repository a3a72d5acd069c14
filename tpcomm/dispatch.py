"""Sends a communicator's call to the right transport, now or behind earlier asynchronous calls."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from tpcomm.errors import CommError
from tpcomm.torch_private import mark_written
from tpcomm.transports import operands
from tpcomm.transports.base import NO_SHORTCUTS, Transport
from tpcomm.transports.timed import Stopwatch, timed
from tpcomm.work import Lane

T = TypeVar("T")

# Collectives share the queue None. Each direction and peer has its own, so that two ranks can both
# start a send before either receives.
QueueKey = tuple[str, int] | None


class Dispatcher:
    """Owns a communicator's transports and its queues of asynchronous calls.

    `transport` carries tensors on `device`; `cpu`, which may be the same, carries CPU tensors.
    """

    def __init__(self, device: torch.device, transport: Transport, cpu: Transport) -> None:
        self.device = device
        self.transport = transport
        self.cpu = cpu
        self.closed = False
        # What a blocking call tries first. `_choose_shortcuts` alone decides when it may.
        self.shortcuts = transport.shortcuts
        self._choosing = threading.Lock()
        self._outstanding: set[Lane] = set()
        self._lanes: dict[QueueKey, Lane] = defaultdict(
            lambda: Lane(self._outstanding, through_host=cpu is transport)
        )

    def _choose_shortcuts(self) -> None:
        """A shortcut skips the queues, so it would overtake an asynchronous call."""
        with self._choosing:
            barred = self.closed or self._outstanding
            self.shortcuts = NO_SHORTCUTS if barred else self.transport.shortcuts

    def check_open(self) -> None:
        if self.closed:
            raise CommError("the communicator is closed, or was inherited through a fork")

    def route(self, x: Tensor) -> Transport:
        """The transport that carries `x`. Raises if none does."""
        self.check_open()
        operands.check_tensor(x)
        if x.is_cpu:
            if self.cpu is not self.transport:
                self.transport.raise_if_failed()
            return self.cpu
        if x.device != self.device:
            raise ValueError(f"a tensor on {x.device} was given to a communicator on {self.device}")
        return self.transport

    def issue(
        self,
        call: Callable[[], T],
        tensors: Sequence[Tensor],
        async_op: bool,
        queue: QueueKey = None,
    ) -> Any:
        """The result of `call`, or a `Work` for it. `tensors` are those that it touches."""
        if async_op:
            work = self._lanes[queue].submit(call, tensors)
            self._choose_shortcuts()
            return work
        self.drain(queue)
        return call()

    def issue_in_place(
        self,
        x: Tensor,
        update: Callable[[Tensor], None],
        async_op: bool,
        *inputs: Tensor,
        queue: QueueKey = None,
    ) -> Any:
        """`issue`, for a call that rewrites the dense form of `x` and gives `x`."""
        operands.check_writable(x)
        mark_written((x,))
        return self.issue(lambda: operands.update(x, update), [x, *inputs], async_op, queue)

    def drain(self, queue: QueueKey = None) -> None:
        """Order the caller's next call after the asynchronous calls in `queue`."""
        if self._outstanding and self._lanes.get(queue) in self._outstanding:
            self._lanes[queue].drain()
            self._choose_shortcuts()

    @contextmanager
    def timed(self) -> Iterator[Stopwatch]:
        stopwatch, usual = Stopwatch(self.device), (self.transport, self.cpu)
        stand_ins = {transport: timed(transport, stopwatch) for transport in usual}
        self.transport, self.cpu = (stand_ins[transport] for transport in usual)
        self._choose_shortcuts()
        try:
            yield stopwatch
        finally:
            self.transport, self.cpu = usual
            self._choose_shortcuts()

    def disown(self) -> None:
        """Refuse all later calls, and free nothing. It takes no lock, so a forked child may."""
        self.closed, self.shortcuts = True, NO_SHORTCUTS

    def close(self, *, finish_calls: bool) -> None:
        self.disown()
        with ExitStack() as closing:  # last first, and each whatever the others raise
            closing.callback(self.transport.group.close)
            for lane in self._lanes.values():
                closing.callback(lane.close)
            if self.cpu is not self.transport:
                closing.callback(self.cpu.close)
            closing.callback(self.transport.close)
            for lane in list(self._outstanding) if finish_calls else ():
                lane.drain()
