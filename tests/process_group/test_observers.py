"""The backend under torch's compiler, profiler and tracers."""

import logging
import logging.handlers

import pytest
import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx


def test_a_compiled_function_may_broadcast_and_send(on_backend):
    def body(rank):
        @torch.compile(backend="eager")
        def exchange(x):
            x = x + 1
            dist.broadcast(x, 1)
            y = x * (rank + 2)
            dist.send(y, 1) if rank == 0 else dist.recv(y, 0)
            dist.all_reduce(y, async_op=True).wait()
            return y - 1

        return [exchange(torch.tensor([10.0 * rank + step])).item() for step in range(2)]

    assert on_backend(2, body) == [[43, 47]] * 2


def test_the_profiler_sees_each_call_with_its_shapes(on_backend):
    def body(rank):
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(2, 3))
            dist.broadcast(torch.ones(5), 0, async_op=True).wait()
        ours = [e for e in profile.events() if e.name.startswith("tpcomm:")]
        return [(e.name, e.input_shapes, e.is_async) for e in ours]

    expected = [
        ("tpcomm:all_reduce", [[2, 3]], False),
        ("tpcomm:broadcast", [], True),
        ("tpcomm:enqueue", [[5]], False),
        ("tpcomm:wait", [], False),
    ]
    assert on_backend(2, body) == [expected] * 2


def test_tracers_that_would_miss_a_call_are_refused_by_name(on_backend):
    def body(rank):
        from torch._subclasses import FakeTensorMode
        from torch.distributed.tensor.debug import CommDebugMode
        from torch.utils.flop_counter import FlopCounterMode

        def total(x):
            dist.all_reduce(x)
            return x

        with pytest.raises(NotImplementedError, match="make_fx cannot see all_reduce"):
            make_fx(total)(torch.ones(1))
        for mode in (CommDebugMode, FakeTensorMode):
            with pytest.raises(NotImplementedError, match=mode.__name__), mode():
                total(torch.ones(1))
        with pytest.raises(ValueError, match="not meta ones"):
            total(torch.ones(1, device="meta"))
        with FlopCounterMode(display=False):
            return total(torch.ones(1)).item()

    assert on_backend(2, body) == [2, 2]


@pytest.mark.parametrize("name", ["cpu:tpcomm,cuda:gloo", "cpu:gloo,cuda:tpcomm", "tpcomm"])
def test_a_string_that_names_another_backend_too_gets_a_warning(on_backend, name):
    def body(rank):
        heard = logging.handlers.BufferingHandler(10)
        logging.getLogger("tpcomm").addHandler(heard)
        group = dist.new_group(backend=name)
        for _ in range(2):
            dist.barrier(group)
        logging.getLogger("tpcomm").removeHandler(heard)
        return ["carries both CPU and CUDA" in record.getMessage() for record in heard.buffer]

    assert on_backend(2, body) == [[True] * (name != "tpcomm"), []]
