"""The short path of plain tensors agrees with the communicator's general one."""

import pytest
import torch

from tests.values import assert_same_bits, inputs, reduced


def test_ranks_may_take_different_paths(nccl_ranks):
    def body(comm):
        tensors = inputs(2, (5, 3), torch.int32)
        total = reduced(tensors)

        def own():
            x = tensors[comm.rank].to(comm.device, copy=True)
            return x.T.contiguous().T if comm.rank else x

        assert (comm._dispatcher.shortcuts.all_reduce(own(), "sum") is None) == (comm.rank == 1)
        if comm.rank == 1:
            comm.all_reduce(own())
        assert_same_bits(comm.all_reduce(own()), total)
        assert_same_bits(comm.all_reduce_(own()), total)
        assert_same_bits(comm.broadcast_(own(), 1), tensors[1])
        assert_same_bits(comm.all_gather(own()), torch.cat(tensors))
        assert_same_bits(comm.reduce_scatter(own()), total.tensor_split(2)[comm.rank])

    nccl_ranks.run(2, body)


def test_autograd_sees_writes_and_bad_arguments_are_still_named(nccl_ranks):
    def body(comm):
        x, other = torch.ones(4, device=comm.device), torch.ones(4, device=comm.device)
        for write in (
            lambda: comm.all_reduce_(x),
            lambda: comm.broadcast_(x, 0),
            lambda: comm.all_gather(other, out=x),
            lambda: comm.reduce_scatter(other, out=x),
        ):
            loss = (torch.ones_like(x, requires_grad=True) * x).sum()
            write()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
        for out in (x[:3], x.int(), x.view(2, 2)):
            with pytest.raises(ValueError, match="out must be"):
                comm.all_gather(other, out=out)
        with pytest.raises(ValueError, match="root is 1"):
            comm.broadcast_(x, 1)

    nccl_ranks.run(1, body)
