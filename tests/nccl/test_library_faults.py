"""NCCL and the driver fail or hang, or the set-up is one that NCCL cannot run."""

import os
import types

import pytest
import torch

import tpcomm
from tests.nccl import host_library
from tests.nccl.host_library import HANG, ILLEGAL_ADDRESS, SYSTEM_ERROR, calls, inject
from tests.nccl.jobs import SHORT_TIMEOUT, reduce_once, run_job, values
from tpcomm import CommError, CommTimeoutError, MismatchError, PeerLostError
from tpcomm.bootstrap.deadline import Deadline
from tpcomm.transports.nccl.library import check_compatible


@pytest.mark.parametrize(
    ("function", "result", "message"),
    [
        ("ncclAllReduce", SYSTEM_ERROR, "NCCL failed in all_reduce: an injected error"),
        ("cuEventRecord", ILLEGAL_ADDRESS, r"CUDA failed in recording an event.*\(700\)"),
        ("cuEventQuery", ILLEGAL_ADDRESS, r"CUDA failed in \w+: .*\(700\)"),
        ("cuStreamIsCapturing", ILLEGAL_ADDRESS, r"CUDA failed in looking at the stream.*\(700\)"),
    ],
)
def test_an_error_on_one_rank_aborts_it_and_reaches_the_other(function, result, message):
    def body(side, start):
        with start() as comm:
            reduce_once(comm)
            if comm.rank == 1:
                inject(function, result)
            kind, text = (CommError, "") if comm.rank else (PeerLostError, r"rank 1 \(.*gave up: ")
            for _ in range(2):
                with pytest.raises(kind, match=f"{text}{message}$"):
                    for _ in range(2):  # the first may have been queued before the error
                        reduce_once(comm)
        return calls("ncclCommAbort"), calls("ncclCommDestroy")

    assert values(run_job(2, body, queued=False)) == [(1, 0)] * 2


def test_an_asynchronous_error_ends_a_wait():
    def body(side, start):
        comm = start()
        reduce_once(comm)
        if comm.rank == 0:
            inject("async", SYSTEM_ERROR)
            with pytest.raises(CommError, match="NCCL failed in a running call: an injected"):
                reduce_once(comm)
        side.barrier()

    values(run_job(2, body))


def test_a_failure_inside_a_group_leaves_no_group_open():
    def body(side, start):
        with start() as comm:
            x = torch.ones(3)
            comm.all_to_all(x)
            inject("ncclSend", SYSTEM_ERROR)
            with pytest.raises(CommError, match="NCCL failed in all_to_all"):
                comm.all_to_all(x)
        return calls("ncclGroupStart"), calls("ncclGroupEnd")

    assert values(run_job(1, body, queued=False)) == [(3, 3)]  # the abort has a group too


@pytest.mark.parametrize("function", ["ncclCommInitRankConfig", "ncclGetUniqueId", "cuInit"])
def test_a_failed_start_is_explained_on_every_rank(function):
    def body(side, start):
        if side.rank == 0:
            inject(function, SYSTEM_ERROR)
        with pytest.raises(CommError, match=r"failed in .*an injected error"):
            start()
        side.barrier()

    values(run_job(2, body))


@pytest.mark.parametrize("function", ["ncclCommInitRankConfig", "ncclCommSplit", "ncclAllReduce"])
def test_a_call_that_never_leaves_nccl_is_abandoned_at_the_deadline(function):
    def body(side, start):
        inject(function, HANG)
        call = {"ncclCommInitRankConfig": "init", "ncclCommSplit": "split"}.get(function, r"sum\)")
        with (
            pytest.raises(CommTimeoutError, match=f"{call} on rank .* timed out"),
            start(timeout=SHORT_TIMEOUT["cpu"] / 2) as comm,
        ):
            comm.split(0)
            reduce_once(comm)

    values(run_job(1, body, queued=False))


def test_close_abandons_a_destroy_that_hangs():
    def body(side, start):
        inject("ncclCommDestroy", HANG)
        start().close()
        return calls("ncclCommDestroy")

    assert values(run_job(1, body)) == [1]


def test_close_finishes_queued_calls_and_frees_every_handle_and_event():
    def body(side, start):
        x = torch.tensor([side.rank + 1])
        with start() as comm:
            reduce_once(comm)
            comm.send(x, 1) if comm.rank == 0 else comm.recv_(received := x.clone(), 0)
            comm.synchronize()
            for _ in range(40):
                comm.all_reduce_(x)
        assert comm.rank == 0 or received.item() == 1
        for _ in Deadline(30).polls():  # on a slow machine, close leaves the rest to a thread
            if calls("cuEventCreate") == calls("cuEventDestroy_v2"):
                break
        assert calls("cuEventCreate") == calls("cuEventDestroy_v2")
        assert calls("ncclCommInitRankConfig") == calls("ncclCommDestroy") == 3
        return x.item()

    assert values(run_job(2, body)) == [3 * 2**39] * 2


def test_ranks_with_different_nccl_versions_are_refused_before_nccl_starts():
    def body(side, start):
        inject("version", 22700 + side.rank)
        with pytest.raises(MismatchError, match=r"rank 0 .* 22700, but rank 1 .* 22701"):
            start()
        return calls("ncclCommInitRankConfig")

    assert values(run_job(2, body)) == [0, 0]


def test_two_ranks_on_one_gpu_are_refused_unless_their_host_ids_differ():
    group = types.SimpleNamespace(describe=lambda ranks: f"rank {ranks[0]}")

    def check(*places):
        check_compatible(group, [{"version": 1, "gpu": gpu, "host": host} for gpu, host in places])

    check(("a", None), ("b", None))
    check(("a", "x"), ("a", "y"))
    for host in (None, "x"):
        with pytest.raises(MismatchError, match=r"rank 0 and rank 2 both use GPU a.*NCCL_HOSTID"):
            check(("a", host), ("b", host), ("a", host))


@pytest.mark.parametrize(
    ("variables", "kind", "message"),
    [
        ({host_library.VARIABLE: ""}, ValueError, "the nccl backend needs a GPU"),
        ({host_library.VARIABLE: "/no/libnccl.so"}, CommError, "/no/libnccl.so.*TPCOMM_NCCL_LIB"),
        ({host_library.VARIABLE: "libm.so.6"}, CommError, "no function ncclGetVersion"),
        ({"NCCL_COMM_BLOCKING": "0"}, ValueError, "unset NCCL_COMM_BLOCKING"),
    ],
)
def test_a_set_up_that_cannot_work_is_refused_by_name(variables, kind, message):
    def body(side, start):
        os.environ.update(variables)
        with pytest.raises(kind, match=message):
            start()
        assert side.all_reduce_(torch.ones(1)).item() == 1

    values(run_job(1, body))


def test_build_info_reports_the_chosen_library(monkeypatch):
    monkeypatch.setenv(host_library.VARIABLE, host_library.build())
    assert tpcomm.build_info()["nccl_version"] == 22809
    monkeypatch.setenv(host_library.VARIABLE, "/no/libnccl.so")
    assert tpcomm.build_info().keys() == {"version", "cpu_isa", "cuda_archs", "nccl_version"}
    assert tpcomm.build_info()["nccl_version"] is None
