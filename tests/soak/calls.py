"""A million calls in random order, each compared with its reference."""

import math
import random
import time
from concurrent.futures import ThreadPoolExecutor

from tests.ranks import Ranks
from tests.soak.cases import Cases
from tests.soak.findings import Finding, scaled
from tests.transports import backends
from tpcomm._C import shm

CALLS = 1_000_000
CASES = 150  # a communicator's calls are drawn from this many
SIZES = range(2, 9)
NETWORK_SIZES, NETWORK_SHARE = range(2, 5), 0.02  # a call there takes far longer
SHARES = {"world": 0.75, "halves": 0.2, "threads": 0.05}


def _make_calls(comm, seed, calls):
    """The counts of calls and of delays, from the first rank alone."""
    source = Cases(comm, seed)
    cases = [source.draw() for _ in range(min(CASES, calls // 10 + 1))]
    weights = [1 / (case.nbytes + 2000) for case in cases]  # about the same time for each
    order = cases + random.Random(seed).choices(cases, weights, k=calls - len(cases))
    own, delays = random.Random(f"{seed} {comm.rank}"), 0
    for number, case in enumerate(order):
        if own.random() < 0.002:
            time.sleep(own.choice([0, 1e-4, 1e-3, 3e-3]))  # the others spin, yield or sleep
            delays += 1
        try:
            case.run()
        except Exception as error:
            raise AssertionError(f"call {number} of '{seed}': {case.name}") from error
    return len(order) * (comm.rank == 0), delays


def _round(comm, seed, arrangement, calls):
    if arrangement == "world":
        return [_make_calls(comm, seed, calls)]
    if arrangement == "halves":
        places = random.Random(seed).sample(range(comm.size), comm.size)
        color = places[comm.rank] % 2
        with comm.split(color, places[comm.rank]) as half:
            return [_make_calls(half, f"{seed} {color}", math.ceil(calls / 2))]
    with comm.split(0) as first, comm.split(0, -comm.rank) as second, ThreadPoolExecutor() as pool:
        seeds = [f"{seed} first", f"{seed} second"]
        return list(pool.map(_make_calls, [first, second], seeds, [math.ceil(calls / 2)] * 2))


def run(seed, scale, backend):
    scale *= 1 if backend == "shm" else NETWORK_SHARE
    # More ranks than cores take longer over each call, so they make fewer.
    rounds = {
        (size, arrangement): share / size**2
        for size in (SIZES if backend == "shm" else NETWORK_SIZES)
        for arrangement, share in SHARES.items()
        if size > 3 or arrangement != "halves"
    }
    ranks, counts = Ranks(), []
    try:
        for (size, arrangement), weight in rounds.items():
            calls = math.ceil(scaled(CALLS, scale) * weight / sum(rounds.values()))
            plan = f"{seed} {size} {arrangement}", arrangement, calls
            for each in backends.run(ranks, backend, size, _round, *plan):
                counts += each
    finally:
        ranks.stop()
    calls, delays = zip(*counts, strict=True)
    # At least half of a communicator's calls are collectives, and each takes a step.
    wrapped = sum(count > 2 * shm.STEPS_TO_WRAP for count in calls)
    findings = [
        Finding("calls, all right on every rank", sum(calls)),
        Finding("delays injected", sum(delays)),
    ]
    if backend == "shm":
        findings.append(Finding("communicators whose counters wrapped around", wrapped))
    return findings
