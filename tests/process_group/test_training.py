"""torch's own ways of training in parallel, on the backend, against one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

STEPS = 3
ROWS = 12


def fresh_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 7), nn.Linear(7, 3))


def batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(ROWS, 6, generator=generator), torch.randn(ROWS, 3, generator=generator)


def train(model, part=0, parts=1, backward=None, device="cpu"):
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.5, foreach=False)
    for step in range(STEPS):
        x, y = (each.chunk(parts)[part].to(device) for each in batch(step))
        if backward is None:
            mse_loss(model(x), y).backward()
        else:
            backward(x, y)
        optimizer.step()
        optimizer.zero_grad()
    return {
        name.removeprefix("module."): x.full_tensor() if hasattr(x, "full_tensor") else x
        for name, x in model.state_dict().items()
    }


@pytest.fixture(scope="module")
def expected():
    return train(fresh_model())


@pytest.mark.parametrize(
    "options", [{}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}]
)
def test_ddp(on_backend, expected, options):
    def body(rank):
        # Each rank starts from other weights, and DDP must spread those of rank 0.
        model = DistributedDataParallel(fresh_model(rank), bucket_cap_mb=1e-4, **options)
        return train(model, rank, 3)

    assert_close(on_backend(3, body), [expected] * 3)


@pytest.mark.gpu
def test_ddp_on_gpus(on_gpus, expected):
    def body(rank):
        model = DistributedDataParallel(fresh_model(rank).cuda(), bucket_cap_mb=1e-4)
        return {name: x.cpu() for name, x in train(model, rank, 2, device="cuda").items()}

    assert_close(on_gpus(2, body), [expected] * 2)


def test_ddp_with_a_communication_hook(on_backend, expected):
    def body(rank):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        model = DistributedDataParallel(fresh_model())
        model.register_comm_hook(None, allreduce_hook)
        return train(model, rank, 2)

    assert_close(on_backend(2, body), [expected] * 2)


def test_ddp_with_the_built_in_fp16_hook(on_backend, expected):
    def body(rank):
        model = DistributedDataParallel(fresh_model())
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        return train(model, rank, 2)

    assert_close(on_backend(2, body), [expected] * 2, atol=2e-3, rtol=0)


def test_compiled_ddp(on_backend, expected):
    def body(rank):
        model = DistributedDataParallel(fresh_model())
        compiled = torch.compile(model, backend="aot_eager")
        return train(model, rank, 2, lambda x, y: mse_loss(compiled(x), y).backward())

    assert_close(on_backend(2, body), [expected] * 2)


@pytest.mark.parametrize("case", ["changing divisor", "unused parameters", "sparse"])
def test_ddp_with_uneven_inputs_ends_as_on_gloo(on_backend, case):
    def trained(rank, group):
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Embedding(9, 6, sparse=case == "sparse"), fresh_model())
        finds_unused = case == "unused parameters"
        if finds_unused:
            plain.unused = nn.Parameter(torch.ones(2))
        model = DistributedDataParallel(
            plain, process_group=group, find_unused_parameters=finds_unused
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with model.join(divide_by_initial_world_size=case != "changing divisor"):
            for step in range(2 + 2 * rank):
                model(torch.tensor([step, rank + 4])).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        return plain.state_dict()

    def body(rank):
        assert_close(trained(rank, None), trained(rank, dist.new_group(backend="gloo")))

    on_backend(2, body)


def test_ddp_names_a_rank_that_has_left(on_backend):
    def body(rank):
        model = DistributedDataParallel(fresh_model())
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"PeerLostError.*rank 1"):
                train(model)

    on_backend(2, body)


def test_fsdp2(on_backend, expected):
    def body(rank):
        from torch.distributed.fsdp import fully_shard

        model, mesh = fresh_model(), dist.init_device_mesh("cpu", (3,))
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        return train(model, rank, 3)

    assert_close(on_backend(3, body), [expected] * 3)


def test_dtensor_tensor_parallelism_alone_and_under_fsdp2(on_backend, expected):
    def body(rank):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        mesh = dist.init_device_mesh("cpu", (2,))
        model = parallel.parallelize_module(fresh_model(), mesh, plan)
        alone = train(model)

        pending = model[:3](batch(0)[0])  # torch has not yet waited for its all-reduce
        dist.all_reduce(pending)
        assert_close(pending + 0, 2 * model[:3](batch(0)[0]))

        mesh = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
        model = parallel.parallelize_module(fresh_model(), mesh["tensor"], plan)
        return [alone, train(fully_shard(model, mesh=mesh["data"]))]

    assert_close(on_backend(2, body), [[expected] * 2] * 2)


@pytest.mark.parametrize("schedule_name", ["ScheduleGPipe", "Schedule1F1B"])
def test_pipelining(on_backend, expected, schedule_name):
    def body(rank):
        from torch.distributed import pipelining

        module = fresh_model()[[slice(0, 2), slice(2, 3), slice(3, 4)][rank]]
        stage = pipelining.PipelineStage(module, rank, 3, torch.device("cpu"))
        schedule = getattr(pipelining, schedule_name)(stage, 4, loss_fn=mse_loss)

        def backward(x, y):
            schedule.step(*[x] * (rank == 0), target=y if rank == 2 else None)

        return train(module, backward=backward)

    stages = on_backend(3, body)
    assert_close(stages[0] | stages[1] | stages[2], expected)
