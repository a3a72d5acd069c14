"""Unchanged torch.distributed calls, against the same arithmetic in one process."""

import functools
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.testing import assert_close

import tpcomm

SIZE = 3
RANKS = range(SIZE)
both_ways = pytest.mark.parametrize("async_op", [False, True])


def drawn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def caller(async_op):
    def call(function, *args, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # names that every version of torch has
            work = function(*args, **options, async_op=async_op)
        if async_op:
            assert work.wait()

    return call


@both_ways
def test_reductions(on_backend, async_op):
    floats = torch.stack([drawn(rank, 6, 5) for rank in RANKS])
    bits = (floats * 1000).long()
    cases = [
        (ReduceOp.SUM, floats, floats.sum(0)),
        (ReduceOp.AVG, floats, floats.mean(0)),
        (ReduceOp.MIN, floats, floats.amin(0)),
        (ReduceOp.MAX, bits, bits.amax(0)),
        (ReduceOp.PRODUCT, floats, floats.prod(0)),
        (ReduceOp.SUM, floats * 1j + 1, floats.sum(0) * 1j + SIZE),
        (ReduceOp.BAND, bits, bits[0] & bits[1] & bits[2]),
        (ReduceOp.BOR, bits, bits[0] | bits[1] | bits[2]),
        (ReduceOp.BXOR, bits, bits[0] ^ bits[1] ^ bits[2]),
    ]

    def body(rank):
        call = caller(async_op)
        for op, inputs, expected in cases:
            call(dist.all_reduce, x := inputs[rank].clone(), op)
            assert_close(x, expected)
            call(dist.reduce, x := inputs[rank].clone(), 1, op)
            assert_close(x, expected if rank == 1 else inputs[rank])

        x = floats[rank].clone()
        call(dist.all_reduce, x[:, 1])
        assert_close(x[:, 1], floats.sum(0)[:, 1])
        assert_close(x[:, 2:], floats[rank][:, 2:])
        call(dist.all_reduce_coalesced, pair := [floats[rank].clone(), floats[rank, 0].clone()])
        assert_close(pair, [floats.sum(0), floats.sum(0)[0]])

        call(dist.reduce_scatter_tensor, out := torch.empty(5, 2).T, floats[rank], ReduceOp.AVG)
        assert_close(out, floats.mean(0).chunk(SIZE)[rank])
        rows = [1, 0, 5]
        out = torch.empty(rows[rank], 5)
        call(dist.reduce_scatter, out, list(floats[rank].split(rows)))
        assert_close(out, floats.sum(0).split(rows)[rank])

    on_backend(SIZE, body)


@both_ways
def test_moves(on_backend, async_op):
    everyones = [drawn(rank, 6, 2) for rank in RANKS]

    def body(rank):
        call, mine = caller(async_op), everyones[rank]
        call(dist.broadcast, x := mine.clone(), 2)
        assert_close(x, everyones[2])
        call(dist.all_gather, parts := [torch.empty(n, 2) for n in RANKS], mine[:rank])
        assert_close(parts, [everyones[n][:n] for n in RANKS])
        for whole in (torch.cat(everyones), torch.stack(everyones)):
            call(dist.all_gather_into_tensor, out := torch.empty_like(whole), mine)
            assert_close(out, whole)

        parts = [torch.empty(6, 2) for _ in RANKS] if rank == 1 else None
        call(dist.gather, mine, parts, 1)
        assert_close(parts, everyones if rank == 1 else None)
        call(dist.scatter, out := torch.empty(6, 2), parts, 1)
        assert_close(out, mine)

        call(dist.all_to_all_single, out := torch.empty(6, 2), mine)
        assert_close(out, torch.cat([x.chunk(SIZE)[rank] for x in everyones]))
        rows = [1, 2, 3]
        arrivals = [x.split(rows)[rank] for x in everyones]
        out = torch.empty(SIZE * rows[rank], 2)
        call(dist.all_to_all_single, out, mine, [rows[rank]] * SIZE, rows)
        assert_close(out, torch.cat(arrivals))
        parts = [torch.empty_like(x) for x in arrivals]
        call(dist.all_to_all, parts, list(mine.split(rows)))
        assert_close(parts, arrivals)
        call(dist.barrier)

    on_backend(SIZE, body)


def test_the_method_names_of_torch_2_11(on_backend):
    def body(rank):
        group, x = dist.group.WORLD, torch.tensor([1.0, 10.0]) * (rank + 1)
        gathering = dist.distributed_c10d.AllgatherOptions()
        scattering = dist.ReduceScatterOptions()
        wholes, parts, swapped = torch.zeros(2, 4), torch.zeros(2, 1), torch.zeros(2)
        group._allgather_base(wholes[0], x, gathering)
        group.allgather_into_tensor_coalesced([wholes[1]], [x], gathering)
        group._reduce_scatter_base(parts[0], x, scattering)
        group.reduce_scatter_tensor_coalesced([parts[1]], [x], scattering)
        group.alltoall_base(swapped, x, [], [], dist.AllToAllOptions()).wait()
        assert wholes.tolist() == [[1, 10, 2, 20]] * 2
        assert parts.tolist() == [[3 * 10**rank]] * 2
        assert swapped.tolist() == [10**rank, 2 * 10**rank]

    on_backend(2, body)


def test_objects(on_backend):
    objects = [{"rank": rank, "text": "é" * 100 * rank} for rank in RANKS]

    def body(rank):
        dist.all_gather_object(gathered := [None] * SIZE, objects[rank])
        assert gathered == objects
        dist.broadcast_object_list(held := [objects[rank], rank], 2)
        assert held == [objects[2], 2]
        dist.gather_object(objects[rank], gathered := [None] * SIZE if rank == 0 else None)
        assert gathered == (objects if rank == 0 else None)
        dist.scatter_object_list(held := [None], gathered)
        assert held == [objects[rank]]
        if rank == 0:
            dist.send_object_list(objects, 2)
        if rank == 2:
            assert dist.recv_object_list(held := [None] * SIZE, 0) == 0
            assert held == objects

    on_backend(SIZE, body)


def test_sends_that_all_start_before_any_receive(on_backend):
    def body(rank):
        after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
        large, arrived = drawn(rank, 3_000_000), torch.empty(2, 3_000_000)
        ops = [dist.P2POp(dist.isend, large, peer) for peer in (after, before)]
        ops += [dist.P2POp(dist.irecv, arrived[0], before)]
        ops += [dist.P2POp(dist.irecv, arrived[1], after)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        assert torch.equal(arrived[0], drawn(before, 3_000_000))
        assert torch.equal(arrived[1], drawn(after, 3_000_000))

        sending = dist.isend(drawn(rank, 2, 3).T, after, tag=7)
        out = torch.empty(2, 3).T
        assert dist.recv(out, before, tag=7) == before
        assert_close(out, drawn(before, 2, 3).T)
        sending.wait()

    on_backend(SIZE, body)


def test_new_groups(on_backend):
    def body(rank):
        groups = [dist.new_group(members) for members in ([0, 2], [1, 2], [1])]
        sums = []
        for group in groups:
            if group != dist.GroupMember.NON_GROUP_MEMBER:
                assert dist.get_backend(group) == group.name() == "tpcomm"
                dist.all_reduce(x := torch.tensor(10**rank), group=group)
                sums.append(x.item())
        if rank:
            dist.broadcast(x := torch.tensor(rank), 2, group=groups[1])
            assert x == 2
            dist.destroy_process_group(groups[1])
        dist.barrier()
        return sums

    assert on_backend(SIZE, body) == [[101], [110, 10], [101, 110]]


def test_asynchronous_calls_return_at_once_and_keep_their_order(on_backend):
    def body(rank):
        x = torch.tensor([rank + 1.0])
        if rank == 1:
            dist.recv(torch.empty(1), 0)
        first = dist.all_reduce(x, async_op=True)
        if rank == 0:
            assert not first.is_completed()
            with pytest.raises(tpcomm.CommTimeoutError):
                first.wait(timedelta(milliseconds=10))
            dist.send(torch.empty(1), 1)
        dist.all_reduce(x, ReduceOp.PRODUCT)
        assert first.is_completed() and first.wait()

        def again(future):  # a callback that itself communicates, as DDP's hooks do
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        time.sleep(0.1 * rank)
        return dist.all_reduce(x, async_op=True).get_future().then(again).wait().item()

    assert on_backend(2, body) == [36, 36]


def test_a_collective_on_a_saved_tensor_leaves_backward_working(on_backend):
    def body(rank):
        x = torch.zeros(2, requires_grad=True)
        dist.broadcast(y := x.exp(), 0)
        y.sum().backward()
        return x.grad.tolist()

    assert on_backend(2, body) == [[1, 1]] * 2


def test_bad_calls_are_refused_and_the_group_goes_on(on_backend):
    def body(rank):
        call, ones = caller(False), torch.ones(3)
        for text, *arguments in [
            ("2 times the 3", dist.all_gather_into_tensor, torch.empty(5), ones),
            ("2 times the 3", dist.reduce_scatter_tensor, ones, torch.empty(7)),
            ("do not divide equally", dist.all_to_all_single, torch.empty(3), ones),
            ("PREMUL_SUM", dist.all_reduce, ones.int(), dist._make_nccl_premul_sum(2.0)),
        ]:
            with pytest.raises(ValueError, match=text):
                call(*arguments)
        with pytest.raises(ValueError, match="sparse tensors can only be summed"):
            dist.all_reduce(ones.to_sparse(), ReduceOp.MAX)
        dist.all_reduce(ones)
        return ones.tolist()

    assert on_backend(2, body) == [[2, 2, 2]] * 2


@pytest.mark.parametrize("how", ["call", "wait", "future"])
def test_a_mismatch_reaches_the_caller(on_backend, how):
    def body(rank):
        reduce = functools.partial(dist.all_reduce, torch.ones(4 + rank))
        kind = RuntimeError if how == "future" else tpcomm.MismatchError
        with pytest.raises(kind, match=r"float32\[5\]"):
            work = reduce(async_op=how != "call")
            (work.get_future() if how == "future" else work).wait()

    on_backend(2, body)


def test_ranks_that_differ_in_a_root_or_a_bitwise_op_are_told(on_backend):
    def body(rank):
        x = torch.ones(2, dtype=torch.int32)
        with pytest.raises(tpcomm.MismatchError, match="different roots of reduce: 0 and 1"):
            dist.reduce(x, rank)
        with pytest.raises(tpcomm.MismatchError, match="different reduce ops"):
            dist.all_reduce(x, [ReduceOp.BAND, ReduceOp.BOR][rank])

    on_backend(2, body)


def test_equal_counts_in_other_shapes_and_the_bare_overloads(on_backend):
    def body(rank):
        group, x = dist.group.WORLD, torch.full([(), (1,)][rank], rank + 1.0)
        group.allreduce(x).wait()
        group.allreduce(x := x + rank, ReduceOp.MAX).wait()
        y = drawn(rank, 2, 3) if rank else torch.zeros(2, 3).t()
        group.broadcast(y, 1).wait()
        group.allgather(both := [torch.zeros(1), torch.zeros(1)], x.reshape(1) + rank).wait()
        return torch.cat(both).tolist(), y.flatten().tolist()

    assert on_backend(2, body) == [([4, 5], drawn(1, 6).tolist())] * 2


@both_ways
def test_sparse_sums_and_coalesced_gathers(on_backend, async_op):
    def rows(rank):
        return drawn(rank, 6, 2) * (torch.arange(6) % 3 < rank)[:, None]

    def body(rank):
        call, total = caller(async_op), rows(rank).to_sparse(1)
        call(dist.all_reduce, total)
        assert_close(total.to_dense(), sum(map(rows, RANKS)))
        gathered = [[torch.empty(2), torch.empty(3, 1)] for _ in RANKS]
        call(dist.all_gather_coalesced, gathered, [drawn(rank, 2), drawn(rank + 5, 3, 1)])
        assert_close(gathered, [[drawn(each, 2), drawn(each + 5, 3, 1)] for each in RANKS])

    on_backend(SIZE, body)


def test_gloo_still_works_once_the_backend_is_registered(on_backend):
    def body(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GLOO_SOCKET_IFNAME", "lo")
            group = dist.new_group(backend="cpu:gloo")
        dist.all_reduce(x := torch.ones(1), group=group)
        dist.barrier(group)
        return x.item()

    assert on_backend(2, body) == [2, 2]


def test_init_adopts_the_group(on_backend):
    def body(rank):
        with tpcomm.init(device="cpu") as comm:
            dist.all_reduce(x := comm.all_reduce(torch.tensor(10**rank)))
            return comm.rank, x.item()

    assert on_backend(2, body) == [(0, 22), (1, 22)]


@pytest.mark.gpu
@both_ways
def test_cuda_and_cpu_tensors_in_one_group(on_gpus, async_op):
    everyones = [drawn(rank, 6, 2) for rank in range(2)]

    def body(rank):
        call = caller(async_op)
        for device in ("cuda", "cpu"):
            mine = everyones[rank].to(device)
            call(dist.all_reduce, x := mine.clone())
            assert_close(x.cpu(), sum(everyones))
            call(dist.all_gather, parts := [torch.empty_like(mine) for _ in range(2)], mine)
            assert_close([part.cpu() for part in parts], everyones)
            if rank == 0:
                dist.send(mine, 1)
            else:
                dist.recv(x, 0)
                assert_close(x.cpu(), everyones[0])
            call(dist.barrier)

    on_gpus(2, body)


@pytest.mark.gpu
@both_ways
def test_on_gpus_each_call_gives_what_torchs_nccl_backend_gives(on_gpus, async_op):
    def body(rank):
        call, mine, results = caller(async_op), drawn(rank, 4, 3).cuda(), []

        def new(*shape):
            results.append(torch.zeros(shape, device="cuda") if shape else mine.clone())
            return results[-1]

        for op in dist.ReduceOp.SUM, dist.ReduceOp.AVG, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT:
            call(dist.all_reduce, new(), op)
        call(dist.broadcast, new(), 1)
        call(dist.reduce, (x := new()), 0)
        x.mul_(rank == 0)  # the others' values are not defined
        call(dist.all_gather_into_tensor, new(8, 3), mine)
        call(dist.reduce_scatter_tensor, new(2, 3), mine)
        call(dist.all_to_all_single, new(4, 3), mine)
        call(dist.gather, mine, [new(4, 3), new(4, 3)] if rank == 1 else None, 1)
        call(dist.scatter, new(4, 3), [mine, -mine] if rank == 0 else None, 0)
        swap = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, new(), 1 - rank)]
        for work in dist.batch_isend_irecv(swap):
            work.wait()
        return [each.cpu() for each in results]

    assert_close(on_gpus(2, body), on_gpus(2, body, "nccl"))
