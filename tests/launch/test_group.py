"""The control channel between ranks that have met."""

import os
import socket
import time

import pytest

from tests.launch.checks import assert_raised, values
from tests.ranks import run_fresh
from tpcomm import CommTimeoutError, MismatchError, PeerLostError

HOST = socket.gethostname()


def group_of(comm):
    return comm.group


def test_exchange_keeps_order_and_leaves_no_keys(ranks):
    def body(comm):
        group, counts = group_of(comm), []
        for step in range(5):
            theirs = group.exchange("test", {"text": "é\n" * comm.rank, "step": step})
            assert theirs == [{"text": "é\n" * rank, "step": step} for rank in range(3)]
            comm.barrier()
            counts.append(group.store.num_keys())
            comm.barrier()
        return counts

    assert len(set(ranks.run(3, body)[0])) == 1


def test_subgroups_are_ordered_and_apart(ranks):
    def body(comm):
        group = group_of(comm).subgroup({0: [3, 0], 3: [3, 0], 1: [2, 1], 2: [2, 1]}[comm.rank])
        alone = group.subgroup([1])
        result = group.job_ranks, group.exchange("test", comm.rank), alone and alone.job_ranks
        for each in filter(None, (group, alone)):
            each.close()
        return result

    assert ranks.run(4, body) == [
        ((3, 0), [3, 0], (0,)),
        ((2, 1), [2, 1], (1,)),
        ((2, 1), [2, 1], None),
        ((3, 0), [3, 0], None),
    ]


def test_different_steps_are_a_mismatch(ranks):
    def body(comm):
        with pytest.raises(MismatchError, match=r"rank 0 .* is at 'a', rank 1 .* is at 'b'"):
            group_of(comm).exchange("ab"[comm.rank], None)

    ranks.run(2, body)


@pytest.mark.parametrize("faulty", [0, 1])
def test_a_late_rank_is_named(faulty):
    def body(rank, start):
        comm = start()
        group_of(comm).timeout = 0.3
        try:
            return rank == faulty or group_of(comm).exchange("loading", None)
        finally:
            comm.barrier()

    outcome = run_fresh(2, body)[1 - faulty]
    assert_raised(
        outcome, CommTimeoutError, "loading on", f"rank {faulty} ({HOST}) has not arrived"
    )


@pytest.mark.parametrize("faulty", [0, 1])
def test_a_dead_rank_is_named(faulty):
    def body(rank, start):
        comm = start()
        if rank == faulty:
            time.sleep(0.1)
            os._exit(1)
        group_of(comm).exchange("loading", None)

    outcome = run_fresh(2, body)[1 - faulty]
    assert_raised(outcome, PeerLostError, "loading", f"rank {faulty} ({HOST})", "exited")


def test_a_forked_child_neither_holds_the_port_nor_stops_the_store():
    def body(rank, start):
        comm = start()
        if (brief := os.fork()) == 0:
            os._exit(0)
        os.waitpid(brief, 0)
        waiting, done = os.pipe()
        if os.fork() == 0:
            os.close(done)
            os.read(waiting, 1)
            os._exit(0)
        before = group_of(comm).exchange("test", rank)
        comm.close()
        with start() as again:
            return before, group_of(again).exchange("test", rank)

    assert values(run_fresh(2, body)) == [([0, 1], [0, 1])] * 2
