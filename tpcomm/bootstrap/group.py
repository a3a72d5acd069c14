"""Ranks that have found each other, and the control channel between them."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.distributed import DistError, HashStore, PrefixStore, Store

from tpcomm.blame import Failure, Status, blame
from tpcomm.bootstrap import processes
from tpcomm.bootstrap.channel import Channel
from tpcomm.bootstrap.deadline import Deadline, bounded
from tpcomm.errors import CommError, CommTimeoutError, MismatchError, PeerLostError
from tpcomm.outcomes import results_of_all

_NAMED_RANKS = 8
_READ_SECONDS = 2.0


class Unusable(CommError):
    """These ranks cannot use something. All raise it at one step, so they can try another way."""


@dataclass(frozen=True)
class Member:
    host: str  # for messages
    machine: str  # equal for ranks that can share memory and see each other's /proc
    pid: int
    crowded: bool  # its machine runs more ranks of the job than they have cores
    job_rank: int = 0  # in the whole job; under mpirun, in MPI_COMM_WORLD
    boot_id: str = ""  # equal for ranks that share cores and GPUs, even across containers
    cpus: float = 1.0  # its share of the cores


def name_ranks(names: Sequence[str]) -> str:
    more = len(names) - _NAMED_RANKS
    return ", ".join(names[:_NAMED_RANKS]) + (f" and {more} more" if more > 0 else "")


def read_records(store: Store, key: str) -> list[Any]:
    """What `add_record` has put under `key`."""
    return [json.loads(line) for line in store.get(key).splitlines()] if store.check([key]) else []


def add_record(store: Store, key: str, record: Any) -> None:
    """Awaits no reply, so it does not fail if the server stops as soon as it has the record."""
    store.append(key, json.dumps(record) + "\n")  # type: ignore[attr-defined]


class Group:
    def __init__(
        self,
        channel: Channel,
        prefix: str,
        rank: int,
        members: Sequence[Member],
        timeout: float,
        address: str,
        store_rank: int = 0,
    ) -> None:
        """`store_rank` is the rank in whose process the store may live."""
        self.rank = rank
        self.size = len(members)
        self.members = tuple(members)
        self.job_ranks = tuple(member.job_rank for member in members)
        self.timeout = timeout
        self.address = address  # an IP of this rank that the others can reach
        self._channel: Channel | None = channel
        self._prefix = prefix
        self.store_rank = store_rank
        self._steps = itertools.count()

    @property
    def store(self) -> Store:
        """For a library's own start-up. Follow its use with an `exchange`, which the store's
        server is the last to leave."""
        return PrefixStore(f"{self._prefix}/store", self._open_channel().store)

    @property
    def store_address(self) -> tuple[str, int] | None:
        """Where another process of this host can reach the store, if we know."""
        channel = self._open_channel()
        return (channel.host, channel.port) if channel.host and channel.port else None

    def describe(self, ranks: Iterable[int]) -> str:
        return name_ranks([f"rank {rank} ({self.members[rank].host})" for rank in ranks])

    def exchange(self, stage: str, value: Any, timeout: float | None = None) -> list[Any]:
        """Every rank's JSON `value`. Collective; a timeout names `stage` and the missing ranks."""
        channel, key = self._open_channel(), f"{self._prefix}/{next(self._steps)}"
        if self.size == 1:
            return [json.loads(json.dumps(value))]
        deadline = Deadline(timeout or self.timeout)
        server = self.describe([self.store_rank]) if channel.ours else "the launcher's store"

        def task() -> list[Any]:
            add_record(channel.store, key, [self.rank, stage, value])
            channel.store.add(f"{key}/count", 1)
            records = self._collect(channel, key, stage, deadline)
            self._sign_off(channel, key, deadline)
            return sorted(records, key=lambda record: record[0])

        try:
            records = bounded(task, deadline, f"{stage}: {server} stopped answering")
        except DistError:
            raise PeerLostError(f"{stage}: {server} has exited or closed") from None
        if any(theirs != stage for _, theirs, _ in records):
            steps = [f"{self.describe([rank])} is at {theirs!r}" for rank, theirs, _ in records]
            raise MismatchError(f"the ranks are at different steps: {name_ranks(steps)}")
        return [value for _, _, value in records]

    def together(
        self, stage: str, task: Callable[[], Any], catch: type[CommError] = CommError
    ) -> list[Any]:
        """Collective. Each rank's JSON result of `task`, for ranks with no communicator yet.

        Raises:
            Unusable: On every rank, if the task raised `catch` on any. It names the first of those.
        """
        hosts = [member.host for member in self.members]
        return results_of_all(hosts, lambda own: self.exchange(stage, own), task, catch, Unusable)

    def _collect(self, channel: Channel, key: str, stage: str, deadline: Deadline) -> list[Any]:
        for waited in deadline.polls():
            if channel.store.add(f"{key}/count", 0) == self.size:
                break
            if waited > 0.02:
                self._check_peers(channel, key, stage)
        if missing := self._missing(records := read_records(channel.store, key)):
            statuses, late = dict.fromkeys(missing, Status(absent=True)), CommTimeoutError(stage)
            raise blame(self, stage, statuses, late, deadline.seconds) or late
        return records

    def _missing(self, records: list[Any]) -> list[int]:
        return sorted(set(range(self.size)) - {record[0] for record in records})

    def _exited(self) -> list[int]:
        """The ranks of this machine whose processes have ended."""
        machine = self.members[self.rank].machine
        return [
            rank
            for rank, member in enumerate(self.members)
            if member.machine == machine and not processes.is_running(member.pid)
        ]

    def _check_peers(self, channel: Channel, key: str, stage: str) -> None:
        """Raise if a rank that has yet to arrive never will."""
        lost = dict.fromkeys(self._exited(), Status("dead"))
        for rank, cause in read_records(channel.store, f"{self._prefix}/failed"):
            lost[rank] = Status("failed", failure=Failure(CommError.__name__, cause))
        missing = self._missing(read_records(channel.store, key)) if lost else []
        if error := blame(self, stage, {rank: lost[rank] for rank in missing if rank in lost}):
            raise error

    def _sign_off(self, channel: Channel, key: str, deadline: Deadline) -> None:
        """The store rank leaves last, so that it may close or exit straight away."""
        if self.rank != self.store_rank:
            add_record(channel.store, f"{key}/read", [self.rank])
        elif self._await_others(channel, f"{key}/read", deadline.polls(), self.size - 1):
            for used in (key, f"{key}/count", f"{key}/read"):
                channel.store.delete_key(used)

    def _await_others(self, channel: Channel, key: str, polls: Iterable[float], count: int) -> bool:
        for waited in polls:
            if len(records := read_records(channel.store, key)) >= count:
                return True
            if waited > 0.02 and set(self._missing(records)) <= {self.rank, *self._exited()}:
                break
            if waited > 5 * _READ_SECONDS:  # the next collective will name the straggler
                break
        return False

    def report_failure(self, error: BaseException) -> None:
        """Tell the ranks that wait in `exchange`, or soon will, why this one is not coming."""
        channel, key, deadline = self._open_channel(), f"{self._prefix}/failed", Deadline(0)

        def task() -> None:
            add_record(channel.store, key, [self.rank, str(error) or type(error).__name__])
            if self.rank == self.store_rank and not isinstance(error, KeyboardInterrupt):
                self._await_others(channel, key, deadline.polls(_READ_SECONDS), self.size)

        with contextlib.suppress(DistError, CommTimeoutError):
            bounded(task, deadline, "")

    def is_first(self, event: str) -> bool:
        """True for the first rank to ask about `event`, and for any that cannot find out."""
        try:
            return bounded(lambda: self.store.add(f"first/{event}", 1), Deadline(0), "") == 1
        except (DistError, CommError):
            return True

    def subgroup(self, ranks: Sequence[int]) -> "Group | None":
        """The group of `ranks`, in that order; None if they leave this rank out.

        Collective: every rank calls it, each with the ranks of its own subgroup.
        """
        ranks, parent = list(ranks), self._open_channel()
        prefix = f"{self._prefix}/{next(self._steps)}-{min(ranks, default=0)}"
        # A subgroup without the store rank must outlive it, so its first rank serves a new store.
        apart = parent.ours and len(ranks) > 1 and self.store_rank not in ranks
        channel = Channel.serve(self.address) if apart and self.rank == ranks[0] else None
        try:
            servers = self.exchange("split", channel and [self.address, channel.port])
            if self.rank not in ranks:
                return None
            if len(ranks) == 1:
                channel = Channel(HashStore())
            elif not apart:
                channel = parent.share()
            elif channel is None:
                channel = self._connect(ranks[0], *servers[ranks[0]])
            store_rank = ranks.index(self.store_rank) if self.store_rank in ranks else 0
            rank, members = ranks.index(self.rank), [self.members[each] for each in ranks]
            group = Group(channel, prefix, rank, members, self.timeout, self.address, store_rank)
            if apart:  # its server must not stop before the others have connected
                group.exchange("split", None)
            return group
        except BaseException:
            if channel is not None:
                channel.release()
            raise

    def _connect(self, rank: int, address: str, port: int) -> Channel:
        server = f"{self.describe([rank])} at {address}, port {port}"
        try:
            return bounded(
                lambda: Channel.connect(address, port),
                Deadline(self.timeout),
                f"split: {server} does not answer",
            )
        except OSError as error:
            raise PeerLostError(f"split: cannot reach {server}: {error}") from None

    def _open_channel(self) -> Channel:
        if self._channel is None:
            raise CommError("the communicator is closed")
        return self._channel

    def close(self) -> None:
        """Let go of the control channel. It ends with the last group that uses it."""
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.release()
