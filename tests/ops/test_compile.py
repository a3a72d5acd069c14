"""torch.compile and activation checkpointing."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tpcomm
from tests.ops.cases import as_tuple, cases, draw, own
from tests.ops.compiling import compiled, dynamo_settings
from tests.ranks import run_fresh
from tpcomm.nn import keep_collectives


def results_and_grads(function, inputs):
    results = as_tuple(function(*inputs))
    return results, torch.autograd.grad(sum(x.sin().sum() for x in results), inputs)


def test_every_operation_traces_forward_and_backward(ranks):
    def body(comm):
        every = list(cases(2).values())
        calls = [(case.sharded, len(case.shapes)) for case in every]
        inputs = [x for case in every for x in own(case.inputs(), comm.rank)]

        def everything(*operands):
            results = ()
            for function, count in calls:
                results, operands = (
                    results + as_tuple(function(*operands[:count])),
                    operands[count:],
                )
            return results

        assert_close(*(results_and_grads(f, inputs) for f in (compiled(everything), everything)))

    ranks.run(2, body)


def is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


def test_every_operator_passes_opcheck(ranks):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "tpcomm":
                self.calls[operator.name()] = operator, args
            return operator(*args, **(kwargs or {}))

    def body(comm):
        recorder = Recorder()
        recorder.calls = {}
        with recorder:
            for case in cases(2).values():
                case.sharded(*own(case.inputs(), comm.rank))
            x, weight = draw((5, 4), 0), draw((3, 4), 1 + comm.rank)
            tpcomm.linear_cross_entropy(x, weight, torch.arange(5), reduction="none")
        for operator, args in recorder.calls.values():
            fresh = [x.detach().requires_grad_() if is_float(x) else x for x in args]
            torch.library.opcheck(operator, tuple(fresh))
        return sorted(recorder.calls)

    assert ranks.run(2, body)[0] == [f"tpcomm::{name}" for name in tpcomm.ops.__all__]


@pytest.mark.parametrize(("backend", "grad"), [("inductor", False), ("aot_eager", True)])
def test_calls_are_not_dropped_merged_or_moved_when_graphs_differ(ranks, backend, grad):
    """The calls differ in shape, so a rank that changed their sequence would get an error."""

    def body(comm):
        def step(a, b, c):
            first, again = tpcomm.all_reduce(a), tpcomm.all_reduce(a)
            second, third = tpcomm.all_gather(b), tpcomm.reduce_scatter(c)
            return (third, second, again, first) if comm.rank == 0 else (third,)

        inputs = [torch.full((n,), comm.rank + 1.0, requires_grad=grad) for n in (1, 2, 3)]
        return [x.tolist() for x in compiled(step, backend)(*inputs)]

    assert ranks.run(2, body, check=True) == [[[3, 3], [1, 1, 2, 2], [3], [3]], [[3]]]


@pytest.mark.slow
def test_ranks_share_a_compile_cache_though_their_shapes_differ(tmp_path):
    def body(rank, start):
        comm = start()  # in new processes, whose communicators have one handle
        for turn in range(2):
            if turn == rank:
                part = compiled(lambda x: tpcomm.scatter(x), "inductor")(torch.arange(5.0))
            comm.barrier()
        return part.tolist()

    outcomes = run_fresh(2, body, env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}, timeout=120)
    assert [outcome.error or outcome.value for outcome in outcomes] == [[0, 1, 2], [3, 4]]


def block(x, up, down):
    hidden = tpcomm.all_gather_linear(tpcomm.scatter(x), up, sizes=split_of(x)).tanh()
    return tpcomm.all_gather(tpcomm.linear_reduce_scatter(hidden, down), sizes=split_of(x)).sin()


def split_of(x):
    return [(len(x) + 1) // 2, len(x) // 2]


def block_inputs(rank, rows=5):
    shapes = [((rows, 4), 0), ((3, 4), 1 + rank), ((4, 3), 3 + rank)]
    return [draw(*each).requires_grad_() for each in shapes]


def test_inductor_runs_forward_and_backward_beside_an_eager_rank(ranks):
    def body(comm):
        def step(x, up, down):  # with nothing between the calls, which would need a C++ compiler
            return tpcomm.linear_reduce_scatter(tpcomm.all_gather_linear(x, up), down)

        inputs = block_inputs(comm.rank)
        expected = results_and_grads(step, inputs)
        mixed = compiled(step, "inductor") if comm.rank == 0 else step
        assert_close(results_and_grads(mixed, inputs), expected)

    ranks.run(2, body, timeout=200)


def test_one_dynamic_graph_serves_every_length(ranks):
    def body(comm):
        dynamic = compiled(block, dynamic=True)
        with dynamo_settings(error_on_recompile=True):
            for rows in (15, 12, 21):
                inputs = block_inputs(comm.rank, rows)
                assert_close(results_and_grads(dynamic, inputs), results_and_grads(block, inputs))

    ranks.run(2, body)


def test_activation_checkpointing(ranks):
    def body(comm):
        inputs = block_inputs(comm.rank)
        expected = results_and_grads(block, inputs)
        selective = partial(checkpoint, block, use_reentrant=False, context_fn=keep_collectives)
        for function in (
            partial(checkpoint, block, use_reentrant=False),
            selective,
            partial(checkpoint, compiled(block), use_reentrant=False),
            compiled(lambda *operands: selective(*operands)),
        ):
            assert_close(results_and_grads(function, inputs), expected)
        checkpoint(block, *inputs, use_reentrant=True).sin().sum().backward()
        assert_close(tuple(x.grad for x in inputs), expected[1])

    ranks.run(2, body)
