import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tpcomm import CommError
from tpcomm.bench import collectives, linear, machine, report, table
from tpcomm.bench.load import Load
from tpcomm.bench.measure import Contender, compare, summarise, verified


def test_summary_of_known_samples():
    timing = summarise([float(n) for n in range(101, 0, -1)])
    assert (timing.median_s, timing.p99_s, timing.calls) == (51, 100, 101)
    assert timing.spread == pytest.approx(50 / 51)


def test_contenders_take_turns_and_are_timed_by_the_slowest_rank(ranks):
    def body(comm):
        log = []

        def contender(name):
            def run():
                log.append(name)
                time.sleep(0.02 * comm.rank)

            return Contender(name, run, bool, prepare=lambda: log.append("prepare"))

        timings = compare(comm, [*map(contender, "abc")], 0.001, rounds=6)
        assert set(log[::2]) == {"prepare"}
        assert timings["a"].calls == 6 and timings["a"].median_s >= 0.02
        return "".join(log[1::2][-18:])

    turns, others = ranks.run(2, body)
    assert turns == others and all(set(turns[at : at + 3]) == set("abc") for at in range(0, 18, 3))
    assert {"ba", "ca"} <= {turns[at : at + 2] for at in range(17)}


def test_the_work_of_other_programs_is_noticed(ranks, capsys):
    def body(comm):
        load = Load(comm)
        spin = "import time\nwhile time.process_time() < 0.5: pass"
        started = time.monotonic()
        subprocess.run([sys.executable, "-c", spin], check=True)
        capacity = len(os.sched_getaffinity(0)) * max(time.monotonic() - started, 1)
        return load.others_percent(), 100 * 0.4 / capacity

    [(seen, at_least)] = ranks.run(1, body)
    assert at_least <= seen <= 105
    saved = report.read_json(Path(__file__).with_name("version-1.json"))
    for others in (3, 40):
        saved.machine["others_cpu_percent"] = others
        table.show(saved)
        assert ("other programs took" in capsys.readouterr().out) == (others == 40)


def test_a_result_that_is_wrong_on_one_rank_is_not_timed(ranks):
    def body(comm):
        def contender(name, is_baseline):
            return Contender(
                name, lambda: comm.rank, lambda rank: rank == 0, is_baseline=is_baseline
            )

        skipped, broken = {}, Contender("broken", lambda: 1 / 0, bool, is_baseline=True)
        assert verified(comm, [contender("peer", True), broken], skipped) == []
        assert skipped == {
            "peer": "its result is wrong",
            "broken": "ZeroDivisionError: division by zero",
        }
        with pytest.raises(CommError, match="ours was not timed"):
            verified(comm, [contender("ours", False)], skipped)

    ranks.run(2, body)


@pytest.mark.parametrize("collective", collectives.COLLECTIVES)
def test_a_collective_that_does_nothing_is_found_wrong(ranks, collective):
    def body(comm):
        ours = collectives.Case(comm, collective, 600, torch.bfloat16).contenders(None)[0]
        ours.prepare()
        idle = ours.is_right(None)
        return idle, ours.is_right(ours.run())

    results = ranks.run(3, body)
    assert results[1] == results[2] == (False, True)


def test_every_case_runs_at_an_odd_rank_count(ranks):
    def body(comm):
        machine._PROBE_BYTES, usual = 1 << 22, machine._PROBE_BYTES
        try:
            reports = [
                collectives.run(comm, collective, [1, 2, 1000], dtype, op, 1e-4)
                for collective, dtype, op in [
                    ("all-reduce", torch.float16, "prod"),
                    ("reduce-scatter", torch.int32, "max"),
                    ("all-gather", torch.float64, "sum"),
                ]
            ]
            cases = [(fused, 4) for fused in linear.FUSED]
            return [*reports, linear.run(comm, cases, 40, 33, torch.bfloat16, 1e-4)]
        finally:
            machine._PROBE_BYTES = usual

    reduce, scatter, gather, fused = ranks.run(3, body)[0]
    assert list(reduce.cases()) == ["2 B", "1000 B"] and list(gather.cases()) == ["24 B", "984 B"]
    for each, factor in [(reduce, 4 / 3), (scatter, 2 / 3), (gather, 2 / 3)]:
        assert each.skipped == {"MPI": "the ranks were not started by mpirun"}
        for row in each.rows:
            algbw = row.metrics["bytes"] / row.timing.median_s / 1e9
            assert row.metrics["busbw_gb_per_s"] == pytest.approx(factor * algbw)
    assert not fused.skipped and len(fused.rows) == 12
