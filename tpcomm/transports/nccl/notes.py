"""What NCCL ranks leave in the store for each other, since NCCL never says which rank is missing.

The store may be gone or stuck, so only a thread that can be abandoned calls these methods.
"""

import contextlib
import json
from collections.abc import Iterable
from typing import NamedTuple

from torch.distributed import DistError

from tpcomm.bootstrap.deadline import Deadline
from tpcomm.bootstrap.group import Group, add_record, read_records
from tpcomm.bootstrap.processes import is_running
from tpcomm.errors import CommError, CommTimeoutError, MismatchError, PeerLostError

# Failures that are about other ranks, and so are as true for the reader as for the writer.
_SHARED = {kind.__name__: kind for kind in (CommTimeoutError, MismatchError, PeerLostError)}

Calls = dict[str, int]  # how many calls a rank has made on each of its communicators


class Departure(NamedTuple):
    calls: Calls
    kind: str | None  # of its failure, or None if it is closing
    message: str


class Notes:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._posted: Calls = {}
        self._departures: dict[int, Departure] = {}
        self._store_ended = False

    def post_progress(self, calls: Calls) -> None:
        if calls != self._posted:
            self._posted = calls
            with contextlib.suppress(DistError):
                self._group.store.set(f"nccl/calls/{self._group.rank}", json.dumps(calls))

    def post_departure(self, calls: Calls, failure: CommError | None) -> None:
        departure = Departure(calls, type(failure).__name__ if failure else None, str(failure))
        with contextlib.suppress(DistError):
            add_record(self._group.store, "nccl/departures", [self._group.rank, *departure])

    def sign_off(self, seconds: float) -> None:
        """The store may end with the store rank, which gives the others a while to read it."""
        group = self._group
        with contextlib.suppress(DistError):
            add_record(group.store, "nccl/done", group.rank)
            for _ in Deadline(seconds).polls() if group.rank == group.store_rank else ():
                done = set(read_records(group.store, "nccl/done"))
                if all(rank in done or self._has_exited(rank) for rank in range(group.size)):
                    return

    def loss(self, name: str, number: int, peers: Iterable[int]) -> CommError | None:
        """Why call `number` on communicator `name`, which needs `peers`, can never finish."""
        describe = self._group.describe
        exited = [rank for rank in peers if self._has_exited(rank)]  # first: its note came before
        self._read_departures()
        if dead := [rank for rank in exited if rank not in self._departures]:
            return PeerLostError(f"{describe(dead)} died or exited")
        for rank, (_, kind, message) in self._departures.items():
            if kind in _SHARED:
                return _SHARED[kind](message)
            if kind is not None:
                return PeerLostError(f"{describe([rank])} failed: {message}")
        for rank in peers:
            if rank in self._departures:
                if self._departures[rank].calls.get(name, 0) < number:
                    return PeerLostError(f"{describe([rank])} closed without making this call")
            elif self._store_ended and rank == self._group.store_rank:
                return PeerLostError(f"{describe([rank])} died, exited or closed")
        return None

    def behind(self, name: str, number: int, peers: Iterable[int]) -> list[int]:
        """Those of `peers` that are not known to have made that call."""

        def calls(rank: int) -> Calls:
            if rank in self._departures:
                return self._departures[rank].calls
            with contextlib.suppress(DistError):
                if self._group.store.check([key := f"nccl/calls/{rank}"]):
                    return json.loads(self._group.store.get(key))
            return {}

        return [rank for rank in peers if calls(rank).get(name, 0) < number]

    def _read_departures(self) -> None:
        try:
            records = read_records(self._group.store, "nccl/departures")
            self._departures = {rank: Departure(*rest) for rank, *rest in records}
        except DistError:
            self._store_ended = True

    def _has_exited(self, rank: int) -> bool:
        member, own = self._group.members[rank], self._group.members[self._group.rank]
        return member.machine == own.machine and not is_running(member.pid)
