"""Sequence-parallel matmuls: torch's matmul reads or writes memory that the peers map."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from tpcomm._C import shm
from tpcomm.bootstrap.group import Group
from tpcomm.kernels import Weight
from tpcomm.kernels.cpu import linear_into
from tpcomm.sharding import Parts, split_sizes


def _chunks(rows: int, capacity: int) -> Iterator[range]:
    """The fewest chunks that fit, of equal sizes: each matmul packs the weight anew."""
    ends = list(itertools.accumulate(split_sizes(rows, math.ceil(rows / capacity))))
    return map(range, [0, *ends], ends)


def _overlaps(chunk: range, rows: Sequence[int]) -> list[range]:
    """For each rank, those of its `rows` that lie in `chunk`, numbered as in the whole."""
    bounds = [min(max(end, chunk.start), chunk.stop) for end in itertools.accumulate(rows)]
    return list(map(range, [chunk.start, *bounds], bounds))


def _take(x: Tensor, rows: range, origin: int = 0) -> Tensor:
    return x[rows.start - origin : rows.stop - origin] if rows else x[:0]


class Workspace:
    """A fixed buffer with a part for each rank. Operands pass through it in chunks of rows.

    Every operation starts with a barrier, so no rank writes what another is still reading.
    """

    def __init__(self, team: shm.Team, group: Group) -> None:
        self._team, self._group = team, group
        with torch.inference_mode(False):
            self._whole = torch.frombuffer(team.workspace(), dtype=torch.uint8)
            self._own = self._whole.chunk(group.size)[group.rank]

    def all_gather_linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Sequence[int],
        gathered: Tensor | None = None,
    ) -> Tensor | None:
        total, rank = sum(rows), self._group.rank
        if (buffer := self._matrix(self._whole, total, x.shape[1], x.dtype)) is None:
            return None
        out = x.new_empty((total, len(weight)))
        parts = Parts((total, x.shape[1]), 0, tuple(rows))
        for chunk in _chunks(total, len(buffer)):
            with self._operation("all_gather_linear", x, parts):
                own = _overlaps(chunk, rows)[rank]
                _take(buffer, own, chunk.start).copy_(_take(x, own, sum(rows[:rank])))
                self._team.barrier()
                if gathered is not None:
                    _take(gathered, chunk).copy_(buffer[: len(chunk)])
                linear_into(_take(out, chunk), buffer[: len(chunk)], Weight(weight), bias)
        return out

    def linear_reduce_scatter(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Sequence[int]
    ) -> Tensor | None:
        total, columns, rank = sum(rows), len(weight), self._group.rank
        if (buffer := self._matrix(self._own, total, columns, x.dtype)) is None:
            return None
        out = x.new_empty((rows[rank], columns))
        with self._operation("linear_reduce_scatter", x, Parts((total, columns), 0, tuple(rows))):
            for chunk in _chunks(total, len(buffer)):
                partial = linear_into(buffer[: len(chunk)], _take(x, chunk), Weight(weight))
                shares = _overlaps(chunk, rows)
                parts = Parts(partial.shape, 0, tuple(map(len, shares)))
                own = _take(out, shares[rank], sum(rows[:rank]))
                self._team.reduce_scatter(partial, own, parts, "sum")
            return out if bias is None else out.add_(bias)

    @staticmethod
    def _matrix(memory: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor | None:
        """As many of `rows` as fit in `memory`; None if that leaves nothing to work on."""
        row_bytes = columns * dtype.itemsize
        rows = min(rows, len(memory) // row_bytes) if row_bytes else 0
        if rows == 0:
            return None
        return memory[: rows * row_bytes].view(dtype).view(rows, columns)

    @contextmanager
    def _operation(self, name: str, like: Tensor, parts: Parts) -> Iterator[None]:
        """A rank that leaves between two steps is out of step for good, so the team fails."""
        try:
            self._team.agree(name, like, parts)
            with torch.no_grad():
                yield
        except BaseException as error:
            who = self._group.describe([self._group.rank])
            self._team.fail(f"{who} raised {type(error).__name__} in {name}")
            raise
