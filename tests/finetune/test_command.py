import signal
import sys

import pytest

from tests.finetune.runs import CHAT, finetune, loaded, logged
from tests.launch.command import Command, run_program, wait_until
from tests.transports.mpi_pool import require_mpi


def test_sigterm_saves_and_the_run_goes_on_over_mpi(ranks, tiny, tmp_path):
    out, metrics = tmp_path / "run", tmp_path / "run" / "metrics.jsonl"
    paths = "--model", tiny, "--data", CHAT, "--out", out, "--device", "cpu"
    options = "--steps 100000 --warmup-steps 100000 --lr 1 --batch-size 3 --seq-len 64 --seed 4"
    job = Command(tmp_path, "finetune", *paths, "-n", 2, *options.split())
    try:
        wait_until(lambda: metrics.exists() or job.process.exitcode is not None)
    finally:
        job.process.terminate()
        stopped = job.finish()  # kills the job if it does not end
    assert stopped.status == 128 + signal.SIGTERM, stopped.err
    last = logged(out, "step")[-1]
    assert f"Stopped by SIGTERM after step {last}" in stopped.err and "tokens/s" in stopped.err
    assert [path.name for path in out.glob("step-*")] == [f"step-{last}"]

    require_mpi()
    options = "-n", 4, "--tp", 2, "--backend", "mpi", "--steps", last + 3, "--resume", out
    done = run_program(tmp_path, sys.executable, "-m", "tpcomm", "finetune", *paths, *options)
    assert (done.status, done.out) == (0, f"{out / 'model'}\n"), done.err
    assert "2 tensor-parallel x 2 data-parallel ranks (mpi, cpu)" in done.err
    assert loaded(out / "model").config.vocab_size == 259

    settings = {"warmup_steps": 100000, "lr": 1, "batch_size": 3, "seq_len": 64, "seed": 4}
    settings["steps"] = last + 3
    ranks.run(1, lambda comm: finetune(comm, tiny, tmp_path / "whole", settings=settings))
    assert logged(out) == pytest.approx(logged(tmp_path / "whole"), abs=1e-5)
