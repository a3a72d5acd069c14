"""The overlap's use of two streams, traced on the CPU with vector clocks.

Two operations on the same memory, of which one writes, must be ordered. A matmul and the transfer
of another chunk must not be, or nothing overlaps.
"""

import contextlib
import itertools
from collections import Counter
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tpcomm.kernels import Weight
from tpcomm.transports.nccl import overlap as nccl_overlap
from tpcomm.transports.nccl.overlap import Overlap

ROWS, WIDTH = [300, 400, 500], 8


class Operation(NamedTuple):
    name: str
    clock: Counter
    reads: list
    writes: list


class Stream:
    def __init__(self, trace):
        self.trace, self.clock = trace, Counter()

    def record_event(self):
        return self.clock.copy()

    def wait_event(self, event):
        if next(self.trace.waits) != self.trace.dropped_wait:
            self.clock |= event

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Trace(TorchDispatchMode):
    """Stands for torch.cuda and for the transport of rank 1 of 3."""

    rank, size = 1, 3
    group = SimpleNamespace(members=[SimpleNamespace(boot_id="one host")])

    def __init__(self, dropped_wait):
        super().__init__()
        self.dropped_wait, self.waits = dropped_wait, itertools.count()
        self.current, self.operations = Stream(self), []

    def note(self, name, reads, writes):
        self.current.clock[self.current] += 1
        self.operations.append(Operation(name, self.current.record_event(), reads, writes))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view and "empty" not in function.__name__:
            reads = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
            self.note(function.__name__, reads, [result])
        return result

    def current_stream(self, device):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        yield
        self.current = previous

    def all_reduce(self, src, dst, *options):
        self.note("transfer", [src], [dst])

    all_to_all = all_reduce


def traced(name, dropped_wait=None):
    trace = Trace(dropped_wait)
    overlap = Overlap(trace, torch.device("cpu"), Stream(trace))
    overlap._streams = trace
    whole, weight, bias = torch.ones(sum(ROWS), WIDTH), torch.ones(WIDTH, WIDTH), torch.ones(WIDTH)
    arguments = {
        "linear_all_reduce": (whole, Weight(weight), bias, whole),
        "all_gather_linear": (torch.ones(ROWS[1], WIDTH), weight, bias, ROWS, whole),
        "linear_reduce_scatter": (whole, weight, bias, ROWS),
    }[name]
    trace.note("the caller makes the operands", [], [arguments[0], weight, bias, whole])
    with trace, mock.patch.object(nccl_overlap, "using_stream", trace.stream):
        getattr(overlap, name)(*arguments)
    used = [x for each in trace.operations for x in each.reads + each.writes]
    trace.note("the allocator reuses everything", [], used)
    return trace


def unordered(trace):
    return [(a, b) for a, b in itertools.combinations(trace.operations, 2) if a.clock - b.clock]


def share_memory(these, those):
    return any(
        a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes
        for a, b in itertools.product(these, those)
    )


def races(trace):
    return [
        (a.name, b.name)
        for a, b in unordered(trace)
        if share_memory(a.writes, b.reads + b.writes) or share_memory(a.reads, b.writes)
    ]


@pytest.mark.parametrize(
    ("name", "overlapped"),
    [("linear_all_reduce", 3), ("all_gather_linear", 2), ("linear_reduce_scatter", 2)],
)
def test_transfers_run_beside_matmuls_and_nothing_races(monkeypatch, name, overlapped):
    monkeypatch.setattr(nccl_overlap, "MIN_CHUNK_BYTES", 1)
    trace = traced(name)
    assert races(trace) == []
    beside_a_matmul = {
        id(transfer)
        for pair in unordered(trace)
        for transfer, other in (pair, pair[::-1])
        if transfer.name == "transfer" and "mm" in other.name
    }
    assert len(beside_a_matmul) == overlapped

    # Leaving out a wait is seen. Only all_gather_linear's last is spare: it serves an exception.
    waits = next(trace.waits) - (name == "all_gather_linear")
    assert [wait for wait in range(waits) if not races(traced(name, wait))] == []
