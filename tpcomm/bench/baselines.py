"""Starts the libraries that tpcomm is compared with, on the ranks of a communicator."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from tpcomm import startup
from tpcomm.agreement import first_problem
from tpcomm.bench.measure import first_line
from tpcomm.bootstrap import addresses, launchers, mpi
from tpcomm.communicator import Communicator

MPI = "MPI"

# Later versions of torch renamed these two, and make the old names warn on every call.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def torch_name(comm: Communicator) -> str:
    return f"torch {_torch_backend(comm)}"


def _torch_backend(comm: Communicator) -> str:
    return "nccl" if comm.device.type == "cuda" else "gloo"


@contextlib.contextmanager
def torch_distributed(comm: Communicator) -> Iterator[None]:
    """Collective. torch.distributed's default group, on gloo or NCCL."""
    group = comm.group
    # Left alone, gloo goes by the host's name, which may lead nowhere, or only to loopback.
    for name, address in addresses.interfaces().items():
        if address == group.address:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    dist.init_process_group(
        _torch_backend(comm),
        store=dist.PrefixStore(_fresh_prefix(comm), group.store),
        rank=comm.rank,
        world_size=comm.size,
        timeout=timedelta(seconds=comm.timeout),
        device_id=comm.device if comm.device.type == "cuda" else None,
    )
    yield
    # Not after a failure, when it could wait for ranks that are gone.
    comm.barrier()
    dist.destroy_process_group()
    comm.barrier()


def on_gloo(comm: Communicator) -> Communicator:
    """Collective. A communicator of the same ranks and devices that runs on gloo."""
    store = dist.PrefixStore(_fresh_prefix(comm), comm.group.store)
    options: dict[str, Any] = {"device": comm.device, "timeout": comm.timeout}
    return startup.join(store, comm.rank, comm.size, backend="gloo", **options)


def _fresh_prefix(comm: Communicator) -> str:
    return comm.all_gather_json(os.urandom(8).hex())[0]


def mpi_world(comm: Communicator, skipped: dict[str, str]) -> Any:
    """Collective. MPI's communicator of the same ranks; or None, with the reason in `skipped`."""
    world, problem = None, ""
    if comm.device.type != "cpu":
        problem = "it is timed on CPU tensors only"
    elif not launchers.has_mpi4py():
        problem = "mpi4py is not installed: pip install 'tpcomm[mpi]'"
    elif not _under_mpirun():
        problem = "the ranks were not started by mpirun"
    else:
        try:
            world = mpi.world(comm.timeout)
            if (world.rank, world.size) != (comm.rank, comm.size):
                problem = "its ranks are not those of this job"
        except ImportError as error:
            problem = first_line(error)
    if problem := first_problem(comm, problem):
        skipped[MPI] = problem
        return None
    return world


def _under_mpirun() -> bool:
    launcher = launchers.detect()
    return launcher is not None and launcher.is_mpi
