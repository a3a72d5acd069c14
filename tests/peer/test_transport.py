"""What the peer transport adds to the shared suite: through IPC on the shim, and on GPUs."""

import dataclasses
import logging
import multiprocessing
import os
import time
from logging.handlers import BufferingHandler
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import tpcomm
from tests import sim
from tests.nccl import host_library
from tests.nccl.pools import gpu_ranks
from tests.peer import cases
from tests.peer.on_shim import CPU, ONE_SHOT_BYTES, SLOT_BYTES, run_fresh_on_shim, shim_ranks
from tests.ranks import run_fresh
from tests.values import assert_same_bits, inputs, reduced
from tpcomm import _C
from tpcomm.kernels import Weight, quantized
from tpcomm.transports.peer import check as peer_check
from tpcomm.transports.peer import release
from tpcomm.transports.peer.transport import PeerTransport

pytestmark = pytest.mark.slow


@pytest.fixture(params=["shim", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    pool = shim_ranks if request.param == "shim" else gpu_ranks

    def run(size, body, **options):
        def on_kernels(comm):
            assert comm.backend == "peer", "the self-check failed, or there is no peer access"
            return body(comm)

        return pool.run(size, on_kernels, backend="peer", **options)

    return run


def values(outcomes):
    assert not any(each.error or each.exit_code for each in outcomes), outcomes
    return [each.value for each in outcomes]


def test_sums_are_in_rank_order_and_rounded_once(run):
    def body(comm):
        for dtype in cases.DTYPES:
            for count, op in [(1, "sum"), (301, "avg"), (3001, "sum")]:
                tensors = inputs(comm.size, (count,), dtype)
                x = tensors[comm.rank].to(comm.device, copy=True)
                assert_same_bits(comm.all_reduce_(x, op), reduced(tensors, op))

    run(3, body)


def test_fused_operations_match_fp64_in_the_kernels_and_beyond_them(run):
    def body(comm):
        for rows, dtype in [(1, torch.bfloat16), (16, torch.float32), (17, torch.float32)]:
            xs = [inputs(1, (rows, 8 + rank), dtype, rank)[0] for rank in range(comm.size)]
            ws = [inputs(1, (40, 8 + rank), dtype, 9 + rank)[0] for rank in range(comm.size)]
            [bias], [residual] = inputs(1, (40,), dtype, 20), inputs(1, (rows, 40), dtype, 21)
            own = (x.to(comm.device) for x in (xs[comm.rank], ws[comm.rank], bias, residual))
            exact = sum(F.linear(x.double(), w.double()) for x, w in zip(xs, ws, strict=True))
            cases.assert_rounded([tpcomm.linear_all_reduce(*own)], exact + bias + residual)

            xs = inputs(comm.size, (rows, 40), dtype)
            own = (x.to(comm.device) for x in (xs[comm.rank], residual, bias))
            normed, total = tpcomm.all_reduce_rms_norm(*own, 0.25)
            cases.assert_rounded([total], sum(x.double() for x in [*xs, residual]))
            exact = F.rms_norm(total.cpu().double(), (40,), bias.double(), 0.25)
            cases.assert_rounded([normed], exact)

    run(2, body)


@pytest.mark.parametrize("format", quantized.FORMATS)
def test_a_quantised_product_matches_fp64_though_one_ranks_operands_are_not_aligned(run, format):
    def body(comm):
        xs = [inputs(1, (3, 32 + 32 * rank), seed=rank)[0] for rank in range(comm.size)]
        matrices = (inputs(1, (40, x.shape[1]), seed=9 + rank)[0] for rank, x in enumerate(xs))
        ws = [Weight(quantized.quantize(each, format), format) for each in matrices]
        exact = sum(x.double() @ w.matrix(torch.float64).T for x, w in zip(xs, ws, strict=True))
        x, values = (
            cases.placed(comm, [each] * 2, 1)[comm.rank]
            for each in (xs[comm.rank], ws[comm.rank].values)
        )
        before = host_library.calls("ncclAllReduce") if x.is_cpu else None
        cases.assert_rounded([tpcomm.linear_all_reduce(x, Weight(values, format))], exact)
        assert before is None or host_library.calls("ncclAllReduce") == before

    run(2, body)


def test_one_trip_is_off_on_all_ranks_if_one_turns_it_off():
    def body(rank, start):
        os.environ["TPCOMM_ONE_TRIP"] = str(rank)
        with start() as comm:
            return comm.backend, comm.all_reduce(torch.ones(1)).item()

    assert values(run_fresh_on_shim(2, body)) == [("peer", 2)] * 2


def test_only_what_the_kernels_decline_goes_to_nccl():
    def body(comm):
        def by_nccl(call, *arguments):
            before = host_library.calls("ncclAllReduce")
            call(*arguments)
            return host_library.calls("ncclAllReduce") > before

        ones, largest = torch.ones, SLOT_BYTES // 2 * comm.size // 4
        for x, op, expected in [
            (ones(ONE_SHOT_BYTES // 4), "sum", False),
            (ones(largest), "avg", False),
            (ones(largest + 1), "sum", True),
            (ones(4), "max", True),
            (ones(4, dtype=torch.int32), "sum", True),
        ]:
            assert by_nccl(comm.all_reduce_, x, op) == expected
        assert not by_nccl(tpcomm.linear_all_reduce, ones(2, 8, 8), ones(4, 8))
        assert not by_nccl(tpcomm.all_reduce_rms_norm, ones(2, 8), ones(2, 8), ones(8), 1.0)

    shim_ranks.run(3, body)


MISMATCHES = {
    "shape": (lambda c, x: c.all_reduce(x.view(2, 3) if c.rank else x.view(3, 2)), "[2, 3]"),
    "broadcast": (lambda c, x: c.broadcast_(x.view(2, 3) if c.rank else x.view(3, 2)), "[2, 3]"),
    "kernel or NCCL": (lambda c, x: c.all_reduce(x, "max" if c.rank else "sum"), "max"),
    "both NCCL": (lambda c, x: c.all_reduce(x.int()[c.rank :]), "int32[5]"),
    "operation": (lambda c, x: c.broadcast_(x) if c.rank else c.all_gather(x), "broadcast("),
    "parts": (lambda c, x: c.reduce_scatter(x, sizes=[c.rank, 6 - c.rank]), "reduce_scatter("),
    "all_to_all": (lambda c, x: c.all_to_all(x, recv_sizes=[3 - c.rank, 3]), "expects [2, 3]"),
}


@pytest.mark.parametrize("kind", MISMATCHES)
def test_different_calls_raise_on_every_rank_and_so_do_later_calls(run, kind):
    call, shown = MISMATCHES[kind]

    def body(comm):
        x = torch.ones(6, device=comm.device)
        with pytest.raises(tpcomm.MismatchError) as raised:
            call(comm, x)
            comm.synchronize()
        assert shown in str(raised.value)
        for later in (lambda: comm.all_reduce(x), lambda: comm.send(x, 1 - comm.rank)):
            with pytest.raises(tpcomm.MismatchError):
                later()

    run(2, body)


def test_a_stalled_rank_is_named_and_the_result_is_nan(run, tmp_path):
    def body(comm):
        comm._transport._peers.set_timeout(1)  # starting may take longer on a loaded machine
        if comm.rank == 1:
            while len(list(tmp_path.iterdir())) < 2:
                time.sleep(0.02)
            return
        x = torch.ones(5, device=comm.device)
        try:
            with pytest.raises(tpcomm.CommTimeoutError, match=r"rank 1 \(.*\) has not arrived"):
                comm.all_reduce_(x)
                comm.synchronize()
        finally:
            (tmp_path / str(comm.rank)).touch()
        assert x.isnan().all()

    run(3, body)


@pytest.mark.gpu
def test_a_graph_of_kernels_and_nccl_calls_replays():
    def body(comm):
        x = torch.zeros(1000, device=comm.device)

        def step():
            return comm.all_reduce(comm.all_reduce(x), "max")

        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = step()
        for seed in range(3):
            tensors = inputs(comm.size, (1000,), seed=seed)
            x.copy_(tensors[comm.rank])
            graph.replay()
            comm.synchronize()
            assert_same_bits(out, reduced(tensors))
        del graph  # NCCL does not close before this

    gpu_ranks.run(2, body, backend="peer")


def device_memory():
    return Path("/proc/self/maps").read_text().count("shim-device-memory")


@pytest.mark.parametrize("late_rank_dies", [False, True])
def test_closing_frees_the_memory_once_no_rank_maps_it(tmp_path, late_rank_dies):
    def wait_for(name):
        while not (tmp_path / name).exists():
            time.sleep(0.02)

    def body(rank, start):
        comm = start()
        mapped = device_memory()
        with comm.split(0) as inner:
            inner.barrier()
            assert device_memory() == 2 * mapped
        assert device_memory() == mapped
        alone = comm.split(rank)
        if rank == 1:
            wait_for("first")
            os._exit(0) if late_rank_dies else comm.close()
            return None
        comm.close()
        kept = device_memory()
        (tmp_path / "first").touch()
        while any(map(release.is_shown, release._put_aside[0]._users)):
            time.sleep(0.02)
        alone.close()
        return mapped, kept, device_memory()

    assert run_fresh_on_shim(2, body)[0].value == (2, 2, 0)


def test_a_forked_child_does_not_keep_a_rank_from_letting_go():
    def body(rank, start):
        mark, (own_end, childs_end) = release.Mark(), multiprocessing.Pipe()
        if os.fork() == 0:
            childs_end.send("running")
            childs_end.poll(60)
            os._exit(0)
        own_end.recv()
        before = release.is_shown(mark.name)
        mark.close()
        after = release.is_shown(mark.name)
        own_end.send("done")
        os.wait()
        return before, after

    assert values(run_fresh(1, body)) == [(True, False)]


@pytest.mark.gpu
@sim.only
def test_closing_frees_the_memory_of_a_communicator_whose_graph_is_gone():
    def body(comm):
        before, x = device_memory(), torch.ones(4, device=comm.device)
        with comm.split(0) as inner:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                inner.all_reduce_(x)
            graph.replay()
            inner.synchronize()
            del graph
            assert device_memory() > before
        assert device_memory() == before and x.eq(2).all()

    gpu_ranks.run(2, body, backend="peer")


def test_closing_raises_a_failure_that_no_call_has():
    def body(rank, start):
        comm = start()
        x = torch.ones(4 + rank)
        comm._transport._peers.all_reduce(x, x, "sum")  # unseen by the hosts, as a replay is
        with pytest.raises(tpcomm.MismatchError):
            comm.close()

    values(run_fresh_on_shim(2, body))


def test_after_a_failure_of_nccl_no_kernel_is_launched():
    def body(rank, start):
        comm = start(timeout=200)
        if rank == 1:
            os._exit(3)
        with pytest.raises(tpcomm.PeerLostError, match="rank 1"):
            comm.barrier()
        with pytest.raises(tpcomm.PeerLostError, match="rank 1"):
            comm.all_reduce_(torch.ones(4))

    values(run_fresh_on_shim(2, body, limit=100)[:1])


def test_a_failure_of_nccl_ends_a_kernel_that_waits():
    def body(rank, start):
        comm = start(timeout=200)
        if rank == 1:
            time.sleep(0.3)
            os._exit(3)
        waiting = comm.all_reduce_(torch.ones(4), async_op=True)
        with pytest.raises(tpcomm.PeerLostError, match="rank 1"):
            comm.recv_(torch.ones(1), 1)
        assert waiting.wait().isnan().all()

    values(run_fresh_on_shim(2, body, limit=100)[:1])


def with_warnings(body):
    def wrapped(*arguments):
        log = BufferingHandler(100)
        logging.getLogger("tpcomm").addHandler(log)
        return body(*arguments), " ".join(record.getMessage() for record in log.buffer)

    return wrapped


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"SHIM_OLD_DRIVER": "1"}, "newer nvcc than the driver supports?): the driver is too old"),
        ({"SHIM_NO_PEER_ACCESS": "1"}, "could not map the memory of rank 0: no peer access"),
        ({"SHIM_LOSE_WRITES_FROM": "0"}, "the self-check failed"),  # the signals too
        ({"SHIM_LOSE_WRITES_FROM": str(24 << 12)}, "differs from NCCL's result"),
    ],
)
def test_all_ranks_fall_back_to_nccl_when_one_cannot_reach_its_peers(fault, reason):
    @with_warnings
    def body(rank, start):
        os.environ.update(fault if rank == 1 else {})
        if "0" in fault.values():
            peer_check._SECONDS = 0.5
        with start() as comm:
            x = torch.full((1, 4), rank + 1.0)
            assert comm.all_reduce(x).eq(3).all() and comm.all_gather(x).sum() == 12
            assert tpcomm.linear_all_reduce(x, torch.ones(2, 4)).eq(12).all()
            return comm.backend, device_memory()

    (first, warning), (second, silence) = values(run_fresh_on_shim(2, body))
    assert first == second == ("nccl", 0)
    assert reason in warning and not silence


def test_several_hosts_use_nccl_and_one_host_of_them_the_kernels():
    @with_warnings
    def body(comm):
        group = comm.group.subgroup(range(comm.size))
        places = zip(group.members, "aab", strict=True)
        group.members = tuple(dataclasses.replace(each, boot_id=host) for each, host in places)
        transport = PeerTransport(group, CPU)
        hosts = tpcomm.Communicator(CPU, transport, transport)
        with hosts, hosts.split(comm.rank // 2) as local:
            return hosts.backend, local.backend, local.all_reduce(torch.ones(1)).item()

    results, warnings = zip(*shim_ranks.run(3, body), strict=True)
    assert results == (("nccl", "peer", 2), ("nccl", "peer", 2), ("nccl", "peer", 1))
    assert "several hosts" in warnings[0]


def test_a_build_without_the_kernels_refuses(monkeypatch):
    monkeypatch.setattr(_C.cuda, "archs", list)
    with pytest.raises(ValueError, match="TPCOMM_CUDA=1"):
        PeerTransport(None, CPU)
