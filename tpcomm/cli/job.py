"""Runs a command's body on each rank of its job, and reports the first failure."""

import contextlib
import os
import sys
import time
from collections.abc import Callable

import typer

from tpcomm import startup
from tpcomm.bootstrap import launchers
from tpcomm.bootstrap.devices import pin_to_cores
from tpcomm.cli import failures, local
from tpcomm.communicator import Communicator
from tpcomm.errors import PeerLostError
from tpcomm.transports.backends import BACKENDS

IsFirst = Callable[[], bool] | None  # tells one rank of `-n` that it is the first to fail

INTERRUPTED = 130


def run_job(
    body: Callable[[Communicator], object],
    *,
    ranks: int | None = None,
    backend: str = "auto",
    rendezvous: str | None = None,
    device: str | None = None,
    timeout: float = startup.DEFAULT_TIMEOUT,
    prefer_mpirun: bool = False,
) -> None:
    """Call `body(comm)` on each of `ranks` new local ranks, or else on this rank of its job.

    Local ranks are forked, so use neither CUDA nor torch's threads before this call. They are
    started by mpirun if the options need MPI, or if it is preferred and installed.
    """
    startup.check_settings(backend, device, timeout)

    def start() -> Communicator:
        return startup.init(backend, device=device, rendezvous=rendezvous, timeout=timeout)

    on_each_rank(
        lambda is_first: _run_rank(body, start, is_first),
        ranks=ranks,
        mpirun=needs_mpirun(backend, rendezvous) or (prefer_mpirun and local.can_use_mpirun()),
        grace=timeout,
    )


def needs_mpirun(backend: str, rendezvous: str | None) -> bool:
    return BACKENDS[backend].needs_mpirun or rendezvous == "mpi://"


def on_each_rank(
    rank_main: Callable[[IsFirst], int], *, ranks: int | None, mpirun: bool, grace: float
) -> None:
    """Run `rank_main` on new local ranks, or else here, and exit with a status other than 0."""
    forks = _ranks_to_fork(ranks, mpirun)
    if status := local.launch(rank_main, forks, grace) if forks else rank_main(None):
        raise typer.Exit(status)


def _ranks_to_fork(ranks: int | None, mpirun: bool) -> int:
    launcher = launchers.detect()
    if ranks is None:
        return 0
    if launcher is not None and launcher.size > 1:
        if ranks != launcher.size or not launcher.one_host:
            raise ValueError(
                f"-n starts ranks on this host, but {launcher.name} has started {launcher.size} "
                "already; leave out -n"
            )
        pin_to_cores(launcher.rank, launcher.size)
        return 0
    if ranks > 1 and mpirun:
        local.restart_under_mpirun(ranks)
    return ranks if ranks > 1 else 0


def _run_rank(
    body: Callable[[Communicator], object], start: Callable[[], Communicator], is_first: IsFirst
) -> int:
    launcher, comm = launchers.detect(), None
    rank, size = (launcher.rank, launcher.size) if launcher else (0, 1)
    try:
        comm = start()
        try:
            body(comm)
            status = 0
        except typer.Exit as chosen:
            status = chosen.exit_code
        comm.close()
        return status
    except KeyboardInterrupt:
        status = INTERRUPTED
    except Exception as error:
        status = 1
        # Until this rank has spoken it stays open, so that no other has a failure to report.
        if size == 1 or _should_speak(error, comm, is_first):
            failures.show(error, f"rank {rank} ({os.uname().nodename})" if size > 1 else "")
        if size > 1 and is_first is None:  # the store may be here, and others about to consult it
            time.sleep(failures.TURN_SECONDS)
    if size == 1:
        if comm is not None:
            comm.close()
        return status
    # Closing, or MPI_Finalize at exit, could wait for ranks that are waiting for this one.
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def _should_speak(error: Exception, comm: Communicator | None, is_first: IsFirst) -> bool:
    """Whether this rank should print the job's error. Exactly one rank should.

    The others get their answer late: once a rank exits, the launcher ends them all.
    """
    if isinstance(error, PeerLostError):
        time.sleep(failures.TURN_SECONDS)  # the cause is more worth hearing
    if is_first is not None:
        speaks = is_first()
    elif comm is not None:
        speaks = comm.group.is_first("to fail")
    else:
        failures.let_lower_ranks_speak()
        speaks = True
    if not speaks:
        time.sleep(failures.TURN_SECONDS)
    return speaks
