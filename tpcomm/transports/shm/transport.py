"""Shared memory between the ranks of one host. The protocol is in csrc/cpu/shm/team.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tpcomm._C import shm
from tpcomm.bootstrap.group import Group
from tpcomm.errors import CommError
from tpcomm.sharding import Parts
from tpcomm.transports.base import NO_SHORTCUTS, Capabilities, Transport, Unusable
from tpcomm.transports.calls import Call, all_to_all_call
from tpcomm.transports.shm.fused import ShmFused

_WHO_MAY_OPEN = (
    ". Ranks reach it through /proc/PID/fd, so they must run as one user, in processes that are "
    "dumpable: not setuid, and with no file capabilities"
)


class _Closed:
    """Takes the place of a closed team, whose memory goes when the last call in it returns."""

    def __getattr__(self, name: str) -> None:
        raise CommError("the communicator is closed")


def _join(group: Group) -> shm.Team:
    machine = group.members[0].machine
    if apart := [rank for rank, each in enumerate(group.members) if each.machine != machine]:
        raise ValueError(
            "the shm backend needs all ranks in one container of one host, but "
            f"{group.describe([0])} and {group.describe(apart[:1])} are apart; use the auto backend"
        )
    if group.size > shm.MAX_RANKS:
        raise ValueError(f"the shm backend takes at most {shm.MAX_RANKS} ranks, not {group.size}")
    names = [group.describe([rank]) for rank in range(group.size)]
    options = (group.rank, names, group.timeout, group.members[group.rank].crowded)
    teams = []

    def open_team(takes_part: bool, ticket: Any) -> Any:
        if not takes_part:
            return None
        try:
            teams.append(shm.Team(*options, ticket))
        except CommError as error:
            advice = _WHO_MAY_OPEN if "Permission" in str(error) else ""
            raise Unusable(f"{error}{advice}") from None
        return teams[0].ticket()

    is_first = group.rank == 0
    ticket = group.together("creating shared memory", lambda: open_team(is_first, None))[0]
    group.together("opening shared memory", lambda: open_team(not is_first, ticket))
    return teams[0]


class ShmTransport(Transport):
    name = "shm"
    capabilities = Capabilities(capturable=True, compares_calls=True, shares_memory=True)

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._team = _join(group)
        self.fused = ShmFused(self._team)
        self.shortcuts = shm.shortcuts(self._team)

    def all_reduce(self, src: Tensor, dst: Tensor, op: str) -> None:
        self._team.all_reduce(src, dst, op)

    def broadcast(self, x: Tensor, root: int) -> None:
        self._team.broadcast(x, root)

    def all_gather(self, src: Tensor, dst: Tensor, parts: Parts) -> None:
        self._team.all_gather(src, dst, parts)

    def reduce_scatter(self, src: Tensor, dst: Tensor, parts: Parts, op: str) -> None:
        self._team.reduce_scatter(src, dst, parts, op)

    def all_to_all(
        self,
        src: Tensor,
        dst: Tensor,
        send_counts: Sequence[int],
        recv_counts: Sequence[int],
        layout: Parts | None = None,
    ) -> None:
        call = layout and all_to_all_call(src, layout)
        self._team.all_to_all(src, dst, send_counts, recv_counts, call)

    def send(self, x: Tensor, dst: int, tag: int = 0) -> None:
        self._team.send(x, dst, tag)

    def recv(self, x: Tensor, src: int, tag: int = 0) -> None:
        self._team.recv(x, src, tag)

    def wait_for_message(self, src: int, seconds: float) -> bool:
        team = self._team
        return isinstance(team, _Closed) or team.wait_for_message(src, seconds)

    def barrier(self) -> None:
        self._team.barrier()

    def ranks_ahead(self) -> set[int]:
        team = self._team
        return set() if isinstance(team, _Closed) else set(filter(team.is_ahead, range(self.size)))

    def ranks_gone(self) -> set[int]:
        team = self._team
        return set() if isinstance(team, _Closed) else set(filter(team.has_left, range(self.size)))

    def agree(self, call: Call) -> None:
        """A barrier at which the ranks compare `call`."""
        self._team.agree(call)

    def fail(self, error: CommError) -> None:
        self._team.fail(str(error))

    def raise_if_failed(self) -> None:
        self._team.require_open()

    def split(self, group: Group | None, ranks: Sequence[int]) -> "ShmTransport | None":
        return None if group is None else ShmTransport(group)

    def close(self) -> None:
        if isinstance(self._team, shm.Team):
            self._team.close()
            self.shortcuts = NO_SHORTCUTS
            self._team = self.fused = _Closed()  # type: ignore[assignment]

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        like = torch.empty((), dtype=dtype, device="cpu").expand(tuple(shape))
        memory = self._team.allocate(torch.view_as_real(like) if dtype.is_complex else like)
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        return like.new_empty(0).set_(storage, 0, tuple(shape))  # type: ignore[call-overload]
