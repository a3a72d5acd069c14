"""Process groups and device meshes in place of a communicator."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tpcomm
from tests.launch.checks import values
from tests.ranks import free_port, run_fresh
from tpcomm import registry


def under_torch_distributed(size, body, backend="gloo"):
    place = f"tcp://127.0.0.1:{free_port()}"

    def on_rank(rank, _):
        dist.init_process_group(backend, init_method=place, rank=rank, world_size=size)
        result = body(rank)
        dist.barrier()
        return result

    return values(run_fresh(size, on_rank, env={"GLOO_SOCKET_IFNAME": "lo"}))


@pytest.mark.parametrize("backend", ["gloo", "tpcomm"])
def test_only_a_groups_own_ranks_take_part(backend):
    def body(rank):
        group = dist.new_group([1, 2])
        if rank == 0:
            with pytest.raises(ValueError, match="not a member"):
                tpcomm.init(group=group)
            return None
        with tpcomm.init(group=group, device="cpu") as comm:
            opened = len(registry._open)
            total = tpcomm.all_reduce(torch.tensor(10.0**rank), comm=group)
            assert len(registry._open) == opened
            return comm.rank, comm.size, comm.backend, total.item()

    assert under_torch_distributed(3, body, backend) == [
        None,
        (0, 2, "shm", 110),
        (1, 2, "shm", 110),
    ]


def test_each_dimension_of_a_mesh_gets_a_communicator_at_first_use_and_keeps_it():
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        x = torch.tensor([10.0**rank], requires_grad=True)
        sums = [tpcomm.all_reduce(x, comm=mesh[name]).item() for name in ("tp", "dp", "tp")]
        tpcomm.all_reduce_grad(x, comm=mesh.get_group("tp")).backward(x.detach())
        layer = tpcomm.nn.ColumnParallelLinear(4, 6, comm=mesh["tp"])
        assert (len(registry._open), registry.default, layer.weight.shape) == (2, None, (3, 4))
        with pytest.raises(ValueError, match=r'this one has 2: pass a slice, such as mesh\["tp"\]'):
            tpcomm.all_reduce(x, comm=mesh)
        return *sums, x.grad.item()

    assert under_torch_distributed(4, body) == [
        (11, 101, 11, 11),
        (11, 1010, 11, 11),
        (1100, 101, 1100, 1100),
        (1100, 1010, 1100, 1100),
    ]


def test_a_group_is_first_used_inside_a_whole_graph():
    def body(rank):
        mesh = init_device_mesh("cpu", (2,))
        alone = [dist.new_group([each]) for each in range(2)][rank]

        @torch.compile(fullgraph=True, backend="aot_eager")
        def doubled_sum(x, comm):
            return 2 * tpcomm.all_reduce(x, comm=comm)

        x = torch.tensor(10.0**rank)
        return [doubled_sum(x, comm).item() for comm in (dist.group.WORLD, alone, mesh)]

    assert under_torch_distributed(2, body) == [[22, 2, 22], [22, 20, 22]]


def test_anything_else_is_refused_by_name():
    with pytest.raises(TypeError, match="a ProcessGroup or a 1-D DeviceMesh, got str"):
        tpcomm.all_reduce(torch.ones(1), comm="tp")
    with pytest.raises(ValueError, match="group takes the place of rendezvous"):
        tpcomm.init(group="tp", rank=0)
