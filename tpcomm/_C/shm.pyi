from collections.abc import Sequence

from torch import Tensor

from tpcomm._C.calls import Call
from tpcomm.kernels import Weight
from tpcomm.sharding import Parts
from tpcomm.transports.base import Shortcuts

MAX_RANKS: int
STEPS_TO_WRAP: int

class Memory:
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Team:
    def __init__(
        self,
        rank: int,
        names: Sequence[str],
        timeout: float,
        crowded: bool,
        ticket: Sequence[int] | None,
        /,
    ) -> None: ...
    def ticket(self) -> tuple[int, int, int]: ...
    def allocate(self, like: Tensor, /) -> Memory: ...
    def barrier(self) -> None: ...
    def agree(self, call: Call, /) -> None: ...
    def all_reduce(self, src: Tensor, dst: Tensor, op: str, /) -> None: ...
    def broadcast(self, x: Tensor, root: int, /) -> None: ...
    def all_gather(self, src: Tensor, dst: Tensor, parts: Parts, /) -> None: ...
    def reduce_scatter(self, src: Tensor, dst: Tensor, parts: Parts, op: str, /) -> None: ...
    def all_to_all(
        self,
        src: Tensor,
        dst: Tensor,
        send_counts: Sequence[int],
        recv_counts: Sequence[int],
        call: Call | None,
        /,
    ) -> None: ...
    def send(self, x: Tensor, dst: int, tag: int, /) -> None: ...
    def recv(self, x: Tensor, src: int, tag: int, /) -> None: ...
    def linear_all_reduce(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        residual: Tensor | None,
        out: Tensor,
        threads: int,
        /,
    ) -> None: ...
    def all_reduce_add(
        self, partial: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor, /
    ) -> None: ...
    def all_reduce_rms_norm(
        self,
        x: Tensor,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        normed: Tensor,
        summed: Tensor,
        /,
    ) -> None: ...
    def fail(self, why: str, /) -> None: ...
    def wait_for_message(self, src: int, seconds: float, /) -> bool: ...
    def is_ahead(self, peer: int) -> bool:
        """Whether it has taken a step that this rank has not."""

    def has_left(self, peer: int) -> bool:
        """Whether it has closed, failed or died."""

    def require_open(self) -> None: ...
    def close(self) -> None: ...

def shortcuts(team: Team, /) -> Shortcuts: ...
