"""Gives each rank its GPU and its share of the cores, from the hosts that the handshake found."""

import contextlib
import os

import torch

from tpcomm.bootstrap import host
from tpcomm.bootstrap.group import Group

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")

_threads_left_by_us = torch.get_num_threads()


def local_gpu(group: Group) -> torch.device:
    """Ranks that are each shown one GPU of their own, as Slurm can do, all get index 0."""
    boot_ids = [member.boot_id for member in group.members]
    local_rank = boot_ids[: group.rank].count(boot_ids[group.rank])
    return torch.device("cuda", local_rank % torch.cuda.device_count())


def pin_to_cores(rank: int, size: int) -> None:
    """Confine one of `size` local ranks to cores of its own, if there are enough to go round."""
    cores = host.physical_cores()
    if len(cores) < size:
        cores = [[cpu] for core in cores for cpu in core]
    own = cores[len(cores) * rank // size : len(cores) * (rank + 1) // size]
    cpus = [cpu for core in own for cpu in core]
    if len(cores) >= size and not (_user_chose_threads() and torch.get_num_threads() > len(cpus)):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cpus)


def _user_chose_threads() -> bool:
    changed = torch.get_num_threads() != _threads_left_by_us
    return changed or any(os.environ.get(name) for name in THREAD_VARIABLES)


def fit_threads(group: Group, *, may_raise: bool) -> None:
    """Keep torch's threads within this rank's share of the cores, unless the user chose them."""
    global _threads_left_by_us
    if _user_chose_threads():
        return
    current, cores = torch.get_num_threads(), host.physical_cores()
    share = group.members[group.rank].cpus * len(cores) / sum(map(len, cores))
    wanted = max(int(share), 1)
    if wanted < current or (may_raise and wanted > current):
        torch.set_num_threads(wanted)
        _threads_left_by_us = wanted
