"""The differentiable all-to-all, from which expert and context parallelism are written."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tpcomm.communicator import Communicator, Sizes
from tpcomm.ops.library import CommRef, comm_from, define, ref_of, runs_directly
from tpcomm.ops.matmul import check_given
from tpcomm.ops.shapes import resized, scatter_sizes
from tpcomm.resolve import CommLike, resolve
from tpcomm.sharding import Parts, wrap_dim


def all_to_all(
    x: Tensor,
    split_dim: int = 0,
    concat_dim: int | None = None,
    *,
    send_sizes: Sizes = None,
    recv_sizes: Sizes = None,
    comm: CommLike = None,
) -> Tensor:
    """Send part r of `x` to rank r, and join the parts that arrive in rank order.

    Backward: the gradient goes back by the opposite all-to-all.

    Args:
        x: This rank's own tensor.
        split_dim: The dimension along which `x` is cut.
        concat_dim: The dimension along which the parts are joined; by default `split_dim`.
        send_sizes: The parts' lengths along `split_dim`; by default nearly equal. If the two
            dimensions differ, all ranks give the same lengths.
        recv_sizes: The length along `concat_dim` of each rank's part for this one; by default
            that of this rank's own part.
        comm: The communicator; by default the one from `init`.

    Returns:
        A new tensor.

    Raises:
        ValueError: A dimension is out of range, or the sizes do not fit `x` or the ranks.
    """
    comm = resolve(comm)
    check_given(x)
    directly = runs_directly(x)
    split_dim = wrap_dim(split_dim, x.ndim)
    concat_dim = split_dim if concat_dim is None else wrap_dim(concat_dim, x.ndim)
    sent = scatter_sizes(x, split_dim, send_sizes, comm)
    if recv_sizes is None:
        recv_sizes = [resized(x.shape, split_dim, sent[comm.rank])[concat_dim]] * comm.size
    if directly:
        return _exchange(x, split_dim, concat_dim, sent, recv_sizes, comm)
    return _all_to_all_op(x, split_dim, concat_dim, sent, list(recv_sizes), ref_of(comm))


def _exchange(
    x: Tensor,
    split_dim: int,
    concat_dim: int,
    send_sizes: Sequence[int],
    recv_sizes: Sequence[int],
    comm: Communicator,
) -> Tensor:
    if split_dim == concat_dim == 0:
        return comm.all_to_all(x, send_sizes=send_sizes, recv_sizes=recv_sizes)
    sent = Parts.of_whole(x.shape, split_dim, send_sizes, comm.size)
    received = Parts.of_part(
        sent.part_shape(comm.rank), concat_dim, recv_sizes, comm.rank, comm.size
    )
    packed = torch.cat([part.flatten() for part in x.split(list(sent.sizes), split_dim)])
    # Only the length along `concat_dim` is each rank's own.
    shared_sizes = () if split_dim == concat_dim else sent.sizes
    layout = Parts(tuple(resized(x.shape, concat_dim, -1)), split_dim, shared_sizes)
    arrived = comm._all_to_all(packed, sent.counts, received.counts, layout=layout)
    parts = enumerate(arrived.split(received.counts))
    return torch.cat([part.view(received.part_shape(rank)) for rank, part in parts], concat_dim)


def _fake(
    x: Tensor,
    split_dim: int,
    concat_dim: int,
    send_sizes: Sequence[int],
    recv_sizes: Sequence[int],
    ref: CommRef,
) -> Tensor:
    own_part = resized(x.shape, split_dim, send_sizes[ref[1]])
    return x.new_empty(resized(own_part, concat_dim, sum(recv_sizes)))


def _backward(ctx: Any, grad: Tensor) -> tuple:
    split_dim, concat_dim, sent, received, ref = ctx.options
    returned = all_to_all(
        grad, concat_dim, split_dim, send_sizes=received, recv_sizes=sent, comm=comm_from(ref)
    )
    return returned, None, None, None, None, None


_all_to_all_op = define(
    "all_to_all(Tensor x, int split_dim, int concat_dim, SymInt[] send_sizes, "
    "SymInt[] recv_sizes, int[] comm) -> Tensor",
    _exchange,
    _fake,
    _backward,
)
