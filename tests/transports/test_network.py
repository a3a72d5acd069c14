"""What is particular to gloo, MPI and the hierarchy: chunks, trees, stripes and agents."""

import functools
import itertools
import math
from unittest import mock

import pytest
import torch

import tpcomm
from tests.ranks import run_fresh
from tests.transports import backends
from tests.transports.mpi_pool import require_mpi
from tpcomm.transports.calls import Call
from tpcomm.transports.network import transport as network

SETUPS = [
    ("gloo", 1, None),
    ("gloo", 2, None),
    ("gloo", 5, None),
    ("mpi", 3, None),
    ("gloo", 3, "aab"),
    ("gloo", 4, "abba"),
    ("gloo", 6, "abcbcb"),
    ("mpi", 4, "abaa"),
]
REDUCTIONS = {"sum": torch.add, "prod": torch.mul, "min": torch.minimum, "max": torch.maximum}


def drawn(rank, count, dtype=torch.float32):
    """Values whose sums are exact in fp32, in any order, but not in 16 bits."""
    generator = torch.Generator().manual_seed(1000 * count + rank)
    return (torch.randint(-2000, 2000, (count,), generator=generator) / 8).to(dtype)


def check_every_collective(comm, count, dtype):
    everyones = [drawn(rank, count, dtype) for rank in range(comm.size)]
    mine, total = everyones[comm.rank], sum(x.double() for x in everyones)
    sizes = [0] * (comm.size - 1) + [count]
    sizes[0], sizes[-1] = count // 3, sizes[-1] - count // 3 * (comm.size > 1)

    assert torch.equal(comm.all_reduce_(mine.clone()), total.to(dtype))
    assert torch.equal(comm.all_reduce(mine, "avg"), (total.float() / comm.size).to(dtype))
    part = total.to(dtype).split(sizes)[comm.rank]
    assert torch.equal(comm.reduce_scatter(mine, sizes=sizes), part)
    assert torch.equal(comm.all_gather(part, sizes=sizes), total.to(dtype))
    assert torch.equal(comm.all_gather(mine), torch.cat(everyones))
    arrivals = [x.tensor_split(comm.size)[comm.rank] for x in everyones]
    assert torch.equal(comm.all_to_all(mine), torch.cat(arrivals))
    for root in range(comm.size):
        assert torch.equal(comm.broadcast_(mine.clone(), root), everyones[root])
    if comm.size > 1:
        sending = comm.send(mine, (comm.rank + 1) % comm.size, async_op=True)
        before = (comm.rank - 1) % comm.size
        assert torch.equal(comm.recv_(torch.empty_like(mine), before), everyones[before])
        sending.wait()
    comm.barrier()


@pytest.mark.parametrize(("backend", "size", "hosts"), SETUPS)
def test_every_algorithm_gives_the_exact_result_rounded_once(ranks, backend, size, hosts):
    def body(comm):
        with mock.patch.object(network, "CHUNK_BYTES", 600_000):
            with torch.inference_mode():  # the scratch memory that this leaves is used below
                comm.all_reduce_(torch.ones(400_003))
            for count in (0, 1, 7, 400_003):
                for dtype in (torch.float32, torch.bfloat16):
                    check_every_collective(comm, count, dtype)

    backends.run(ranks, backend, size, body, hosts=hosts)


@pytest.mark.parametrize("backend", ["gloo", "hierarchical", "mpi"])
def test_checked_calls_and_their_splits_give_the_same_results(ranks, backend):
    def body(comm):
        check_every_collective(comm, 7, torch.float16)
        for color in (comm.rank % 2, comm.rank == 1):
            with comm.split(color) as part:
                check_every_collective(part, 7, torch.float32)

    backends.run(ranks, backend, 4, body, check=True)


@pytest.mark.parametrize("backend", ["gloo", "hierarchical", "mpi"])
@pytest.mark.parametrize("known", [0, 1, 2])
def test_calls_whose_digests_end_alike_are_told_apart(ranks, backend, known):
    """Two shapes of one size whose digests are equal modulo the number of tags."""

    def body(comm):
        comm._transport._link.largest_tag = 32767  # the least that MPI promises
        span, seen = (32767 - 3) // 2, {}
        for shape in itertools.product([1, 2, 4], repeat=8):
            call = Call("all_reduce", torch.float32, shape, "sum")
            if (other := seen.setdefault((call.digest % span, math.prod(shape)), shape)) != shape:
                break
        assert other != shape
        for each in (shape, other)[:known]:
            comm.all_reduce_(torch.ones(each))
        with pytest.raises(tpcomm.MismatchError, match="different calls"):
            comm.all_reduce_(torch.ones(shape if comm.rank else other))

    backends.run(ranks, backend, 2, body)


