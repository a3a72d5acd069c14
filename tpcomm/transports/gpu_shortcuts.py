"""The commonest calls on a GPU transport, whose cost to a program is the host's time."""

import functools

import torch
from torch import Tensor

from tpcomm._C import is_contiguous_on
from tpcomm.sharding import Parts
from tpcomm.torch_private import mark_written
from tpcomm.transports.base import Shortcuts, Transport
from tpcomm.transports.operands import apart_from, gather_source

_parts_of_part = functools.lru_cache(Parts.of_part)
_parts_of_whole = functools.lru_cache(Parts.of_whole)


class GpuShortcuts(Shortcuts):
    """Leaves out `all_to_all`: beside a send and a receive for each rank, any path is cheap."""

    def __init__(self, transport: Transport, device: torch.device) -> None:
        self._transport = transport
        self._rank, self._size, self._index = transport.rank, transport.size, device.index

    def all_reduce_(self, x: Tensor, op: str, /) -> Tensor | None:
        if op != "sum" or not is_contiguous_on(x, self._index):
            return None
        mark_written((x,))
        self._transport.all_reduce(x, x, op)
        return x

    def all_reduce(self, x: Tensor, op: str, /) -> Tensor | None:
        if op != "sum" or not is_contiguous_on(x, self._index):
            return None
        out = x.new_empty(x.shape)
        self._transport.all_reduce(x, out, op)
        return out

    def broadcast_(self, x: Tensor, root: int, /) -> Tensor | None:
        if not (type(root) is int and 0 <= root < self._size and is_contiguous_on(x, self._index)):
            return None
        mark_written((x,))
        self._transport.broadcast(x, root)
        return x

    def all_gather(self, x: Tensor, out: Tensor | None, /) -> Tensor | None:
        if not (is_contiguous_on(x, self._index) and x.ndim):
            return None
        parts = _parts_of_part(x.shape, 0, None, self._rank, self._size)
        if (out := self._output(out, x, parts.shape)) is not None:
            src = gather_source(x, out, parts, self._transport)
            self._transport.all_gather(src, out, parts)
        return out

    def reduce_scatter(self, x: Tensor, op: str, out: Tensor | None, /) -> Tensor | None:
        if op != "sum" or not is_contiguous_on(x, self._index):
            return None
        parts = _parts_of_whole(x.shape, 0, None, self._size)
        if (out := self._output(out, x, parts.part_shape(self._rank))) is not None:
            self._transport.reduce_scatter(apart_from(x, out), out, parts, op)
        return out

    def _output(self, out: Tensor | None, x: Tensor, shape: tuple[int, ...]) -> Tensor | None:
        if out is None:
            return x.new_empty(shape)
        fits = is_contiguous_on(out, self._index) and out.dtype is x.dtype and out.shape == shape
        if not fits:
            return None
        mark_written((out,))
        return out
