"""Arranges an accelerate job's processes as replicas of a tensor-parallel model."""

from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

from tpcomm import registry
from tpcomm.communicator import Communicator


class Replicas(NamedTuple):
    """This process's place in the job.

    Attributes:
        comm: The ranks that share this replica.
        index, count: This replica's number, and how many there are.
        group: The processes that hold this shard, one in each replica, in order. None if there is
            one replica.
    """

    comm: Communicator
    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]
    group: dist.ProcessGroup | None


def find_replicas(comm: Communicator) -> Replicas:
    """Collective over the job. The replicas, of which `comm` holds one.

    Raises:
        ValueError: The replicas differ in size, or the processes are ordered differently in each.
    """
    if not dist.is_initialized():
        return Replicas(comm, 0, 1, None)
    own = comm.all_gather_json(dist.get_rank())
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, tuple(own))
    replicas = sorted(set(everyones))
    shards = [list(each) for each in zip(*replicas, strict=False)]
    if len(set(map(len, replicas))) > 1 or any(each != sorted(each) for each in shards):
        raise ValueError(
            f"the models must be split alike, but the ranks that share them are {replicas}"
        )
    group = dist.new_subgroups_by_enumeration(shards)[0] if len(replicas) > 1 else None
    return Replicas(comm, replicas.index(tuple(own)), len(replicas), group)


def join_processes(comm: Communicator) -> None:
    """Collective over the job. Tell accelerate of the other ranks, if it has not found them.

    It has not on CPUs without `use_cpu=True`, nor under most launchers but torchrun. Each process
    would then take itself for the main one, and all would write the same files.
    """
    if PartialState().distributed_type != DistributedType.NO:
        return
    world = max(filter(None, (comm, registry.default)), key=lambda each: each.size)
    if not dist.is_initialized():
        if world.size == 1:
            return
        _start_process_group(world)
    on_gpu = comm.device.type == "cuda"
    hosts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(hosts, comm.hosts[comm.rank])
    for state in (PartialState(), AcceleratorState()):
        state.distributed_type = DistributedType.MULTI_GPU if on_gpu else DistributedType.MULTI_CPU
        state.backend = None  # accelerate then makes only calls that every backend takes
        state.num_processes, state.process_index = dist.get_world_size(), dist.get_rank()
        state.local_process_index = hosts[: dist.get_rank()].count(comm.hosts[comm.rank])


def _start_process_group(world: Communicator) -> None:
    timeout = timedelta(seconds=world.timeout)
    store = dist.PrefixStore("accelerate", world.group.store)
    dist.init_process_group(
        "tpcomm", store=store, rank=world.rank, world_size=world.size, timeout=timeout
    )
