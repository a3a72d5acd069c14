"""Each rank's length along a dimension, in arithmetic that keeps symbolic shapes symbolic."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tpcomm.communicator import Communicator, Sizes
from tpcomm.ops.library import define, ref_of, runs_directly


def gather_sizes(x: Tensor, dim: int, sizes: Sizes, comm: Communicator) -> list[int]:
    return [x.shape[dim]] * comm.size if sizes is None else _one_each(sizes, comm)


def scatter_sizes(x: Tensor, dim: int, sizes: Sizes, comm: Communicator) -> list[int]:
    if sizes is None:
        return [(x.shape[dim] + comm.size - 1 - rank) // comm.size for rank in range(comm.size)]
    return _one_each(sizes, comm)


def _one_each(sizes: Sequence[int], comm: Communicator) -> list[int]:
    if len(sizes) != comm.size:
        raise ValueError(f"sizes needs a length for each of {comm.size} ranks: {tuple(sizes)}")
    return list(sizes)


def resized(shape: Sequence[int], dim: int, length: int) -> list[int]:
    changed = list(shape)
    changed[dim] = length
    return changed


def exchange_sizes(x: Tensor, dim: int, comm: Communicator) -> list[int]:
    """Collective. Every rank's length along `dim`.

    A graph cannot take its shapes from the other ranks, so traced code makes the same exchange
    only to check that the lengths are equal.
    """
    if runs_directly():
        return _lengths(x.shape[dim], comm)
    _check_equal_op(x.detach(), dim, ref_of(comm))
    return [x.shape[dim]] * comm.size


def _lengths(length: int, comm: Communicator) -> list[int]:
    return comm.all_gather(torch.tensor([length], device="cpu")).tolist()


def _check_equal(x: Tensor, dim: int, comm: Communicator) -> Tensor:
    lengths = _lengths(x.shape[dim], comm)
    if len(set(lengths)) > 1:
        raise ValueError(f"the ranks' lengths are {lengths}: traced code must pass them as sizes=")
    return x.new_empty(0)


_check_equal_op = define(
    "check_equal_sizes(Tensor x, int dim, int[] comm) -> Tensor",
    _check_equal,
    lambda x, dim, ref: x.new_empty(0),
)
