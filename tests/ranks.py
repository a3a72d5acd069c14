"""Runs test code on real rank processes, forked from a server that has done the slow imports."""

import faulthandler
import multiprocessing
import os
import socket
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait

import cloudpickle
import torch

import tpcomm

CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = ["tpcomm", "pytest", "tests.ranks"]
if torch.version.cuda is None:  # these may start CUDA, after which a fork cannot use it
    _PRELOADED += ["torch._dynamo", "transformers.models.llama.modeling_llama"]
CONTEXT.set_forkserver_preload(_PRELOADED)


@dataclass
class Outcome:
    """What one rank did: returned `value`, raised `error`, or ended with `exit_code`."""

    value: object = None
    error: BaseException | None = None
    traceback: str = ""
    exit_code: int | None = None


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(pipe):
    torch.set_num_threads(1)
    faulthandler.enable()
    while task := pipe.recv_bytes():
        try:
            reply = cloudpickle.dumps(Outcome(value=cloudpickle.loads(task)()))
        except BaseException as error:
            try:
                reply = cloudpickle.dumps(Outcome(error=error, traceback=traceback.format_exc()))
                cloudpickle.loads(reply)
            except Exception:
                plain = RuntimeError(repr(error))
                reply = cloudpickle.dumps(Outcome(error=plain, traceback=traceback.format_exc()))
        pipe.send_bytes(reply)


class Worker:
    def __init__(self):
        self.pipe, theirs = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=_serve, args=(theirs,))
        self.process.start()
        theirs.close()

    def outcome(self):
        try:
            if self.pipe.poll():
                return cloudpickle.loads(self.pipe.recv_bytes())
        except (EOFError, ConnectionResetError):
            pass
        self.process.join()
        return Outcome(exit_code=self.process.exitcode)

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _run_on(workers, task, limit):
    for rank, worker in enumerate(workers):
        worker.pipe.send_bytes(cloudpickle.dumps(lambda rank=rank: task(rank)))
    deadline = time.monotonic() + limit
    for rank, worker in enumerate(workers):
        ready = wait([worker.pipe, worker.process.sentinel], max(deadline - time.monotonic(), 0))
        assert ready, f"rank {rank} did not finish in {limit} s"
        yield worker.outcome()


def _starter(size, options):
    options = {"backend": "shm", "device": "cpu", "timeout": 60.0, "world_size": size, **options}
    options.setdefault("rendezvous", f"tcp://127.0.0.1:{free_port()}")
    return lambda rank, **more: tpcomm.init(**{**options, "rank": rank, **more})


class Ranks:
    """A pool of processes that tests share. Closures and lambdas can be sent to it."""

    def __init__(self):
        self._workers = []

    def run(self, size, body, *args, limit=240, **init_options):
        """Each rank's `body(comm, *args)`, on a new default communicator. Raises if any fails."""
        start = _starter(size, init_options)

        def task(rank):
            with start(rank) as comm:
                torch.set_num_threads(1)
                return body(comm, *args)

        self._workers += [Worker() for _ in range(size - len(self._workers))]
        try:
            outcomes = list(_run_on(self._workers[:size], task, limit))
        except BaseException:
            self.stop()
            raise
        failures = [
            f"rank {rank}: {outcome.traceback or f'exit code {outcome.exit_code}'}"
            for rank, outcome in enumerate(outcomes)
            if outcome.error or outcome.exit_code is not None
        ]
        if any(outcome.exit_code is not None for outcome in outcomes):
            self.stop()
        assert not failures, "\n".join(failures)
        return [outcome.value for outcome in outcomes]

    def stop(self):
        while self._workers:
            self._workers.pop().stop()


def run_fresh(size, body, *, env=None, limit=120, **init_options):
    """Each rank's `Outcome` of `body(rank, start)` in a new process, for faults and start-up.

    `start(**overrides)` calls `tpcomm.init`.
    """
    start = _starter(size, init_options)

    def task(rank):
        os.environ.update(env or {})
        return body(rank, lambda **more: start(more.pop("rank", rank), **more))

    workers = [Worker() for _ in range(size)]
    try:
        return list(_run_on(workers, task, limit))
    finally:
        for worker in workers:
            worker.stop()
