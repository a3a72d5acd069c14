"""The arithmetic of cutting a tensor into one part for each rank."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple


def split_sizes(length: int, parts: int) -> tuple[int, ...]:
    """Nearly equal sizes; the first ones get one more, as in `torch.tensor_split`."""
    base, extra = divmod(length, parts)
    return (base + 1,) * extra + (base,) * (parts - extra)


def checked_sizes(sizes: Sequence[int], parts: int, total: int | None = None) -> tuple[int, ...]:
    checked = tuple(map(operator.index, sizes))
    if len(checked) != parts or min(checked) < 0:
        raise ValueError(f"sizes needs a length of 0 or more for each of {parts} ranks: {checked}")
    if total is not None and sum(checked) != total:
        raise ValueError(f"sizes {checked} add up to {sum(checked)}, but the length is {total}")
    return checked


def wrap_dim(dim: int, ndim: int) -> int:
    dim = operator.index(dim)
    if not -ndim <= dim < ndim:
        raise ValueError(f"dim {dim} is out of range for a tensor of {ndim} dimensions")
    return dim % ndim


class Parts(NamedTuple):
    """A tensor of `shape` cut along `dim`, of which rank r has `sizes[r]`. Equal on all ranks."""

    shape: tuple[int, ...]
    dim: int
    sizes: tuple[int, ...]

    @classmethod
    def of_whole(
        cls, shape: Sequence[int], dim: int, sizes: Sequence[int] | None, size: int
    ) -> "Parts":
        dim = wrap_dim(dim, len(shape))
        if sizes is None:
            return cls(tuple(shape), dim, split_sizes(shape[dim], size))
        return cls(tuple(shape), dim, checked_sizes(sizes, size, shape[dim]))

    @classmethod
    def of_part(
        cls, shape: Sequence[int], dim: int, sizes: Sequence[int] | None, rank: int, size: int
    ) -> "Parts":
        dim = wrap_dim(dim, len(shape))
        sizes = (shape[dim],) * size if sizes is None else checked_sizes(sizes, size)
        if sizes[rank] != shape[dim]:
            raise ValueError(
                f"sizes gives rank {rank} a length of {sizes[rank]} along dim {dim}, "
                f"but its tensor has shape {tuple(shape)}"
            )
        return cls((*shape[:dim], sum(sizes), *shape[dim + 1 :]), dim, sizes)

    @property
    def counts(self) -> list[int]:
        """The number of elements in each part."""
        across = math.prod(self.shape[: self.dim]) * math.prod(self.shape[self.dim + 1 :])
        return [size * across for size in self.sizes]

    @property
    def consecutive(self) -> bool:
        """Whether the parts lie one after another in the whole tensor's memory."""
        return math.prod(self.shape[: self.dim]) <= 1

    def part_shape(self, rank: int) -> tuple[int, ...]:
        return (*self.shape[: self.dim], self.sizes[rank], *self.shape[self.dim + 1 :])
