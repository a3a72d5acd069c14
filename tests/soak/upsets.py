"""Dropped handles, a second thread, and a job that is stopped and continued, among random calls."""

import os
import random
import subprocess
import threading
import time

import torch

from tests.ranks import Ranks
from tests.soak.cases import Cases
from tests.soak.findings import Finding, scaled
from tests.transports import backends
from tpcomm import CommError, MismatchError

ROUNDS, STOPS = 40, 3
TIMEOUT, STOPPED_SECONDS = 2.0, 3.0


def _some_calls(comm, seed):
    source = Cases(comm, seed, max_bytes=2**16)
    for _ in range(5):
        source.draw().run()


def drop_handles(comm, seed):
    """Dropped calls finish by `synchronize`, which raises if one of them did not fit."""
    pick = random.Random(seed)
    _some_calls(comm, seed)
    xs = [torch.full((pick.randint(1, 5000),), comm.rank + 1.0) for _ in range(pick.randint(1, 6))]
    odd_one = pick.choice([None, pick.randrange(len(xs))])
    for number, x in enumerate(xs):
        comm.all_reduce_(x[comm.rank == 0 :] if number == odd_one else x, async_op=True)
    try:
        comm.synchronize()
    except MismatchError:
        assert odd_one is not None
        return "raised"
    assert odd_one is None and all(x.eq(sum(range(comm.size + 1))).all() for x in xs)
    return "right"


def intrude(comm, seed):
    """With two threads on one rank, each call is right or raises. None gives a wrong sum."""
    _some_calls(comm, seed)
    delay, outcomes = random.Random(seed).uniform(0, 0.002), []

    def sum_of(length):
        """Each thread has a length of its own, as two that share a communicator by mistake do."""
        try:
            for _ in range(50):
                x = comm.all_reduce_(torch.full((length,), float(length)))
                outcomes.append("right" if x.eq(comm.size * length).all() else "wrong")
        except CommError:
            outcomes.append("raised")

    second = threading.Timer(delay, sum_of, [7])
    if comm.rank == 0:
        second.start()
    sum_of(100)
    if comm.rank == 0:
        second.join()
    assert "wrong" not in outcomes and (comm.rank or "raised" in outcomes), outcomes
    return outcomes[-1]


def stop_and_continue(comm, seed):
    """All ranks are stopped for longer than the timeout, while the others wait for one."""
    pids = " ".join(map(str, comm.all_gather_json(os.getpid())))
    if comm.rank == random.Random(seed).randrange(comm.size):
        time.sleep(0.2)
        script = f"kill -STOP {pids}; sleep {STOPPED_SECONDS}; kill -CONT {pids}"
        subprocess.run(["sh", "-c", script], check=True)
        time.sleep(0.2)
    _some_calls(comm, seed)
    return "right"


def run(seed, scale, backend):
    kinds = [
        (drop_handles, ROUNDS, 60.0, "rounds of dropped handles, each right or raised"),
        (intrude, ROUNDS, 60.0, "rounds with a second thread, none with a wrong sum"),
        (stop_and_continue, STOPS, TIMEOUT, "stops of the whole job that it outlived"),
    ]
    ranks, findings = Ranks(), []
    try:
        for upset, count, timeout, what in kinds:
            for number in range(scaled(count, scale)):
                size = 2 + number % 2
                backends.run(ranks, backend, size, upset, f"{seed} {number}", timeout=timeout)
            findings.append(Finding(what, scaled(count, scale)))
    finally:
        ranks.stop()
    return findings
