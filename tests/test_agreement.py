import os
import time

import pytest

import tpcomm
from tests.ranks import run_fresh
from tpcomm.agreement import first_problem, on_first, require_same, together


def test_one_ranks_failure_is_every_ranks_and_the_communicator_goes_on(ranks):
    def body(comm):
        def task():
            if comm.rank == 1:
                raise FileNotFoundError("no such shard")

        with pytest.raises(FileNotFoundError, match="no such shard"):
            together(comm, task)
        problem = first_problem(comm, f"too old on {comm.rank}" if comm.rank else "")
        return together(comm, lambda: comm.rank**2), on_first(comm, lambda: comm.rank + 7), problem

    assert ranks.run(3, body) == [([0, 1, 4], 7, "too old on 1")] * 3


@pytest.mark.parametrize(
    "usual, odd, shown",
    [
        ({"dtype": "fp32"}, {"dtype": "bf16"}, "dtype: 'fp32' and 'bf16'"),
        ({}, {"plan": 1}, "plan: nothing and 1"),
        ({"ids": [*range(999), 1]}, {"ids": [*range(999), 2]}, r"ids: \[0, 1, .*digest"),
    ],
)
def test_a_fact_that_differs_is_named_on_every_rank(ranks, usual, odd, shown):
    def body(comm):
        require_same(comm, usual, "mend it")
        expected = f"ranks 0 and 2 have different {shown}.*; mend it"
        with pytest.raises(tpcomm.MismatchError, match=expected):
            require_same(comm, odd if comm.rank == 2 else usual, "mend it")

    ranks.run(3, body)


def test_a_patient_task_may_outlast_the_timeout_and_then_fail(ranks):
    def body(comm):
        def task():
            time.sleep(0.7 * comm.timeout * comm.rank)
            if comm.rank == 2:
                raise OSError("the disk is full")

        with pytest.raises(OSError, match="the disk is full"):
            together(comm, task, patient=True)
        return together(comm, lambda: comm.rank, patient=True)

    ranks.run(3, lambda _: None)  # so that no rank is late for the short timeout
    assert ranks.run(3, body, timeout=1.5) == [[0, 1, 2]] * 3


def test_patience_ends_when_the_busy_rank_dies():
    def body(rank, start):
        with start() as comm:
            on_first(comm, lambda: os._exit(3), patient=True)

    first, second = run_fresh(2, body)
    assert first.exit_code == 3 and isinstance(second.error, tpcomm.PeerLostError)
