"""Gives each rank its GPU and its share of the cores, from the hosts that the handshake found."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any

import torch

from tpcomm.bootstrap import host, launchers, topology
from tpcomm.bootstrap.group import Group
from tpcomm.switches import switched_on

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")

_threads_left_by_us = torch.get_num_threads()  # any other count is the user's choice
_cores_before_pinning: list[topology.Core] = []


def _ranks_on_this_host(group: Group) -> list[int]:
    own = group.members[group.rank].boot_id
    return [rank for rank, member in enumerate(group.members) if member.boot_id == own]


def local_gpu(group: Group) -> torch.device:
    """Ranks that are each shown one GPU of their own, as Slurm can do, all get index 0."""
    local_rank = _ranks_on_this_host(group).index(group.rank)
    return torch.device("cuda", local_rank % torch.cuda.device_count())


def confine(cpus: Iterable[int]) -> None:
    """Keep every thread of this process on `cpus`."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)


def pin_to_cores(rank: int, size: int) -> None:
    """Confine one of `size` local ranks to cores of its own, if there are enough to go round.

    Linux puts a page on the node of the thread that first writes it, so call this before loading.
    """
    _cores_before_pinning[:] = topology.cores_of()
    _take(topology.place(_cores_before_pinning, size), rank)


def move_beside_gpu(group: Group, device: torch.device) -> None:
    """Collective. Where `pin_to_cores` has placed a host's ranks, move each to its GPU's node.

    That could not be done at once: `-n` pins its ranks before CUDA may start.
    """
    gpu: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack its PCI address
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    node = topology.node_of_pci_device(address) if _cores_before_pinning else None
    nodes, neighbours = group.exchange("GPUs' nodes", node), _ranks_on_this_host(group)
    shares = topology.place_on_nodes(_cores_before_pinning, [nodes[rank] for rank in neighbours])
    _take(shares, neighbours.index(group.rank))


def _take(shares: list[list[int]] | None, rank: int) -> None:
    if shares and not (_user_chose_threads() and torch.get_num_threads() > len(shares[rank])):
        confine(shares[rank])


def pin_by_default() -> bool:
    return switched_on("TPCOMM_PIN")


def pin_ranks(group: Group) -> None:
    """Collective. `pin_to_cores` on each host whose ranks the launcher has not already placed."""
    masks = group.exchange("placement", host.cpu_mask(os.sched_getaffinity(0)))
    neighbours = _ranks_on_this_host(group)
    if len({masks[rank] for rank in neighbours}) == 1:
        pin_to_cores(neighbours.index(group.rank), len(neighbours))


def _user_chose_threads() -> bool:
    changed = torch.get_num_threads() != _threads_left_by_us
    return changed or any(os.environ.get(name) for name in THREAD_VARIABLES)


def fit_threads(group: Group, *, may_raise: bool, pinned: bool = False) -> None:
    """Keep torch's threads within this rank's share of the cores, unless the user chose them.

    A rank that asked to be pinned wants its cores used, though torchrun has given it one thread.
    """
    global _threads_left_by_us
    if _user_chose_threads() and not (pinned and launchers.torchrun_chose_one_thread()):
        return
    current, cores = torch.get_num_threads(), topology.cores_of()
    cpus = sum(len(core.cpus) for core in cores)
    wanted = max(int(min(group.members[group.rank].cpus, cpus) * len(cores) / cpus), 1)
    if wanted < current or ((may_raise or pinned) and wanted > current):
        torch.set_num_threads(wanted)
        _threads_left_by_us = wanted
