"""The job that the ranks of a torch.distributed process group or device mesh make up."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tpcomm.bootstrap.job import Job
from tpcomm.bootstrap.rendezvous import GivenStore
from tpcomm.torch_private import store_of_group

TorchGroup = dist.ProcessGroup | DeviceMesh


def process_group_of(group: TorchGroup) -> dist.ProcessGroup:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"tpcomm takes one dimension of a device mesh, and this one has {group.ndim}: "
                'pass a slice, such as mesh["tp"]'
            )
        return group.get_group()
    if isinstance(group, dist.ProcessGroup):
        return group
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of the process group that it passed")
    raise TypeError(
        "expected a tpcomm.Communicator, a ProcessGroup or a 1-D DeviceMesh, "
        f"got {type(group).__name__}"
    )


def mesh_device_type(group: TorchGroup) -> str | None:
    return group.device_type if isinstance(group, DeviceMesh) else None


def job_of(group: dist.ProcessGroup) -> Job:
    # Groups with no rank in common can have one name, and then one store.
    first = min(dist.get_process_group_ranks(group))
    store = dist.PrefixStore(f"from rank {first}", store_of_group(group))
    return Job(GivenStore(store), group.rank(), group.size())


def device_type_of(group: dist.ProcessGroup) -> str:
    """cuda, if the group has a backend of its own for GPUs; gloo only copies to the host."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    return "cuda" if backends.get("cuda", "gloo") != "gloo" and torch.cuda.is_available() else "cpu"
