from torch.testing import assert_close

from tpcomm.nn import layouts


def assert_same_grads(sharded, whole, rank, **tolerances):
    """Each rank's gradients are its shards of the unsharded model's."""
    records = layouts(sharded)
    expected = {
        name: None if p.grad is None else records[name].shard(p.grad, rank)
        for name, p in whole.named_parameters()
    }
    assert_close({name: p.grad for name, p in sharded.named_parameters()}, expected, **tolerances)
