"""The scripts in examples/slurm, under the real sbatch and srun."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launch import member, slurm
from tests.launch.command import Result, wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(slurm.missing()), reason=str(slurm.missing())),
]


@pytest.fixture(scope="module")
def node():
    with slurm.cluster() as enter:
        yield enter


class Job:
    def __init__(self, node, folder, script, *arguments):
        self.node, self.folder = node, folder
        files = f"--output={folder}/out", f"--error={folder}/err"
        self.id = self.ask("sbatch", "--parsable", *files, EXAMPLES / "slurm" / script, *arguments)

    def ask(self, *words):
        env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        return subprocess.check_output([*self.node, *map(str, words)], env=env, text=True).strip()

    def field(self, name):
        return re.search(rf"\b{name}=(\w+)", self.ask("scontrol", "show", "job", self.id))[1]

    def wait_for(self, condition):
        """Or for the job's end."""
        ended = ("COMPLETED", "FAILED")
        wait_until(lambda: condition() or self.field("JobState") in ended, limit=240, pause=0.25)

    def finish(self):
        self.wait_for(lambda: False)
        out, err = ((self.folder / name).read_text() for name in ("out", "err"))
        return Result(int(self.field("ExitCode")), out, err)


def test_generation_gives_the_text_of_one_process(node, tmp_path, generation):
    arguments, text = generation
    result = Job(node, tmp_path, "generate.sbatch", *arguments).finish()
    assert (result.status, result.out) == (0, text), result.err
    assert "on 2 ranks (shm, cpu)" in result.err


def test_fine_tuning_saves_when_slurm_warns_of_the_time_limit(node, tmp_path, model):
    run = tmp_path / "run"
    arguments = "--model", model, "--data", EXAMPLES / "data/train.txt", "--out", run
    sizes = "--steps", 10**6, "--seq-len", 16, "--batch-size", 2, "--device", "cpu"
    job = Job(node, tmp_path, "finetune.sbatch", *arguments, *sizes)
    metrics = run / "metrics.jsonl"
    job.wait_for(lambda: metrics.exists() and metrics.read_text().count("\n") > 2)
    job.ask("scancel", "--signal=USR1", job.id)
    result = job.finish()
    assert result.status in (138, 143), result.err  # srun may end the last rank as it exits
    assert f"go on with --resume {run}" in result.err
    (saved,) = (int(path.name.removeprefix("step-")) for path in run.glob("step-*"))
    again = Job(node, tmp_path, "finetune.sbatch", *arguments, *sizes, "--steps", saved + 1)
    assert again.finish().status == 0
    steps = [json.loads(line)["step"] for line in metrics.read_text().splitlines()]
    assert steps == list(range(1, saved + 2)) and (run / "model").exists()


def test_a_benchmark(node, tmp_path):
    options = "-b", "4K", "-e", "4K", "--seconds", 0.05, "--device", "cpu"
    path = tmp_path / "results.json"
    result = Job(node, tmp_path, "bench.sbatch", "all-reduce", *options, "--json", path).finish()
    assert result.status == 0, result.err
    results = json.loads(path.read_text())
    assert len({row["contender"] for row in results["rows"] if row["timing"]["calls"]}) >= 2


def test_a_command_typed_into_an_interactive_step_is_a_job_of_its_own(node, tmp_path):
    program = f"{sys.executable} {member.__file__} >>{tmp_path}/out"
    keyboard, terminal = os.openpty()
    os.write(keyboard, f"{program}; srun --overlap -n2 {program} </dev/null; exit\n".encode())
    shell = [*node, "srun", "-n4", "--pty", "sh"]
    subprocess.run(shell, stdin=terminal, stdout=terminal, check=True, timeout=240)
    os.close(keyboard), os.close(terminal)
    shown = (tmp_path / "out").read_text()
    assert sorted(re.findall(r"rank \d: \d", shown)) == ["rank 0: 1", "rank 0: 3", "rank 1: 3"]


def test_a_rank_that_the_batch_script_exported_is_refused(node):
    exported = ["env", "RANK=0", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=29500"]
    job = [*node, *exported, "srun", "--kill-on-bad-exit", "-n2", sys.executable, member.__file__]
    done = subprocess.run(job, capture_output=True, text=True, timeout=240)
    assert done.returncode != 0 and "unset RANK and WORLD_SIZE" in done.stderr