@pytest.mark.parametrize("backend", ["gloo", "hierarchical"])
def test_calls_may_outnumber_those_that_are_remembered(ranks, backend):
    def body(comm):
        with mock.patch.object(network, "KNOWN_CALLS", 2):
            for count in 1, 7, 1, 3, 7:
                check_every_collective(comm, count, torch.float32)

    backends.run(ranks, backend, 3, body)


@pytest.mark.parametrize("backend", ["gloo", "hierarchical"])
def test_special_values_and_integer_edges(ranks, backend):
    def body(comm):
        special = torch.tensor([float("nan"), float("inf"), -float("inf"), -0.0, 2.0])
        grid = torch.cartesian_prod(special, special, special).T
        for dtype in (torch.float16, torch.float64):
            for op, combine in REDUCTIONS.items():
                result = comm.all_reduce(grid[comm.rank].to(dtype), op)
                expected = functools.reduce(combine, grid).to(dtype)
                torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
                assert torch.equal(result.signbit()[result == 0], expected.signbit()[result == 0])

        huge = torch.tensor([[2**64 - 9, 2, 4][comm.rank]], dtype=torch.uint64)
        results = {op: comm.all_reduce(huge, op).item() for op in ("sum", "avg", "min", "max")}
        assert results == {"sum": 2**64 - 3, "avg": (2**64 - 3) // 3, "min": 2, "max": 2**64 - 9}
        small = torch.tensor([100, [-3, -3, -1][comm.rank]], dtype=torch.int8)
        assert comm.all_reduce(small, "avg").tolist() == [100, -2]

    backends.run(ranks, backend, 3, body)


@pytest.mark.parametrize("backend", ["gloo", "mpi"])
@pytest.mark.slow
def test_a_message_of_more_than_two_to_the_31_elements(ranks, backend):
    def body(comm):
        x = torch.empty(2**31 + 5, dtype=torch.uint8)
        marks = torch.tensor([0, 2**30, 2**31 - 1, 2**31, 2**31 + 4])
        x[marks] = torch.arange(1, 6, dtype=torch.uint8) * (comm.rank == 0)
        return comm.broadcast_(x)[marks].tolist()

    assert backends.run(ranks, backend, 2, body) == [[1, 2, 3, 4, 5]] * 2


@pytest.mark.slow
def test_mpi_without_mpirun_says_so_on_every_rank():
    require_mpi()
    env = {"OMPI_MCA_ess_singleton_isolated": "1", "OMPI_MCA_btl": "self", "OMPI_MCA_pml": "ob1"}
    for outcome in run_fresh(2, lambda rank, start: start(backend="mpi"), env=env):
        assert isinstance(outcome.error, tpcomm.CommError), outcome
        assert "start it with mpirun" in str(outcome.error)


def test_gloo_names_an_interface_that_does_not_exist():
    env = {"GLOO_SOCKET_IFNAME": "nowhere0"}
    for outcome in run_fresh(2, lambda rank, start: start(backend="gloo"), env=env):
        assert isinstance(outcome.error, tpcomm.CommError), outcome
        assert "nowhere0" in str(outcome.error)


@pytest.mark.gpu
def test_gloo_stages_cuda_tensors_through_the_host(ranks):
    def body(comm):
        everyones = [drawn(rank, 1001, torch.bfloat16).cuda() for rank in range(2)]
        mine = everyones[comm.rank]
        assert torch.equal(comm.all_reduce(mine), everyones[0] + everyones[1])
        assert torch.equal(comm.all_gather(mine), torch.cat(everyones))
        sending = comm.send(mine, 1 - comm.rank, async_op=True)
        assert torch.equal(comm.recv_(mine.clone(), 1 - comm.rank), everyones[1 - comm.rank])
        sending.wait()

    ranks.run(2, body, backend="gloo", device="cuda")
