"""Runs the installed torch's own tests of a distributed backend: `make test-torch-suite`.

Each test runs on three forked ranks. One that tpcomm does not pass is run on gloo too, and is a
failure if gloo passes it. Tests that ask for GPUs get the CPU in their place.
"""

import argparse
import functools
import importlib
import multiprocessing
import os
import re
import sys
import tempfile
import time
import unittest
from collections import defaultdict
from multiprocessing.connection import wait
from pathlib import Path

import torch
from torch.testing._internal import common_distributed

import tpcomm  # noqa: F401  (registers the backend)

RANKS = 3
LIMIT_SECONDS = 240

# What torch ties to gloo, by its name or by the wording of its errors.
TIED_TO_GLOO = re.compile(r"monitored_barrier|barrier_timeout")


def put_gpu_work_on_the_cpu():
    def on_cpu(device):
        is_gpu = isinstance(device, int) or "cuda" in str(device)
        return "cpu" if is_gpu else device

    def redirect(owner, name):
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(*args, **kwargs):
            if name == "to" and args[1:] and not isinstance(args[1], torch.Tensor):
                args = (args[0], on_cpu(args[1]), *args[2:])
            for key in kwargs.keys() & {"device_ids", "output_device"}:
                kwargs[key] = None
            if "device" in kwargs:
                kwargs["device"] = on_cpu(kwargs["device"])
            return original(*args, **kwargs)

        setattr(owner, name, call)

    for factory in ("tensor", "empty", "zeros", "ones", "full", "rand", "randn", "randint"):
        redirect(torch, factory)
    redirect(torch.Tensor, "to")
    redirect(torch.nn.Module, "to")
    redirect(torch.nn.parallel.DistributedDataParallel, "__init__")
    torch.Tensor.cuda = lambda self, *_, **__: self.clone()
    torch.nn.Module.cuda = lambda self, *_, **__: self
    torch.cuda.set_device = lambda *_, **__: None
    torch.cuda.synchronize = lambda *_, **__: None


class LikeGloo(str):
    """A backend's name for which the tests take the branches that they have for gloo."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("gloo", str(self))

    def __ne__(self, other):
        return not self == other


def load_suite():
    """torch settles its skips on import, so it is told that the backend is gloo."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")

    def wants_gpus(test):
        test.wants_gpus = True
        return test

    common_distributed.skip_if_no_gpu = wants_gpus
    common_distributed.skip_if_lt_x_gpu = lambda *_, **__: wants_gpus
    common_distributed.skip_if_small_worldsize = lambda test: test  # their groups fit in three
    common_distributed.init_multigpu_helper = lambda size, _: {rank: [rank] for rank in range(size)}
    for backends in common_distributed.DistTestCases.backend_feature.values():
        backends.update(["tpcomm"] * ("gloo" in backends))
    from torch.testing._internal.distributed import distributed_test as suite

    class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def run_test(self, name, pipe):
            suite.BACKEND = LikeGloo(suite.BACKEND)  # only now that the group has been made
            getattr(self, name)()

    return suite, Tests


def outcome_of(suite, tests, name, backend):
    """passed, skipped or failed, and the ranks' output."""

    def on_rank(rank, folder):
        log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1), os.dup2(log, 2)
        suite.BACKEND = os.environ["BACKEND"] = backend
        if getattr(getattr(tests, name), "wants_gpus", False):
            put_gpu_work_on_the_cpu()
        torch.manual_seed(0)
        try:
            tests._run(rank, name, str(folder / "store"), None)
        except unittest.SkipTest:
            sys.exit(min(skips))

    skips = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}
    common_distributed.initialize_temp_directories()
    with tempfile.TemporaryDirectory() as place:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=on_rank, args=(rank, Path(place))) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        end = time.monotonic() + LIMIT_SECONDS
        while None in (codes := [p.exitcode for p in ranks]) and time.monotonic() < end:
            if any(codes):
                break
            wait([p.sentinel for p in ranks if p.exitcode is None], 1)
        for process in ranks:
            process.kill()
            process.join()
        output = Path(place, "log").read_text(errors="replace")
    common_distributed.cleanup_temp_dir()
    return "passed" if codes == [0] * RANKS else "skipped" if skips & {*codes} else "failed", output


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="Only the tests whose names match this pattern.")
    pattern = parser.parse_args().k
    torch.set_num_threads(1)
    suite, tests = load_suite()
    importlib.import_module("torch._dynamo")  # once, and not in every rank

    verdicts = defaultdict(list)
    for name in unittest.TestLoader().getTestCaseNames(tests):
        test = getattr(tests, name)
        if not re.search(pattern, name):
            continue
        if getattr(test, "__unittest_skip__", False):
            verdicts["skipped by torch for gloo"].append(name)
            continue
        outcome, output = outcome_of(suite, tests, name, "tpcomm")
        if outcome == "passed":
            verdict = "passed, with the CPU for a GPU" if hasattr(test, "wants_gpus") else "passed"
        elif outcome_of(suite, tests, name, "gloo")[0] != "passed":
            verdict = "not passed by gloo either"
        else:
            verdict = "tied to gloo" if TIED_TO_GLOO.search(name) else "FAILED"
        verdicts[verdict].append(name)
        print(name, verdict, *[f"\n{output[-3000:]}"] * (verdict == "FAILED"), flush=True)
    for verdict, names in sorted(verdicts.items()):
        print(f"{len(names):4} {verdict}")
    return bool(verdicts["FAILED"]) or not any("passed" in each[:6] for each in verdicts)


if __name__ == "__main__":
    sys.exit(main())
