"""Sharded matmuls in chunks: one travels on a second stream while another is computed.

Everything is allocated on the caller's stream, which waits for the second before a call returns.
So the allocator cannot reuse memory that is still in flight, and the calls can be captured.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tpcomm.kernels import Weight
from tpcomm.transports.base import Transport
from tpcomm.transports.fused import Fused
from tpcomm.transports.streams import using_stream

# Smaller chunks would be bound by latency and leave the GPU's tiles unfilled. These are estimates.
MIN_CHUNK_BYTES = 1 << 20
MIN_CHUNK_ROWS = 256
MAX_CHUNKS = 4


class Overlap(Fused):
    """Each method gives None if the chunks would be too small."""

    overlaps = True

    def __init__(self, transport: Transport, device: torch.device, second: Any) -> None:
        self._transport = transport
        self._device = device
        self._streams: Any = torch.get_device_module(device)
        self._second = second
        self._one_host = len({member.boot_id for member in transport.group.members}) == 1

    def linear_all_reduce(
        self, x: Tensor, weight: Weight, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor | None:
        rows, n, k = math.prod(x.shape[:-1]), weight.values.shape[0], x.shape[-1]
        chunks = min(_most_chunks(rows, n * x.itemsize), MAX_CHUNKS)
        # A quantised weight would have to be widened whole, or once for each chunk.
        if chunks < 2 or self._transport.size == 1 or weight.format != "dense":
            return None
        if x.dtype is torch.float16:  # whose terms the caller sums in fp32
            return None
        out, matrix = x.new_empty((*x.shape[:-1], n)), weight.values
        with self._joined() as first:
            blocks = out.view(rows, n).tensor_split(chunks)
            for part, block in zip(x.view(rows, k).tensor_split(chunks), blocks, strict=True):
                _linear(part, matrix, None, block)
                with self._after(first):
                    self._transport.all_reduce(block, block, "sum")
        for addend in (bias, residual):
            if addend is not None:
                out += addend
        return out

    def all_gather_linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Sequence[int],
        gathered: Tensor | None = None,
    ) -> Tensor | None:
        """This rank's rows are multiplied while the next rank's arrive, and so on."""
        if not self._pays_by_rank(rows, x.shape[1] * x.itemsize):
            return None
        rank, total = self._transport.rank, sum(rows)
        out = x.new_empty((total, weight.shape[0]))
        whole = x.new_empty((total, x.shape[1])) if gathered is None else gathered
        inputs, outputs = whole.split(list(rows)), out.split(list(rows))
        with self._joined() as first:
            arrivals = []
            with self._after(first):
                for target, source in self._shifts():
                    self._exchange(x, target, inputs[source], source)
                    arrivals.append((source, self._second.record_event()))
            _linear(x, weight, bias, outputs[rank])
            if gathered is not None:
                inputs[rank].copy_(x)
            for source, arrival in arrivals:
                first.wait_event(arrival)
                _linear(inputs[source], weight, bias, outputs[source])
        return out

    def linear_reduce_scatter(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Sequence[int]
    ) -> Tensor | None:
        """Each rank's rows leave as soon as they are computed; this rank's own come last."""
        n = weight.shape[0]
        if not self._pays_by_rank(rows, n * x.itemsize):
            return None
        rank = self._transport.rank
        inputs, outgoing = x.split(list(rows)), x.new_empty((sum(rows), n)).split(list(rows))
        partials = x.new_empty((len(rows), rows[rank], n))
        with self._joined() as first:
            for target, source in self._shifts():
                _linear(inputs[target], weight, None, outgoing[target])
                with self._after(first):
                    self._exchange(outgoing[target], target, partials[source], source)
            _linear(inputs[rank], weight, bias, partials[rank])
        return torch.sum(partials, 0, out=x.new_empty((rows[rank], n)))  # `out` rules out autocast

    def _pays_by_rank(self, rows: Sequence[int], row_bytes: int) -> bool:
        # Between hosts, sending to every rank would cross the network more often than a ring does.
        return self._one_host and 1 < len(rows) <= _most_chunks(sum(rows), row_bytes)

    def _shifts(self) -> list[tuple[int, int]]:
        """For each step, whom this rank sends to and receives from. No link is used twice."""
        rank, size = self._transport.rank, self._transport.size
        return [((rank + step) % size, (rank - step) % size) for step in range(1, size)]

    def _exchange(self, src: Tensor, target: int, dst: Tensor, source: int) -> None:
        sent, received = [0] * self._transport.size, [0] * self._transport.size
        sent[target], received[source] = src.numel(), dst.numel()
        self._transport.all_to_all(src, dst, sent, received)

    @contextmanager
    def _joined(self) -> Iterator[Any]:
        """Gives the caller's stream, and has it wait for the second at the end."""
        first = self._streams.current_stream(self._device)
        try:
            yield first
        finally:
            first.wait_stream(self._second)

    def _after(self, first: Any) -> Any:
        """A context for work on the second stream that follows all that is now on `first`."""
        self._second.wait_stream(first)
        return using_stream(self._second)


def _most_chunks(rows: int, row_bytes: int) -> int:
    return min(rows // MIN_CHUNK_ROWS, rows * row_bytes // MIN_CHUNK_BYTES)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(x, weight.t(), out=out)
    else:
        torch.addmm(bias, x, weight.t(), out=out)
