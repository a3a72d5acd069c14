"""Settles which job this process belongs to, from its arguments and then from its launcher."""

import operator
import os
from dataclasses import dataclass

import torch.distributed as dist

from tpcomm.bootstrap import launchers, mpi
from tpcomm.bootstrap.launchers import Launcher
from tpcomm.bootstrap.rendezvous import GivenStore, LauncherStore, Rendezvous, rendezvous_at
from tpcomm.torch_private import default_store

MAX_RANKS = 65536


@dataclass(frozen=True)
class Job:
    rendezvous: Rendezvous
    rank: int
    size: int
    job_id: str = ""
    in_mpi_order: bool = False  # its ranks are those of MPI_COMM_WORLD


def checked_place(rank: int, size: int) -> tuple[int, int]:
    rank, size = operator.index(rank), operator.index(size)
    if not 1 <= size <= MAX_RANKS:
        raise ValueError(f"the world size is {size}, but must be from 1 to {MAX_RANKS}")
    if not 0 <= rank < size:
        raise ValueError(f"rank is {rank}, but the ranks of this job run from 0 to {size - 1}")
    return rank, size


def find_job(
    url: str | None, rank: int | None, size: int | None, job_id: str | None, timeout: float
) -> Job:
    launcher = launchers.detect()
    adopt = url is None and dist.is_initialized()
    if url == "mpi://":
        found = mpi.world(timeout).rank, mpi.world(timeout).size
    elif adopt:
        found = dist.get_rank(), dist.get_world_size()
    elif launcher is not None:
        if rank is None:
            launchers.check_own_rank()
        found = launcher.rank, launcher.size
    elif size == 1 or (url is None and size is None):
        if size is None:
            launchers.check_alone()
        found = 0, 1
    elif rank is not None and size is not None:
        found = rank, size
    else:
        raise ValueError(
            "no launcher was found, so give both the rank and the world size: as arguments of "
            "tpcomm.init, or as the variables RANK and WORLD_SIZE"
        )
    place = checked_place(found[0] if rank is None else rank, found[1] if size is None else size)
    # Ranks numbered by hand may come from several launchers, each with an id and order of its own.
    numbered_by = launcher if launcher and place == (launcher.rank, launcher.size) else None
    if job_id is None:
        job_id = os.environ.get("TPCOMM_JOB_ID", numbered_by.job_id if numbered_by else "")

    if url is not None:
        if url == "mpi://":
            _check_mpi_place(place, launcher, timeout)
        rendezvous = rendezvous_at(url, one_host=False, timeout=timeout)
    elif place[1] == 1:
        rendezvous = GivenStore(dist.HashStore())
    elif adopt:
        rendezvous = GivenStore(default_store())
    else:
        rendezvous = _launchers_rendezvous(launcher, place, timeout)
    under_mpirun = numbered_by is not None and numbered_by.is_mpi
    in_mpi_order = url == "mpi://" or (under_mpirun and launchers.has_mpi4py())
    return Job(rendezvous, *place, str(job_id), in_mpi_order)


def _launchers_rendezvous(
    launcher: Launcher | None, place: tuple[int, int], timeout: float
) -> Rendezvous:
    url = launcher.rendezvous if launcher else launchers.master_address()
    if url is None:
        extra = f", {launcher.advice}" if launcher and launcher.advice else ""
        raise ValueError(
            f"nothing says where the {place[1]} ranks meet: give a rendezvous, or set MASTER_ADDR "
            f"and MASTER_PORT{extra}"
        )
    if launcher is not None and launcher.store_prefix is not None:
        return LauncherStore(url, launcher.store_prefix)
    if url == "mpi://":
        try:
            _check_mpi_place(place, launcher, timeout)
        except ImportError as error:
            if (url := launchers.master_address()) is None:
                remedy = "to start without MPI, give a rendezvous, or MASTER_ADDR and MASTER_PORT"
                raise ImportError(f"{error}; {remedy}") from None
    one_host = launcher is not None and launcher.one_host and launcher.size == place[1]
    return rendezvous_at(url, one_host=one_host, timeout=timeout)


def _check_mpi_place(place: tuple[int, int], launcher: Launcher | None, timeout: float) -> None:
    world = mpi.world(timeout)
    if world.size == 1 and launcher is not None and launcher.size > 1:
        raise ValueError(
            f"{launcher.name} started {launcher.size} ranks, but MPI sees only one; use the mpirun "
            "of the MPI that mpi4py loads, or a tcp:// or file:// rendezvous"
        )
    if place != (world.rank, world.size):
        raise ValueError(
            f"this process claims rank {place[0]} of {place[1]}, but to MPI it is rank "
            f"{world.rank} of {world.size}"
        )
