"""The machinery of `make gpu-check`, which needs no GPU."""

import json
import math
import sys
from pathlib import Path

import pytest

from scripts import gpu_check, gpu_steps, gpu_targets
from scripts.gpu_steps import Runner, Step
from tpcomm.bootstrap.processes import is_running


def shell(name, script, limit=60, **options):
    return Step(name, ["sh", "-c", script], limit, **options)


def stored(folder):
    return json.loads((folder / "report.json").read_text())


def test_every_kind_of_failure_is_recorded_and_the_run_goes_on(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu_steps, "STOP_GRACE", 0.2)
    runner = Runner(tmp_path / "out", 600, tmp_path, {"WORD": "shared"})
    assert not runner.run(
        shell(
            "one rank fails", "printf 'oh \\377'; exit $S", environments=[{"S": "0"}, {"S": "3"}]
        ),
        shell("hangs", "trap '' INT; sleep 600 & echo $!; wait", 2, read=int),
        shell("garbles", "echo {", read=json.loads),
        Step("is not installed", ["no-such-program"], 60),
        shell("cannot run", "exit 1", obstacle="needs two GPUs"),
    )
    assert not runner.run(shell("is too late", "true"), reserve=600)
    assert runner.run(shell("passes", "echo $WORD", read=str.strip))

    report = stored(tmp_path / "out")
    assert (report["format"], report["version"]) == ("tpcomm-gpu-check", 1)
    assert report["verdict"] == "cut short"
    assert {name: step["status"] for name, step in report["steps"].items()} == {
        "one rank fails": "failed",
        "hangs": "timed out",
        "garbles": "failed",
        "is not installed": "failed",
        "cannot run": "skipped",
        "is too late": "timed out",
        "passes": "passed",
    }
    assert report["steps"]["one rank fails"]["output"].count("oh") == 2
    assert "\n    oh " in capsys.readouterr().out
    assert report["steps"]["passes"]["results"] == "shared"
    assert not is_running(report["steps"]["hangs"]["results"])
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"report.json", "log.txt"}


def test_tests_that_finished_are_reported_though_a_later_one_hangs(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_some.py").write_text(
        "import os, signal\n"
        "def test_good(): pass\n"
        "def test_bad(): assert 1 == 2\n"
        "def test_stopped(): os.kill(os.getpid(), signal.SIGINT); signal.pause()\n"
    )
    results = tmp_path / "results.xml"
    command = [sys.executable, "-m", "pytest", f"--junitxml={results}"]
    runner = Runner(tmp_path, 600, tmp_path, {})
    runner.run(Step("tests 1", command, 60, read=lambda _: gpu_check.read_junit(results)))
    assert not gpu_check.conclude(runner, gpus=1)
    report = stored(tmp_path)
    assert (report["verdict"], report["tests"]) == ("failed", {"passed": 1, "failure": 1})
    assert (
        "1 == 2"
        in report["steps"]["tests 1"]["results"]["not_passed"]["test_some::test_bad"]["text"]
    )


@pytest.mark.parametrize(("middle", "met"), [(4.002, True), (4.01, False), (math.nan, False)])
def test_the_two_fine_tunes_must_agree_at_every_step(middle, met):
    def run(losses, seconds):
        return [{"loss": loss, "seconds": seconds} for loss in losses]

    results = {"finetune nccl": run([5, middle, 3], 0.1), "finetune gloo": run([5, 4, 3], 0.4)}
    gap, fall, speed, *others = gpu_targets.judge(results.get)
    assert (gap["met"], fall["value"], speed["value"]) == (met, 0.6, 4)
    assert {(each["value"], each["met"]) for each in others} == {(None, None)}


@pytest.mark.parametrize("gpus", [1, 4])
def test_the_commands_take_the_options_that_the_plan_gives_them(gpus):
    import typer

    from tpcomm.cli import app

    plan = gpu_check.Plan([{"arch": "9.0", "bytes": 80 << 30}] * gpus, Path("scratch"))
    for step in [plan.generate("peer"), *plan.kernel_timings(), *plan.rank_timings()]:
        command, arguments = typer.main.get_command(app), list(map(str, step.command[3:]))
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        assert command.make_context(step.name, arguments).args == []
        if len(step.environments) > 1:
            hosts = {each.get("NCCL_HOSTID") for each in step.environments}
            assert (len(step.environments), len(hosts)) == ((2, 2) if gpus == 1 else (4, 1))


class Listing:
    """A runner that only notes which steps would run. Those in `failing` fail."""

    def __init__(self, *failing):
        self.steps, self._failing = {}, failing

    def run(self, *steps, reserve=0):
        for step in steps:
            status = "failed" if step.name in self._failing else "passed"
            self.steps[step.name] = {"status": "skipped" if step.obstacle else status}

    def results(self, name):
        return ["tests/kernels/test_cuda.py::test_a", "tests/gpu/test_nccl.py::test_b"]


def steps_of(parts, *failing):
    runner = Listing(*failing)
    plan = gpu_check.Plan([{"arch": "9.0", "bytes": 80 << 30}], Path("scratch"))
    gpu_check.check(runner, plan, parts, 465)
    return [name for name, step in runner.steps.items() if step["status"] == "passed"][4:]


def test_without_a_second_rank_on_nccl_only_part_one_runs():
    first, second = steps_of([1]), steps_of([2])
    assert first[:3] == ["tests of kernels 1", "bench peer-kernels", "bench llama"]
    assert second[:3] == [gpu_check.SHARING, "tests of ranks 1", "generate nccl"]
    assert steps_of([1, 2]) == first + second
    assert steps_of([1, 2], gpu_check.SHARING) == first
