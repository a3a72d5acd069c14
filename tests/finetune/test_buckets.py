import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tpcomm.finetune import GradientBuckets


def network():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(4))).double()
    model[2].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    return model


def loss_of(model, rank, seed):
    """Rank 1 leaves out the last layer."""
    x = torch.randn(3, 5, generator=torch.Generator().manual_seed(10 * seed + rank)).double()
    return model[: 3 if rank == 1 else 4](x).square().sum()


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_gradients_are_summed_whatever_each_rank_computes(ranks, backend):
    def body(comm):
        for bucket_bytes in (1, 300, 2**20):
            model, plain = network(), network()
            buckets = GradientBuckets(model.parameters(), bucket_bytes=bucket_bytes)
            for seed in (0, 2):
                buckets.zero()
                if comm.rank < 2:  # rank 2 has no data
                    loss_of(model, comm.rank, seed).backward()
                    buckets.backward(loss_of(model, comm.rank, seed + 1))
                buckets.wait()
                plain.zero_grad()
                sum(loss_of(plain, r, s) for r in (0, 1) for s in (seed, seed + 1)).backward()
                for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                    torch.testing.assert_close(ours.grad, theirs.grad)

    ranks.run(3, body, backend=backend)


def test_a_bucket_is_summed_while_backward_runs(ranks):
    def body(comm):
        first, last = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
        buckets, seen = GradientBuckets([first, last], bucket_bytes=1), []

        def look(_):
            comm.barrier()  # follows the calls that were started
            seen.append(float(last.grad))

        hidden = first * (1 + comm.rank)
        hidden.register_hook(look)
        buckets.backward((hidden * last).sum())
        buckets.wait()
        return seen

    assert ranks.run(2, body) == [[3.0]] * 2


def test_a_layer_used_twice_under_reentrant_checkpointing_is_right_or_refused(ranks):
    def twice(layer, rank):
        x = torch.full((2, 5), 1.0 + rank, dtype=torch.float64, requires_grad=True)
        for _ in range(2):
            x = checkpoint(layer, x, use_reentrant=True)
        return x.square().sum()

    def body(comm):
        layer, plain = network()[3], network()[3]
        (twice(plain, 0) + twice(plain, 1)).backward()
        buckets = GradientBuckets(layer.parameters())
        twice(layer, comm.rank).backward()
        buckets.wait()
        torch.testing.assert_close(layer.weight.grad, plain.weight.grad)
        buckets.zero()
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            buckets.backward(twice(layer, comm.rank))
        buckets.wait()

    ranks.run(2, body)


def test_misuse_is_refused(ranks):
    def body(comm):
        model = network()
        buckets = GradientBuckets(model.parameters())
        buckets.backward(loss_of(model, 0, 0))
        with pytest.raises(RuntimeError, match=r"call wait\(\)"):
            buckets.backward(loss_of(model, 0, 0))
        buckets.wait()
        model.zero_grad()
        with pytest.raises(RuntimeError, match="not zero_grad"):
            buckets.backward(loss_of(model, 0, 0))

    ranks.run(2, body)
