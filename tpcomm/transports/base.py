"""What a transport owes the communicator."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tpcomm.bootstrap.group import Group
from tpcomm.bootstrap.group import Unusable as Unusable
from tpcomm.errors import CommError, MismatchError
from tpcomm.sharding import Parts
from tpcomm.transports.fused import NOT_FUSED


class SharedGpu(Unusable, MismatchError):
    """Two ranks use one GPU, which NCCL does not allow."""


class Capabilities(NamedTuple):
    """What a transport can do. Code above the transports asks this, never a name or a class."""

    capturable: bool = False  # its calls can be recorded and replayed, as in a CUDA graph
    compares_calls: bool = False  # before they run; others may raise `MismatchError` later
    shares_memory: bool = False  # peers read and write the tensors of `empty` directly
    gathers_in_place: bool = False  # in `all_gather`, `src` may be this rank's part of `dst`


class Shortcuts:
    """The commonest blocking calls, in forms that skip the communicator's general path.

    Each gives None, having done nothing, for arguments that it does not take; the general path then
    converts or refuses them. Ranks may differ in the path that they take. This class takes none.
    """

    def all_reduce_(self, x: Tensor, op: str, /) -> Tensor | None:
        return None

    def all_reduce(self, x: Tensor, op: str, /) -> Tensor | None:
        return None

    def broadcast_(self, x: Tensor, root: int, /) -> Tensor | None:
        return None

    # These take the default parts along dimension 0.

    def all_gather(self, x: Tensor, out: Tensor | None, /) -> Tensor | None:
        return None

    def reduce_scatter(self, x: Tensor, op: str, out: Tensor | None, /) -> Tensor | None:
        return None

    def all_to_all(self, x: Tensor, out: Tensor | None, /) -> Tensor | None:
        return None


NO_SHORTCUTS = Shortcuts()


class Transport(ABC):
    """Moves contiguous, validated, non-complex tensors, which may be empty or on any alignment.

    One thread at a time makes collective calls. Beside it, one thread for each peer and direction
    may be in `send` or `recv`. Every wait ends by the group's timeout and answers Ctrl-C. After a
    failure or an interruption, every call raises at once.

    `src` and `dst` do not overlap, except that in `all_reduce` they may be the same memory.
    Integer `avg` truncates the exact mean toward zero. A NaN wins `min` and `max`. On bool, `sum`
    is or and `prod` is and. Ranks that make different calls get `MismatchError`.
    """

    name: str  # for people: `Communicator.backend`
    capabilities = Capabilities()
    shortcuts = NO_SHORTCUTS
    fused = NOT_FUSED

    def __init__(self, group: Group) -> None:
        self.group = group
        self.rank = group.rank
        self.size = group.size

    @abstractmethod
    def all_reduce(self, src: Tensor, dst: Tensor, op: str) -> None:
        """`dst` has the shape of `src`, and may be `src`."""

    @abstractmethod
    def broadcast(self, x: Tensor, root: int) -> None: ...

    @abstractmethod
    def all_gather(self, src: Tensor, dst: Tensor, parts: Parts) -> None:
        """Fill the memory of `dst` with each rank's `parts.counts[rank]` elements, in turn."""

    @abstractmethod
    def reduce_scatter(self, src: Tensor, dst: Tensor, parts: Parts, op: str) -> None:
        """The memory of `src` holds `parts.counts[rank]` elements for each rank, in turn."""

    @abstractmethod
    def all_to_all(
        self,
        src: Tensor,
        dst: Tensor,
        send_counts: Sequence[int],
        recv_counts: Sequence[int],
        layout: Parts | None = None,
    ) -> None:
        """The counts are elements for, and from, each rank.

        The ranks must agree on `layout`, if `src` is flattened, and else on a row of `src`.
        """

    @abstractmethod
    def send(self, x: Tensor, dst: int, tag: int = 0) -> None:
        """Messages arrive in order. Both ends must give one `tag`, as they must one shape."""

    @abstractmethod
    def recv(self, x: Tensor, src: int, tag: int = 0) -> None: ...

    @abstractmethod
    def barrier(self) -> None: ...

    @abstractmethod
    def split(self, group: Group | None, ranks: Sequence[int]) -> "Transport | None":
        """Collective. A transport for `group`, whose members are `ranks` here; None for None."""

    @abstractmethod
    def close(self) -> None:
        """Returns in bounded time whatever the peers do, and ends calls that are still waiting."""

    def wait_for_message(self, src: int, seconds: float) -> bool:
        """Whether a `recv` would not have to wait for `src`. It waits about `seconds` for that.

        It is true once that rank has begun a send, or once `recv` would raise, except that a rank
        which has closed merely sends nothing. It consumes nothing and fails nothing. Only the
        thread that would receive may call it. A GPU transport cannot tell, and says True.
        """
        return True

    def start_comparing(self) -> None:  # noqa: B027
        """For `check=True`: from now on no call runs before the ranks have compared it."""

    @abstractmethod
    def fail(self, error: CommError) -> None:
        """End it, from any thread. The caller raises `error`, as later calls will."""

    def abort(self) -> None:  # noqa: B027
        """For a GPU transport: end the calls on its streams, which `close` would let finish."""

    def new_stream(self, device: torch.device) -> "torch.cuda.Stream":
        """A stream for one queue of asynchronous calls."""
        return torch.cuda.Stream(device, priority=-1)

    def ranks_ahead(self) -> set[int]:
        """The ranks known to have begun a collective that this one has not."""
        return set()

    def ranks_gone(self) -> set[int]:
        """The ranks known to have closed, failed or died."""
        return set()

    def raise_if_failed(self) -> None:  # noqa: B027
        """Raise what has ended it. On a GPU that surfaces after the call has returned."""

    def was_aborted(self) -> bool:
        """Whether calls that have returned may have been cut short on the GPU. Never raises."""
        return False

    def watch(self) -> None:  # noqa: B027
        """For a GPU transport: after a replay that all ranks make, give its stream a deadline."""

    def synchronize(self) -> None:
        """Raise a failure. A GPU transport first waits for the current stream, by the deadline."""
        self.raise_if_failed()

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Collective. Memory that the peers can reach, where the transport has such a thing."""
        return torch.empty(shape, dtype=dtype, device=device)

    def coalesced(
        self,
        kind: str,
        srcs: Sequence[Tensor],
        dsts: Sequence[Tensor],
        op: str = "sum",
        scale: float | None = None,
        root: int = 0,
    ) -> bool:
        """Make independent collectives in one launch. False, on all ranks alike, if it did nothing.

        `kind` is all_reduce, reduce_scatter or all_gather, with equal parts, or reduce, which is an
        all-reduce that writes only on `root`. `scale` multiplies this rank's terms of a sum.
        """
        return False
