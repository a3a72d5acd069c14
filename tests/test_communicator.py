"""What the communicator decides by itself, on any transport."""

import copy
import os
import pickle
import resource

import pytest
import torch

import tpcomm
from tests.ranks import run_fresh
from tests.values import assert_same_bits, inputs, reduced

BAD_CALLS = [
    (lambda c: c.all_reduce_([1.0]), TypeError, "expected a tensor, got list"),
    (lambda c: c.all_reduce_(torch.ones(2), "mean"), ValueError, "unknown reduce op 'mean'"),
    (lambda c: c.all_reduce_(torch.ones(2).bool(), "avg"), ValueError, "bool.*avg"),
    (lambda c: c.all_reduce_(torch.ones(2).to(torch.float8_e5m2)), ValueError, "float8_e5m2"),
    (lambda c: c.all_reduce_(torch.ones(2, 2).to_sparse()), TypeError, "dense tensors only"),
    (lambda c: c.all_reduce_(torch.ones(2, device="meta")), ValueError, "on meta"),
    (lambda c: c.all_reduce_(torch.ones([1] * 65)), ValueError, "64 dimensions, not 65"),
    (lambda c: c.all_reduce_(torch.ones(9).unfold(0, 3, 1)), ValueError, "share memory"),
    (lambda c: c.broadcast_(torch.ones(2), 2), ValueError, "root is 2"),
    (lambda c: c.broadcast_(torch.ones(2), -1), ValueError, "root is -1"),
    (lambda c: c.send(torch.ones(2), c.rank), ValueError, "this rank itself"),
    (lambda c: c.all_gather(torch.ones(2), dim=1), ValueError, "dim 1 is out of range"),
    (lambda c: c.all_gather(torch.ones(2), sizes=[3, 3]), ValueError, "a length of 3"),
    (lambda c: c.all_gather(torch.ones(2), sizes=[2]), ValueError, "each of 2 ranks"),
    (lambda c: c.all_gather(torch.ones(2), out=torch.ones(5)), ValueError, "out must be"),
    (lambda c: c.reduce_scatter(torch.ones(4), sizes=[1, 1]), ValueError, "add up to 2"),
    (lambda c: c.reduce_scatter(torch.ones(4), sizes=[5, -1]), ValueError, "0 or more"),
    (lambda c: c.empty((2, -1)), ValueError, "cannot allocate"),
    (lambda c: c.empty(2**44, torch.float32), ValueError, "more memory than this host has"),
]


def test_bad_arguments_are_named_and_leave_the_communicator_usable(ranks):
    def body(comm):
        for call, kind, text in BAD_CALLS:
            with pytest.raises(kind, match=text):
                call(comm)
        freed = torch.ones(4)
        freed.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="no memory behind it"):
            comm.all_reduce_(freed)
        return comm.all_reduce_(torch.ones(1)).item()

    assert ranks.run(2, body) == [2, 2]


def test_autograd_learns_that_a_saved_tensor_was_overwritten(ranks):
    def body(comm):
        for overwrite in (comm.all_reduce_, comm.broadcast_, lambda x: comm.all_reduce_(x, "max")):
            saved = torch.ones(3)
            loss = (torch.ones(3, requires_grad=True) * saved).sum()
            overwrite(saved)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()

    ranks.run(2, body)


def test_methods_take_parameters_and_record_no_graph(ranks):
    def body(comm):
        tensors = inputs(2, (3, 4))
        weight = torch.nn.Parameter(tensors[comm.rank].clone())
        assert not comm.all_gather(weight, dim=1).requires_grad
        comm.all_reduce_(weight)
        assert_same_bits(weight.detach(), reduced(tensors))
        assert copy.deepcopy({"comm": comm})["comm"] is comm

    ranks.run(2, body)


def test_closing_the_default_clears_it(ranks):
    def body(comm):
        assert tpcomm.all_reduce(torch.ones(1)).item() == 2
        comm.close()
        comm.close()
        with pytest.raises(tpcomm.CommError, match=r"call tpcomm\.init"):
            tpcomm.all_reduce(torch.ones(1))

    ranks.run(2, body)


@pytest.mark.parametrize("value", [[1.0], None])
def test_what_is_no_tensor_is_named(ranks, value):
    def body(comm):
        x = torch.ones(2, 2)
        for name in [
            "all_reduce",
            "all_reduce_grad",
            "all_gather",
            "reduce_scatter",
            "scatter",
            "all_to_all",
        ]:
            with pytest.raises(TypeError, match="expected a tensor"):
                getattr(tpcomm, name)(value)
        for name in "linear_all_reduce", "all_gather_linear", "linear_reduce_scatter":
            for operands in (value, x), (x, value):
                with pytest.raises(TypeError, match="expected a tensor"):
                    getattr(tpcomm, name)(*operands)
        with pytest.raises(TypeError, match="cannot pickle a Communicator, or a sharded model"):
            pickle.dumps(tpcomm.nn.ColumnParallelLinear(2, 2))

    ranks.run(1, body)


def test_a_start_that_cannot_work_names_the_cause():
    def body(rank, start):
        with pytest.raises(TypeError, match="timeout is None"):
            start(timeout=None)
        resource.setrlimit(resource.RLIMIT_NOFILE, [len(os.listdir("/proc/self/fd")) + 1] * 2)
        with pytest.raises(OSError, match="ulimit -n"):
            start()
        return "refused"

    assert [each.value or each.traceback for each in run_fresh(1, body)] == ["refused"]
