"""torch.distributed's calls that NCCL makes in one launch, beside the transports that cannot."""

import pytest
import torch
import torch.distributed as dist

from tests.nccl.host_library import calls
from tests.nccl.pools import host_ranks
from tests.values import assert_same_bits, inputs, reduced
from tpcomm.process_group import collectives
from tpcomm.process_group.collectives import Reduction

SUM = Reduction.of(dist.ReduceOp(dist.ReduceOp.SUM))


def own(comm, tensors):
    """Rank 1's is strided, which must not change the calls that it makes."""
    x = tensors[comm.rank].to(comm.device, copy=True)
    return x.mT.contiguous().mT if comm.rank == 1 else x


def check_lists(comm, dtypes):
    rank, size = comm.rank, comm.size
    shapes = [(size, 3), (2 * size, 700), (0, 2)]  # NCCL runs the largest first
    lists = [inputs(size, shape, dtype, 5) for shape, dtype in zip(shapes, dtypes, strict=True)]
    totals = [reduced(tensors) for tensors in lists]

    def mine():
        return [own(comm, tensors) for tensors in lists]

    collectives.all_reduce(comm, sums := mine(), (), SUM)
    parts = [own(comm, torch.zeros_like(total).tensor_split(size)) for total in totals]
    collectives.reduce_scatter_whole(comm, parts, mine(), SUM)
    wholes = [own(comm, [torch.zeros_like(torch.cat(tensors))] * size) for tensors in lists]
    collectives.all_gather_whole(comm, wholes, mine())
    collectives.reduce(comm, at_root := mine(), (), SUM, 1)
    for i, (tensors, total) in enumerate(zip(lists, totals, strict=True)):
        assert_same_bits(sums[i], total)
        assert_same_bits(parts[i], total.tensor_split(size)[rank])
        assert_same_bits(wholes[i], torch.cat(tensors))
        assert_same_bits(at_root[i], total if rank == 1 else tensors[rank])


def check_scaled_sums(comm):
    rank, size = comm.rank, comm.size
    for dtype, as_tensor in [
        (torch.float32, False),
        (torch.bfloat16, False),
        (torch.float32, True),
    ]:
        tensors = inputs(size, (size, 4097), dtype)
        total = reduced([x * 2.0 ** -(r + 1) for r, x in enumerate(tensors)])
        factor = 2.0 ** -(rank + 1)  # exact, and another on each rank
        factor = torch.tensor([factor], device=comm.device) if as_tensor else factor
        how = Reduction.of(dist._make_nccl_premul_sum(factor))
        x, part = own(comm, tensors), torch.zeros(4097, dtype=dtype, device=comm.device)
        collectives.reduce_scatter_whole(comm, [part], [x], how)
        assert_same_bits(part, total[rank])
        collectives.reduce_scatter(comm, [part.zero_()], x.unbind(), how)
        assert_same_bits(part, total[rank])
        collectives.all_reduce(comm, [x], (), how)
        assert_same_bits(x, total)


@pytest.mark.parametrize("check", [False, True])
def test_lists_and_scaled_sums_are_right(nccl_ranks, check):
    def body(comm):
        check_lists(comm, [torch.int64, torch.complex64, torch.float32])
        check_lists(comm, [torch.int16, torch.float32, torch.float32])  # NCCL lacks int16
        check_scaled_sums(comm)

    nccl_ranks.run(2, body, check=check)


def test_they_are_right_on_shared_memory_too(ranks):
    def body(comm):
        check_lists(comm, [torch.int64, torch.complex64, torch.float32])
        check_scaled_sums(comm)

    ranks.run(2, body)


def test_a_scaled_sum_on_one_rank_writes_every_element(nccl_ranks):
    nccl_ranks.run(1, check_scaled_sums)


def test_each_call_is_one_kernel():
    def body(comm):
        names = ["kernel", "ncclReduce", "ncclRedOpCreatePreMulSum", "ncclRedOpDestroy"]
        before = [calls(name) for name in names]
        check_lists(comm, [torch.int64] * 3)
        collectives.all_reduce(comm, [torch.ones(3)], (), Reduction("sum", 0.5))
        return [calls(name) - count for name, count in zip(names, before, strict=True)]

    assert host_ranks.run(3, body) == [[5, 3, 1, 1]] * 3


@pytest.mark.parametrize("async_op", [False, True])
def test_an_all_gather_in_place_copies_nothing(nccl_ranks, async_op):
    def body(comm):
        transport, sources = comm.transport_for(torch.ones(1, device=comm.device)), []
        gather = transport.all_gather
        transport.all_gather = lambda src, *rest: (
            sources.append(src.data_ptr()),
            gather(src, *rest),
        )
        for sizes, shift in [(None, 0), ([3, 7], 0), (None, 1)]:
            parts = torch.arange(10.0, 20.0).split(sizes or 5)
            out = torch.zeros(10, device=comm.device)
            x = out.split(sizes or 5)[comm.rank - shift].copy_(parts[comm.rank])
            result = comm.all_gather(x, sizes=sizes, out=out, async_op=async_op)
            assert_same_bits(result.wait() if async_op else result, torch.cat(parts))
            assert (sources.pop() == x.data_ptr()) == (shift == 0)  # another rank's part is copied

    nccl_ranks.run(2, body)
