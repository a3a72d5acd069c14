"""Which indices of one dimension each rank holds."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tpcomm.sharding import checked_sizes, split_sizes


class Piece(NamedTuple):
    """`length` indices that begin at `start` in the whole tensor and at `local` in a shard."""

    start: int
    local: int
    length: int


@dataclass(frozen=True)
class Split:
    """Which indices of one dimension each rank holds. An index that several hold is shared.

    Args:
        length: That of the whole dimension.
        ranges: For each rank, the (start, stop) pairs that it holds, in turn.

    Raises:
        ValueError: An index is held by no rank, or twice by one.
    """

    length: int
    ranges: tuple[tuple[tuple[int, int], ...], ...]
    sizes: tuple[int, ...] = field(init=False, repr=False, compare=False)
    shared: tuple[tuple[int, int], ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        held = [span for spans in self.ranges for span in spans]
        if not self.ranges or not all(0 <= start <= stop <= self.length for start, stop in held):
            raise ValueError(f"{self.ranges} are not ranges in a length of {self.length}")
        shared = []
        for low, high in itertools.pairwise(sorted({0, self.length, *itertools.chain(*held)})):
            holders = [sum(a <= low < b for a, b in spans) for spans in self.ranges]
            if max(holders) != 1:
                raise ValueError(f"index {low} is held by no rank, or twice by one: {self.ranges}")
            if sum(holders) > 1:
                shared.append((low, high))
        sizes = tuple(sum(stop - start for start, stop in spans) for spans in self.ranges)
        object.__setattr__(self, "sizes", sizes)
        object.__setattr__(self, "shared", tuple(shared))

    @classmethod
    def of_sizes(cls, sizes: Sequence[int]) -> "Split":
        """Consecutive parts, with the lengths `sizes` in rank order."""
        cuts = [0, *itertools.accumulate(checked_sizes(sizes, len(sizes)))]
        return cls(cuts[-1], tuple((span,) for span in itertools.pairwise(cuts)))

    @classmethod
    def even(cls, length: int, ranks: int, unit: int = 1) -> "Split":
        """`length` in nearly equal parts for `ranks`, in whole `unit`s. The first get one more."""
        if unit < 1 or length % unit:
            raise ValueError(f"a length of {length} cannot be cut into units of {unit}")
        return cls.of_sizes([unit * size for size in split_sizes(length // unit, ranks)])

    @classmethod
    def merged(cls, *segments: "Split") -> "Split":
        """`segments` end to end, as in a QKV weight. A shard holds its part of each in turn."""
        offsets = [0, *itertools.accumulate(segment.length for segment in segments)]
        moved = [
            [[(at + start, at + stop) for start, stop in spans] for spans in segment.ranges]
            for at, segment in zip(offsets, segments, strict=False)
        ]
        ranges = tuple(tuple(itertools.chain(*spans)) for spans in zip(*moved, strict=True))
        return cls(offsets[-1], ranges)

    @property
    def consecutive(self) -> bool:
        """Whether joining the shards in rank order gives the whole."""
        held = [span for spans in self.ranges for span in spans if span[0] < span[1]]
        return not self.shared and held == sorted(held)

    def pieces(self, rank: int) -> list[Piece]:
        """All that `rank` holds."""
        pieces, local = [], 0
        for start, stop in self.ranges[rank]:
            pieces.append(Piece(start, local, stop - start))
            local += stop - start
        return pieces

    def owned(self, rank: int) -> list[Piece]:
        """What `rank` holds and no lower rank does. Over all ranks, that is each index once."""
        lower = sorted(span for spans in self.ranges[:rank] for span in spans)
        owned = []
        for start, local, length in self.pieces(rank):
            at, stop = start, start + length
            for low, high in [*lower, (stop, stop)]:
                if at < min(low, stop):
                    owned.append(Piece(at, local + at - start, min(low, stop) - at))
                at = max(at, high)
        return owned


@dataclass(frozen=True)
class HeadSplit:
    """Attention heads over ranks: query heads nearly equally, each with the KV head that it uses.

    Args:
        heads, kv_heads: How many query heads and KV heads the whole layer has.
        ranks: How many ranks share it.

    Raises:
        ValueError: `kv_heads` does not divide `heads`, or there are more ranks than heads.
    """

    heads: int
    kv_heads: int
    ranks: int

    def __post_init__(self) -> None:
        if self.kv_heads < 1 or self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot be grouped on {self.kv_heads} KV heads")
        if not 1 <= self.ranks <= self.heads:
            raise ValueError(
                f"{self.heads} attention heads cannot be split over {self.ranks} ranks: "
                f"use at most {self.heads}"
            )

    def query(self, head_dim: int = 1) -> Split:
        """The split of the query features, or with no `head_dim` of the heads themselves."""
        return Split.even(self.heads * head_dim, self.ranks, head_dim)

    def kv(self, head_dim: int = 1) -> Split:
        """The split of the keys or values, with `head_dim` features a head. Ranks may share one."""
        used = [self._kv_heads_used(rank) for rank in range(self.ranks)]
        ranges = tuple(((each[0] * head_dim, (each[-1] + 1) * head_dim),) for each in used)
        return Split(self.kv_heads * head_dim, ranges)

    def qkv(self, head_dim: int = 1) -> Split:
        """The split of merged queries, keys and values, with `head_dim` features a head."""
        return Split.merged(self.query(head_dim), self.kv(head_dim), self.kv(head_dim))

    def kv_index(self, rank: int) -> list[int]:
        """For each query head of `rank`, which of that rank's KV heads it uses."""
        used = self._kv_heads_used(rank)
        return [head - used[0] for head in used]

    def _kv_heads_used(self, rank: int) -> list[int]:
        sizes, group = split_sizes(self.heads, self.ranks), self.heads // self.kv_heads
        first = sum(sizes[:rank])
        return [head // group for head in range(first, first + sizes[rank])]
