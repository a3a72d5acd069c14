"""Runs the `tpcomm` command in a process that need not import torch again."""

import contextlib
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

from tests.ranks import CONTEXT, free_port
from tpcomm.bootstrap.processes import is_running


@dataclass
class Result:
    status: int
    out: str
    err: str


def wait_until(condition, limit=120, pause=0.02):
    deadline = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {limit} s"
        time.sleep(pause)


def _main(folder, arguments, pickled):
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    for descriptor, name in enumerate(["in", "out", "err"]):
        os.dup2(os.open(folder / name, os.O_RDWR | os.O_CREAT | os.O_APPEND), descriptor)
    body, prepare, env = cloudpickle.loads(pickled)
    os.environ.update(env)
    prepare()
    from tpcomm import cli
    from tpcomm.cli import job, options

    @cli.app.command("body")
    def _(
        ranks: options.Ranks = None,
        backend: options.Backend = "auto",
        device: options.Device = "cpu",
        timeout: options.Timeout = 100.0,
    ):
        job.run_job(body, ranks=ranks, backend=backend, device=device, timeout=timeout)

    sys.argv = ["tpcomm", *arguments]
    cli.main()


class Command:
    """`tpcomm ARGUMENTS`, in a session of its own. The command `body` runs that on each rank."""

    def __init__(self, folder, *arguments, body=None, prepare=lambda: None, env=None, stdin=""):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        for name, text in ("in", stdin), ("out", ""), ("err", ""):
            (folder / name).write_text(text)
        pickled = cloudpickle.dumps((body, prepare, env or {}))
        self.process = CONTEXT.Process(target=_main, args=(folder, [*map(str, arguments)], pickled))
        self.process.start()
        self.pid = self.process.pid

    def out(self):
        return (self.folder / "out").read_text()

    def descendants(self):
        found = []
        for pid in (int(path.name) for path in Path("/proc").glob("[0-9]*")):
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(pid) == self.pid and is_running(pid):
                    found.append(pid)
        return found

    def finish(self, limit=120):
        """Fails if the command leaves a process behind."""
        try:
            wait_until(lambda: self.process.exitcode is not None, limit)
            wait_until(lambda: not self.descendants(), 20)
        except BaseException:
            for pid in self.descendants():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            raise
        return Result(self.process.exitcode, self.out(), (self.folder / "err").read_text())


def say(*words):
    """In one write, since the ranks share stdout."""
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


def start_program(folder, *words, env=None):
    """Any other program, with the same care."""
    words = [*map(str, words)]
    return Command(folder, prepare=lambda: os.execvp(words[0], words), env=env)


def run_program(folder, *words, env=None):
    return start_program(folder, *words, env=env).finish()


def torchrun(ranks):
    """The words that start a program on that many ranks of this host."""
    place = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *place]
