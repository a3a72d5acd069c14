"""The direct path, narrow dtypes, views, autocast and bad arguments."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import tpcomm
from tests.ops.cases import as_tuple, cases, draw, own
from tests.transports import backends
from tpcomm.kernels import Weight, quantized


def widened(values):
    return [widened(v) if isinstance(v, list) else v.detach().double() for v in values]


def strided(x):
    """The values of `x` in memory that is transposed, has gaps, and is negated on reading."""
    memory = torch.zeros(*reversed(x.shape), 2, dtype=x.dtype)[..., 1]
    return memory.permute(list(reversed(range(x.ndim)))).copy_(-x.detach())._neg_view()


@pytest.mark.parametrize("backend", ["shm", "gloo"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-2), (torch.bfloat16, 1e-1)]
)
def test_ranks_may_differ_in_path_and_strides(ranks, backend, dtype, tolerance):
    """Rank 0 records a gradient, rank 1 does not, and rank 2 does not and passes views."""

    def body(comm):
        replicated = []
        for name, case in cases(3).items():
            inputs = case.inputs(dtype)
            prepare = [lambda x: x, torch.detach, strided][comm.rank]
            results = as_tuple(case.sharded(*map(prepare, own(inputs, comm.rank))))
            wholes = as_tuple(case.whole(*widened(inputs)))
            for out, whole, expected in zip(results, wholes, own(wholes, comm.rank), strict=True):
                assert out.dtype == dtype and out.requires_grad == (comm.rank == 0), name
                assert_close(out.double(), expected, rtol=tolerance, atol=tolerance)
                if not isinstance(whole, list):
                    replicated.append(out.tolist())
        return replicated

    first, *others = ranks.run(3, body, backend=backend, check=True)
    assert all(other == first for other in others)


@pytest.mark.parametrize("backend", ["shm", "gloo", "nccl", *backends.GPU_BACKENDS])
def test_in_fp16_terms_may_overflow_where_their_sum_does_not(ranks, backend):
    def body(comm):
        def mine(x):
            return x.chunk(2, -1)[comm.rank].to(comm.device)

        def assert_near(out, expected):
            assert out.dtype == torch.float16
            assert_close(out.double().cpu(), expected, rtol=2e-3, atol=1)

        # The ranks' terms are near 80,000 and -80,000. Every format holds these weights exactly.
        weight = torch.tensor([8.0, -8.0]).repeat_interleave(32) * draw((16, 1), 0).sign()
        packed = Weight(quantized.quantize(mine(weight).float(), "int4"), "int4")
        weight, bias = weight.half(), draw(16, 1, torch.float16).mul(50).to(comm.device)
        for rows in 3, 40:
            x = (312 + 20 * draw((rows, 64), rows)).half()
            whole = F.linear(x.double(), weight.double(), bias.double().cpu())
            residual = bias.expand(rows, 16)
            assert_near(tpcomm.linear_all_reduce(mine(x), mine(weight), bias), whole)
            assert_near(tpcomm.linear_all_reduce(mine(x), mine(weight), None, residual), whole)
            with torch.autocast(comm.device.type, torch.float16):
                out = tpcomm.linear_reduce_scatter(mine(x).float(), mine(weight).float(), bias)
            assert_near(out, whole.tensor_split(2)[comm.rank])
            out = tpcomm.linear_all_reduce(mine(x), packed, bias)  # which may round x to 8 bits
            assert_close(out.double().cpu(), whole, rtol=0, atol=300)
            out = tpcomm.linear_all_reduce(leaf := mine(x).requires_grad_(), packed, bias)
            assert_near(out.detach(), whole)
            out.backward(torch.ones_like(out))
            assert_close(leaf.grad, mine(weight).sum(0).expand_as(leaf))

    backends.run(ranks, backend, 2, body)


class Looking(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


def test_eager_calls_skip_the_dispatcher_and_give_its_results(ranks):
    def run(case, rank):
        inputs = own(case.inputs(torch.float32), rank)
        with torch.autograd.profiler.profile() as profile:
            results = as_tuple(case.sharded(*inputs))
            grads = torch.autograd.grad(sum(out.square().sum() for out in results), inputs)
        return any("tpcomm::" in event.name for event in profile.function_events), results, grads

    def body(comm):
        for name, case in cases(2).items():
            dispatched, *eager = run(case, comm.rank)
            assert not dispatched, name
            with Looking():
                dispatched, *expected = run(case, comm.rank)
            assert dispatched, name
            assert_close(eager, expected, rtol=0, atol=0)

    ranks.run(2, body)


def test_autocast_gives_the_dtypes_of_the_plain_definition(ranks):
    def body(comm):
        for name, case in cases(2).items():
            inputs = case.inputs(torch.float32)
            mine = own(case.inputs(torch.float32), comm.rank)
            with torch.autocast("cpu", torch.bfloat16):
                actual = as_tuple(case.sharded(*mine))[0]
                with torch.no_grad():
                    assert_close(as_tuple(case.sharded(*mine))[0], actual, rtol=0, atol=0)
            whole = as_tuple(case.whole(*inputs))[0]
            narrow = "linear" in name and name != "linear_all_reduce"  # its residual is fp32
            assert actual.dtype == (torch.bfloat16 if narrow else torch.float32), name
            assert_close(actual.float(), own([whole], comm.rank)[0], rtol=0.1, atol=0.1)
            actual.sum().backward()
            sum(x.sum() for x in (whole if isinstance(whole, list) else [whole])).backward()
            expected = [x.grad for x in own(inputs, comm.rank)]
            assert_close([x.grad for x in mine], expected, rtol=0.1, atol=0.2)

    ranks.run(2, body)


def test_a_norm_of_mixed_dtypes_promotes(ranks):
    def body(comm):
        xs = [draw((3, 8), rank, torch.bfloat16) for rank in range(2)]
        residual, weight = draw((3, 8), 2, torch.float32), draw(8, 3, torch.float32)
        total = sum(xs) + residual
        actual = tpcomm.all_reduce_rms_norm(xs[comm.rank], residual, weight, 1e-5)
        assert_close(actual, (F.rms_norm(total, (8,), weight, 1e-5), total))

    ranks.run(2, body)


def test_a_chosen_communicator_is_used_in_backward_too(ranks):
    def body(comm):
        with comm.split(comm.rank // 2) as pair:
            x = torch.tensor(comm.rank + 1.0, requires_grad=True)
            out = tpcomm.all_reduce(x, grad="sum", comm=pair)
            out.backward()
            return out.item(), x.grad.item()

    assert ranks.run(3, body) == [(3, 2), (3, 2), (3, 1)]


@pytest.mark.parametrize("grad", [False, True])
def test_bad_arguments_are_named_and_leave_the_communicator_working(ranks, grad):
    def body(comm):
        x, w = torch.ones(2, 3, requires_grad=grad), torch.ones(4, 3)
        for message, call in {
            "grad is 'mean'": lambda: tpcomm.all_reduce(x, grad="mean"),
            "grad is 'identity'": lambda: tpcomm.all_gather(x, grad="identity"),
            "expected a tensor, got list": lambda: tpcomm.all_reduce([1.0]),
            "a tensor, got NoneType": lambda: tpcomm.all_gather_linear(x, None),
            "got NoneType": lambda: tpcomm.all_reduce_rms_norm(x, None, w[0], 1e-5),
            "dim 2 is out of range": lambda: tpcomm.reduce_scatter(x, dim=2),
            "each of 2 ranks": lambda: tpcomm.all_gather(x, sizes=[2]),
            "add up to 3": lambda: tpcomm.scatter(x, sizes=[1, 2]),
            r"weight has shape \(3, 4\)": lambda: tpcomm.linear_all_reduce(x, w.t()),
            "weight is torch.float64": lambda: tpcomm.linear_all_reduce(x, w.double()),
            "weight must be a matrix": lambda: tpcomm.linear_all_reduce(x, w[0]),
            "bias has shape": lambda: tpcomm.linear_reduce_scatter(x, w, w[0]),
            "residual has shape": lambda: tpcomm.linear_all_reduce(x, w, None, x),
            "not torch.int64": lambda: tpcomm.linear_all_reduce(x.long(), w.long()),
            "holds the features": lambda: tpcomm.all_gather_linear(x, w, dim=-1),
            r"weight has shape \(4,\)": lambda: tpcomm.all_reduce_rms_norm(x, x, w[:, 0], 1e-5),
        }.items():
            with pytest.raises((ValueError, TypeError), match=message):
                call()
        return tpcomm.all_reduce(x).sum().item()

    assert ranks.run(2, body) == [12, 12]
