"""What only a GPU can show of the NCCL transport: streams, tensor lifetimes and graphs."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import tpcomm
from tests.nccl.jobs import SHORT_TIMEOUT, reduce_once, run_job, values
from tests.nccl.pools import gpu_ranks
from tests.ranks import run_fresh
from tests.values import assert_same_bits, inputs, reduced
from tpcomm.bench import baselines

pytestmark = pytest.mark.gpu

BUSY_CYCLES = 1_000_000_000  # about half a second


def own(comm, tensors):
    return tensors[comm.rank].to(comm.device)


def test_a_call_is_queued_on_the_current_stream_and_does_not_wait_for_it():
    def body(comm):
        tensors = inputs(comm.size, (4096,), torch.int64)
        source = own(comm, tensors)
        x = comm.all_reduce_(torch.zeros_like(source))  # the first call connects, and blocks
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(BUSY_CYCLES)
            comm.all_reduce_(x.copy_(source))
            assert not stream.query()
            assert_same_bits(x, reduced(tensors))

    gpu_ranks.run(2, body)


def test_an_asynchronous_call_keeps_its_input_from_the_allocator():
    def body(comm):
        tensors = inputs(2, (1 << 18,), torch.int64)
        comm.all_reduce(torch.zeros_like(own(comm, tensors)), async_op=True).wait()
        x = own(comm, tensors)
        with torch.cuda.stream(comm._dispatcher.queue(None)._stream):
            torch.cuda._sleep(BUSY_CYCLES)
        work = comm.all_reduce(x, async_op=True)
        del x
        overwritten = [torch.full((1 << 18,), -1, device=comm.device) for _ in range(8)]
        assert_same_bits(work.wait(), reduced(tensors))
        assert all(each.eq(-1).all() for each in overwritten)

    gpu_ranks.run(2, body)


def test_an_asynchronous_call_lies_between_its_start_and_its_wait():
    def body(comm):
        tensors = inputs(2, (4096,), torch.int64)
        source = own(comm, tensors)
        x = comm.all_reduce_(torch.zeros_like(source), async_op=True).wait()
        for late in torch.cuda.current_stream(), comm._dispatcher.queue(None)._stream:
            with torch.cuda.stream(late):
                torch.cuda._sleep(BUSY_CYCLES)
            result = comm.all_reduce_(x.copy_(source), async_op=True).wait().clone()
            assert_same_bits(result, reduced(tensors))

    gpu_ranks.run(2, body)


def test_collectives_and_overlapped_matmuls_replay_in_a_graph():
    def body(comm):
        def step(x, weight):
            return (
                comm.all_reduce(x),
                comm.all_gather(x),
                tpcomm.linear_all_reduce(x, weight),
                tpcomm.all_gather_linear(x, weight),
                tpcomm.linear_reduce_scatter(x, weight),
                comm.all_reduce(x, async_op=True).wait(),  # last: the capture starts behind it
            )

        weights = inputs(2, (1024, 1024), seed=9)
        x, weight = own(comm, inputs(2, (1024, 1024))), own(comm, weights)
        step(x, weight)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = step(x, weight)
        for seed in range(1, 4):
            xs = inputs(2, x.shape, seed=seed)
            x.copy_(xs[comm.rank])
            graph.replay()
            comm.synchronize()
            product = F.linear(torch.cat(xs, 1).double(), torch.cat(weights, 1).double())
            expected = [sum(xs), torch.cat(xs), product]
            expected += [F.linear(torch.cat(xs), weights[comm.rank]), product.chunk(2)[comm.rank]]
            expected += [sum(xs)]
            for result, reference in zip(results, expected, strict=True):
                torch.testing.assert_close(result.cpu(), reference.float(), rtol=1e-4, atol=1e-2)
            assert reduce_once(comm) == [3] * 4  # an eager call between replays

    gpu_ranks.run(2, body)


def test_close_returns_while_a_graph_still_holds_the_communicator():
    def body(comm):
        x, graph = torch.ones(4, device=comm.device), torch.cuda.CUDAGraph()
        comm.all_reduce_(x)
        with torch.cuda.graph(graph):
            comm.all_reduce_(x)
        graph.replay()
        comm.close()
        return x.tolist()

    assert gpu_ranks.run(2, body) == [[4] * 4] * 2
    gpu_ranks.stop()  # the abandoned destroy would overlap the next test


def test_a_stuck_replay_times_out_in_synchronize():
    def body(side, start):
        comm = start(timeout=SHORT_TIMEOUT["cuda"])
        x, graph = torch.ones(4, device=comm.device), torch.cuda.CUDAGraph()
        comm.all_reduce_(x)
        with torch.cuda.graph(graph):
            comm.all_reduce_(x)
        if comm.rank == 0:
            graph.replay()
            with pytest.raises(tpcomm.CommTimeoutError):
                comm.synchronize()
            torch.cuda.synchronize()  # the abort has ended the kernel
        side.barrier()

    values(run_job(2, body, "cuda"))


def test_it_needs_no_process_group_and_works_beside_torchs():
    def body(comm):
        assert not dist.is_initialized()
        major, minor, patch = torch.cuda.nccl.version()[:3]
        assert tpcomm.build_info()["nccl_version"] == major * 10000 + minor * 100 + patch
        tensors = inputs(2, (1000,), torch.int64)
        x = own(comm, tensors)
        with baselines.torch_distributed(comm):
            for _ in range(3):
                dist.all_reduce(comm.all_reduce_(x))
            assert_same_bits(x, reduced(tensors) * 32)

    gpu_ranks.run(2, body)


def test_cpu_tensors_go_over_shared_memory():
    def body(comm):
        tensors = inputs(2, (9,))
        assert_same_bits(comm.all_reduce(tensors[comm.rank]), reduced(tensors))
        return comm._dispatcher.cpu.name

    assert gpu_ranks.run(2, body) == ["shm"] * 2


def test_every_gpu_takes_part():
    def body(comm):
        tensors = inputs(comm.size, (100_003,), torch.int64)
        assert_same_bits(comm.all_reduce_(own(comm, tensors)), reduced(tensors))
        return comm.device.index

    gpus = torch.cuda.device_count()
    assert gpu_ranks.run(gpus, body) == list(range(gpus))


def test_two_ranks_on_one_gpu_are_refused_by_name():
    for outcome in run_fresh(2, lambda rank, start: start(), backend="nccl", device="cuda:0"):
        assert isinstance(outcome.error, tpcomm.MismatchError), outcome
        assert "both use GPU" in str(outcome.error)
