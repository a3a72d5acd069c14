"""The set-ups on which the shared suite runs."""

import atexit
import dataclasses

import pytest

from tests.nccl.pools import gpu_ranks, host_ranks
from tests.peer.on_shim import shim_ranks
from tests.transports.mpi_pool import MpiRanks
from tpcomm.communicator import Communicator
from tpcomm.registry import offer_default

BACKENDS = ["shm", "gloo", "hierarchical", "mpi", "nccl", "peer"]
GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("nccl_gpu", "peer_gpu")]

_mpi_ranks = MpiRanks()
atexit.register(_mpi_ranks.stop)


def run(ranks, backend, size, body, *args, hosts=None, **init_options):
    """What `ranks.run` does, on that set-up.

    `hosts` has a letter for each rank, and puts gloo or mpi under a hierarchy of such hosts.
    """
    if backend == "nccl":  # on the stand-in library
        return host_ranks.run(size, body, *args, **init_options)
    if backend == "peer":  # on that library, and on the CUDA shim
        return shim_ranks.run(size, body, *args, **init_options)
    if backend.endswith("_gpu"):
        return gpu_ranks.run(size, body, *args, backend=backend[: -len("_gpu")], **init_options)
    if backend == "hierarchical":
        # Unequal hosts whose ranks are not consecutive, from three ranks on.
        backend, hosts = "gloo", hosts or ("ababc" * size)[:size]
    pool = _mpi_ranks if backend == "mpi" else ranks
    if hosts is None:
        return pool.run(size, body, *args, backend=backend, **init_options)

    def on_hosts(flat):
        with on_pretend_hosts(flat, hosts) as comm:
            return body(comm, *args)

    return pool.run(size, on_hosts, backend=backend, **init_options)


def on_pretend_hosts(flat, hosts):
    """Replace a gloo or mpi communicator with a hierarchical one, over loopback."""
    from tpcomm.transports.network.hierarchical import HierarchicalTransport

    with flat:
        group = flat.group.subgroup(range(flat.size))
    group.members = tuple(
        dataclasses.replace(member, host=f"host-{letter}", machine=letter)
        for member, letter in zip(group.members, hosts, strict=True)
    )
    transport = HierarchicalTransport(group, between=flat.backend)
    if flat.capabilities.compares_calls:
        transport.start_comparing()
    comm = Communicator(flat.device, transport, transport)
    offer_default(comm)
    return comm
