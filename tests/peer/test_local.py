"""The bindings, and what a GPU run will use (its cases and the benchmark), on the shim."""

import pytest
import torch

import tpcomm
from tests.cuda_on_cpu import build
from tests.peer import on_shim, small_cases
from tests.peer.on_shim import CPU, LocalRanks
from tpcomm import _C
from tpcomm.bench import machine, peer_kernels
from tpcomm.kernels import Weight, quantized

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def shim(monkeypatch):
    for name, stand_in in on_shim.bindings(build.module()).items():
        monkeypatch.setattr(_C.cuda, name, stand_in, raising=False)


def test_the_small_cases_match_torch():
    small_cases.run(3, CPU, LocalRanks)


@pytest.fixture
def benchmark_rows(monkeypatch):
    monkeypatch.setattr(peer_kernels, "CALLS", 2)
    monkeypatch.setattr(machine, "_PROBE_BYTES", 1)

    def run(ranks):
        with tpcomm.init("shm", device="cpu") as comm:
            case = peer_kernels.Layer("tiny", 16, 33), 2
            return peer_kernels.run(comm, ranks, [case], torch.float32, 1e-3).rows

    return run


def test_the_benchmark_times_each_contender(benchmark_rows):
    *rows, small = benchmark_rows(LocalRanks(2, CPU, timeout=60))
    assert (small.case, small.contender) == ("8 KiB", "all_reduce")
    assert len(rows) == 3 and rows[0].contender == "fused"
    for row in rows:
        streamed = row.metrics["weights_gb_per_s"] * 1e9 * row.timing.median_s
        assert streamed == pytest.approx(16 * 33 * 4)


def test_the_benchmark_does_not_time_a_wrong_kernel(benchmark_rows):
    ranks = LocalRanks(2, CPU, timeout=60)
    ranks.peers = [LocalRanks(1, CPU).peers[0] for _ in range(2)]  # each sums only its own shard
    with pytest.raises(tpcomm.CommError, match="fused was not timed"):
        benchmark_rows(ranks)


def test_calls_beyond_the_kernels_are_declined_and_launch_nothing():
    peers = LocalRanks(2, CPU, timeout=0.1).peers[0]  # alone, so a launch would time out
    x, large = torch.ones(4), torch.ones(on_shim.SLOT_BYTES // 4 + 1)
    assert not peers.all_reduce(x, x, "max")
    assert not peers.all_reduce(*[x.double()] * 2, "sum")
    assert not peers.all_reduce(large, large, "sum")
    for rows, n in [(0, 4), (17, 4), (1, 0), (16, on_shim.SLOT_BYTES // 64 + 1)]:
        operands = torch.ones(rows, 8), torch.ones(n, 8), None, None, torch.ones(rows, n)
        assert not peers.linear_all_reduce(*operands)
    assert not peers.all_reduce_rms_norm(large, large, large, 1.0, large + 0, large + 0)
    assert peers.report() is None


def test_operands_that_do_not_fit_are_refused():
    peers = LocalRanks(1, CPU).peers[0]
    x, weight, out, row = torch.ones(2, 8), torch.ones(4, 8), torch.ones(2, 4), torch.ones(9)
    int8 = Weight(quantized.quantize(torch.ones(4, 32), "int8"), "int8")
    for complaint, method, arguments in [
        ("dst must have 16", peers.all_reduce, (x, out, "sum")),
        ("src must be contiguous", peers.all_reduce, (x.T, x, "sum")),
        ("overlap", peers.all_reduce, (row[1:], row[:-1], "sum")),
        ("does not fit", peers.linear_all_reduce, (x, out, None, None, out)),
        ("weight must have", peers.linear_all_reduce, (x, weight.half(), None, None, out)),
        ("bias must have 4", peers.linear_all_reduce, (x, weight, row, None, out)),
        ("residual must have 8", peers.linear_all_reduce, (x, weight, None, row, out)),
        ("out must have 8", peers.linear_all_reduce, (x, weight, None, None, row)),
        ("weight must have 8", peers.all_reduce_rms_norm, (x, x, row, 1.0, x + 0, x + 0)),
        ("overlap", peers.all_reduce_rms_norm, (x, x, x[0], 1.0, *[x + 0] * 2)),
        (
            "aligned",
            peers.linear_all_reduce,
            (torch.ones(65)[1:].view(2, 32), int8, None, None, out),
        ),
    ]:
        with pytest.raises(ValueError, match=complaint):
            method(*arguments)


def test_nothing_is_launched_without_a_connection():
    x = torch.ones(4)
    lone = _C.cuda.Peers(None, 0, 2, 1.0, _C.cuda.Geometry(None, 2))
    closed, aborted = LocalRanks(2, CPU).peers
    closed.close()
    aborted.abort()
    for peers, complaint in [(lone, "not connected"), (closed, "not conn"), (aborted, "aborted")]:
        with pytest.raises(tpcomm.CommError, match=complaint):
            peers.all_reduce(x, x, "sum")
    with pytest.raises(ValueError, match="rank 1 is another rank's"):
        lone.connect([lone.export_handle()] * 2)
    with pytest.raises(ValueError, match="wrong length"):
        lone.connect([b"", b""])
