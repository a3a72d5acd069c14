"""Arranges a job's ranks as data-parallel replicas of a tensor-parallel model."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tpcomm.communicator import Communicator


class Grid(NamedTuple):
    """This rank's three communicators.

    Attributes:
        world: All ranks of the job.
        tensor: The ranks of this replica.
        data: The ranks that hold this shard, one in each replica.
    """

    world: Communicator
    tensor: Communicator
    data: Communicator

    def synchronize(self) -> None:
        """Collective. Return once every rank's calls on every communicator have succeeded.

        On a GPU a call fails after it has returned, and only its own communicator knows.

        Raises:
            CommError: A call failed, on this rank or on another.
        """
        for comm in (self.tensor, self.data, self.world):
            comm.synchronize()
        self.world.barrier()  # a rank whose call failed never gets here


def default_tp(hosts: Sequence[str], heads: int) -> int:
    """The most ranks that keep each replica on one host and give each rank one of `heads`."""
    common = math.gcd(*Counter(hosts).values())
    return max(size for size in range(1, min(common, heads) + 1) if common % size == 0)


def place_of(rank: int, hosts: Sequence[str], tp: int) -> tuple[int, int]:
    """The replica and the shard of `rank`. A host's ranks stay together in any launch order.

    Raises:
        ValueError: `tp` does not divide the number of ranks.
    """
    if len(hosts) % tp:
        raise ValueError(f"--tp {tp} does not divide the number of ranks, {len(hosts)}")
    order = sorted(range(len(hosts)), key=lambda each: hosts.index(hosts[each]))
    return divmod(order.index(rank), tp)


def new_grid(world: Communicator, tp: int) -> Grid:
    """Collective. Split `world` into replicas of `tp` ranks."""
    replica, shard = place_of(world.rank, world.hosts, tp)
    return Grid(world, world.split(replica, shard), world.split(shard, replica))


@contextmanager
def open_grid(world: Communicator, tp: int) -> Iterator[Grid]:
    """Collective. `new_grid`, closed when the block succeeds.

    After a failure the grid stays open, so that this rank can print the cause before its peers
    report it as lost.
    """
    grid = new_grid(world, tp)
    yield grid
    grid.tensor.close()
    grid.data.close()
