"""The peer kernels and their launcher on host threads. scenarios.cpp checks the values."""

import re

import pytest

from tests.cuda_on_cpu import test_decode_kernels
from tests.cuda_on_cpu.runs import RACE, ordering_sites, run

pytestmark = pytest.mark.slow


def failures(result):
    """(rank, kind, message) of every error that a scenario printed."""
    found = re.findall(r"^rank (\d): (\w+): (.*?);$", result.stdout, re.MULTILINE | re.DOTALL)
    return [(int(rank), kind, message) for rank, kind, message in found]


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_sizes_at_every_limit_match_fp64_and_stay_in_bounds(ranks):
    run("address", "edges", ranks, blocks=1 if ranks == 8 else 2)


@pytest.mark.parametrize("scenario", ["kernels", "long_rows"])
def test_blocks_as_large_as_on_a_gpu(scenario):
    run("address", scenario, 2, blocks=1, threads=512)


@pytest.mark.parametrize(("ranks", "blocks", "threads"), [(2, 3, 32), (3, 1, 64), (8, 2, 32)])
def test_mixed_calls_with_delayed_ranks_do_not_race(ranks, blocks, threads):
    run("thread", "mixed", ranks, blocks, threads)


@pytest.mark.parametrize("scenario", ["kernels", "wrap_around", "two_streams", "graph"])
def test_epochs_stay_in_step(scenario):
    run("thread", scenario, 2)


def test_a_graph_outlives_its_communicator():
    run("address", "graph", 3)


def test_a_new_thread_makes_no_context_on_gpu_0():
    run("address", "other_gpu", ranks=0)  # a rank's streams would be on GPU 0


def test_an_absent_rank_is_named_and_outputs_are_nan():
    *waiting, late = failures(run("thread", "absent", 3))
    assert sorted(rank for rank, _, _ in waiting) == [0, 1]
    for _, kind, message in waiting:
        assert kind == "timeout"
        assert "all_reduce(bfloat16[5], sum) timed out after 3 s waiting for rank 2:" in message
    assert late[:2] == (2, "timeout") and "waiting for rank 0, rank 1:" in late[2]


def test_the_host_can_end_a_wait():
    [(_, kind, message)] = failures(run("thread", "aborted", 2))
    assert kind == "error" and message.endswith("was aborted while it waited for rank 1")


def test_different_calls_fail_on_every_rank_whatever_their_kernels_and_grids():
    found = failures(run("thread", "mismatch", 3))
    assert {kind for _, kind, _ in found} == {"mismatch"}
    messages = list(dict.fromkeys(message for _, _, message in found))
    for message in messages:
        assert sorted(rank for rank, _, theirs in found if theirs == message) == [0, 1, 2]
    assert [message.split("rank 2: ")[-1] for message in messages] == [
        "all_reduce(float32[5], sum)",
        "all_reduce(float16[4], sum)",
        "all_reduce(float32[4], avg)",
        "broadcast(float32[4], root=0)",
        "all_reduce(float32[4], sizes #1, sum)",
        "all_reduce(float32[4], sum)",
        "all_to_all(float32): a rank expects a part of another size than it is sent",
        "all_reduce_rms_norm(float32[3, 4])",
        "linear_all_reduce(float32[1, 64])",
    ]


def scenario_that_needs(code):
    special = {"reported": "mismatch", "cudaStreamWaitEvent": "two_streams"}
    return next((special[word] for word in special if word in code), "kernels")


SITES = [
    (site, scenario_that_needs(code))
    for site, code in ordering_sites()
    if site.split(":")[0] not in test_decode_kernels.ORDERINGS
]


def test_the_mutants_scenarios_pass_unmutated():
    assert len(SITES) >= 10
    for scenario in {scenario for _, scenario in SITES}:
        assert run("thread", scenario, 2, 1, 64, mutant="nowhere:0").returncode == 0


@pytest.mark.parametrize(("site", "scenario"), SITES)
def test_removing_any_ordering_is_caught(site, scenario):
    result = run("thread", scenario, 2, 1, 64, mutant=site)
    assert result.returncode != 0
    assert RACE in result.stderr or "FAILED" in result.stderr
