"""Environments in which a job must still start, or say at once why it cannot."""

import ctypes
import json
import logging
import os
import socket

import pytest

import tpcomm
from tests.launch.checks import assert_raised, total, values
from tests.launch.command import Command
from tests.launch.test_detection import SRUN
from tests.ranks import free_port, run_fresh
from tpcomm.bootstrap import handshake
from tpcomm.bootstrap.channel import store_on

needs_root = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="needs root")]
LIBC = ctypes.CDLL(None)
CLONE_NEWNS, PR_SET_DUMPABLE, NOBODY = 0x20000, 4, 65534


def warnings_of_tpcomm():
    heard, handler = [], logging.Handler()
    handler.emit = lambda record: heard.append(record.getMessage())
    logging.getLogger("tpcomm").addHandler(handler)
    return heard


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"PMIX_RANK": "1"}, "did not say how many ranks"),
        ({"PMI_ID": "0", "MPI_LOCALNRANKS": "2"}, "did not say how many ranks"),
        ({**SRUN, "RANK": "0", "WORLD_SIZE": "8"}, "unset RANK and WORLD_SIZE"),
        ({**SRUN, "SLURM_DISTRIBUTION": "arbitrary"}, "rank 0 may be on any node"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(env, message):
    (outcome,) = run_fresh(1, lambda *_: tpcomm.init(device="cpu"), env=env)
    assert_raised(outcome, ValueError, message)


def test_the_only_rank_of_an_unknown_launcher_runs_with_a_warning():
    def body(*_):
        heard = warnings_of_tpcomm()
        return tpcomm.init(device="cpu").size, heard

    [(size, [warning])] = values(run_fresh(1, body, env={"PMIX_RANK": "0"}))
    assert size == 1 and "running as one rank" in warning


def own_mounts(rank):
    assert LIBC.unshare(CLONE_NEWNS) == 0


def not_dumpable(rank):
    """Such a process's /proc/PID/fd is closed to all but root."""
    if os.geteuid() == 0:
        os.setuid(NOBODY)
    assert LIBC.prctl(PR_SET_DUMPABLE, 0) == 0


def another_user(rank):
    os.setuid(NOBODY * rank)


@pytest.mark.parametrize(
    ("obstacle", "backend", "reason"),
    [
        pytest.param(own_mounts, "shm", None, marks=needs_root),
        (not_dumpable, "gloo", "dumpable"),
        pytest.param(another_user, "gloo", "different users", marks=needs_root),
    ],
)
def test_auto_takes_the_best_transport_that_works(obstacle, backend, reason):
    def body(rank, start):
        for usable in ("shm", "gloo"):  # while this user can still read the modules
            start(backend=usable).close()
        heard = warnings_of_tpcomm()
        obstacle(rank)
        with start(backend="auto") as comm:
            return comm.backend, total(comm), heard

    (*first, heard), second = values(run_fresh(2, body))
    assert first == [backend, 3] and second == (backend, 3, [])
    assert [reason in each for each in heard] == [True] * bool(reason)


def test_mpi_that_was_told_not_to_start_is_an_error():
    def body(*_):
        import mpi4py

        mpi4py.rc.initialize = False
        tpcomm.init("mpi", device="cpu", rendezvous="mpi://", rank=0, world_size=2)

    assert_raised(run_fresh(1, body)[0], ImportError, "MPI")


def test_the_stated_number_of_ranks_fits_in_the_store_and_more_are_refused():
    class Entered(Exception):
        pass

    def body(*_):
        def run(participant):
            raise Entered(participant.hello)

        handshake._FirstRank.run = run
        options = {"device": "cpu", "rendezvous": f"tcp://127.0.0.1:{free_port()}", "rank": 0}
        with pytest.raises(ValueError, match="start-up takes at most"):
            tpcomm.init(world_size=65536, **options)
        with pytest.raises(Entered) as entered:
            tpcomm.init(world_size=8192, **options)
        hello = {**entered.value.args[0], "address": "255.255.255.255"}
        verdict = json.dumps({"hellos": [{**hello, "rank": rank} for rank in range(8192)]})
        store = store_on(socket.create_server(("127.0.0.1", 0)))
        store.set("verdict", verdict)
        return store.get("verdict").decode() == verdict

    assert values(run_fresh(1, body)) == [True]


def test_a_command_shows_the_traceback_behind_its_one_line_when_asked(tmp_path):
    def body(comm):
        raise ValueError("the cause")

    plain = Command(tmp_path, "body", body=body).finish()
    assert (plain.status, plain.err) == (1, "error: the cause\n")
    shown = Command(tmp_path, "--traceback", "body", body=body).finish()
    assert shown.status == 1 and "in body" in shown.err and "ValueError: the cause" in shown.err
