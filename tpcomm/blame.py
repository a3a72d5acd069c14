"""Turns what is known of the other ranks into the error of a call that cannot finish.

Start-up, NCCL and the network transports each learn the ranks' statuses in their own way, and all
end here. Shared memory does the same natively, in the same words: see csrc/cpu/shm/failure.cpp.
"""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, Protocol

from tpcomm.errors import CommError, CommTimeoutError, MismatchError, PeerLostError

# A silent rank was asked and did not answer.
State = Literal["open", "silent", "dead", "closed", "interrupted", "failed"]

# By how much they explain, most first. The names are what travels between the ranks.
_KINDS = {k.__name__: k for k in (CommTimeoutError, MismatchError, CommError, PeerLostError)}
_LISTED_RANKS = 64


class Ranks(Protocol):
    """What an error needs of a `Group`, which imports this module."""

    rank: int
    timeout: float

    def describe(self, ranks: Iterable[int]) -> str: ...


class Failure(NamedTuple):
    """An error in a form that JSON carries."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        name = type(error).__name__
        return cls(name if name in _KINDS else CommError.__name__, str(error) or name)


class Status(NamedTuple):
    """Another rank, as seen from one call."""

    state: State = "open"
    absent: bool = False  # the call needs this rank, which is not known to have made it
    last_call: str = ""  # if known
    call: str = ""  # what it made as this call, if known
    differs: bool = False  # whether that is another call
    failure: Failure | None = None  # why it failed, unless it only followed another rank


def blame(
    ranks: Ranks,
    call: str,
    statuses: Mapping[int, Status],
    cause: CommError | None = None,
    timeout: float | None = None,
) -> CommError | None:
    """The error of a call, naming the ranks at fault; None if it may yet finish.

    Args:
        ranks: The communicator's members.
        call: This rank's call, as errors show it.
        statuses: Those of the other ranks, as far as they are known.
        cause: What this rank itself has met, such as its deadline or a library's error.
        timeout: The call's, if it is not that of `ranks`.
    """
    head = f"{call} on {ranks.describe([ranks.rank])}"
    others = sorted(statuses.items())

    # A rank that is gone is the cause of the others' failures, so it is named first.
    gone = [(rank, status) for rank, status in others if status.state == "dead"] or [
        (rank, status)
        for rank, status in others
        if status.state == "interrupted" or (status.state == "closed" and status.absent)
    ]
    if gone:
        endings = "; ".join(_ending(ranks, *each) for each in gone[:_LISTED_RANKS])
        return PeerLostError(
            f"{head} cannot finish: {endings}. Look at that rank's output for the cause."
        )

    if any(status.differs for _, status in others):
        calls = {rank: status.call for rank, status in others if status.call}
        return mismatch(ranks, {**calls, ranks.rank: call})

    failures = [(ranks.rank, Failure.of(cause))] if cause else []
    failures += [(rank, status.failure) for rank, status in others if status.failure]
    if not failures:
        return None
    origin, (name, message) = min(failures, key=lambda each: list(_KINDS).index(each[1].kind))
    kind, absent = _KINDS[name], [(rank, status) for rank, status in others if status.absent]
    absences = [f"  {_absence(ranks, *each)}" for each in absent[:_LISTED_RANKS]]
    late = f"{head} timed out after {timeout or ranks.timeout:g} s"
    if kind is CommTimeoutError and absent:
        advice = "Find where that rank is stuck, or raise the timeout."
        return kind("\n".join([f"{late}:", *absences, advice]))
    if origin == ranks.rank:
        if kind is CommTimeoutError:
            return kind(
                f"{late}, though every rank had made the call: a device or a link is stuck, or the "
                "calls differ, which check=True would show"
            )
        if kind is MismatchError:
            return kind(message)
        suspects = absences if kind is PeerLostError else []
        return kind("\n".join([f"{head} failed: {message}", *suspects]))
    # A failure that is the other rank's own affair is, to this one, the loss of that rank.
    return (PeerLostError if kind is CommError else kind)(
        f"{head} cannot finish, because {ranks.describe([origin])} gave up: {message}"
    )


def mismatch(ranks: Ranks, calls: Mapping[int, str]) -> MismatchError:
    """The error for ranks whose `calls` differ."""
    lines = [f"  {ranks.describe([rank])}: {calls[rank]}" for rank in sorted(calls)]
    advice = "Every rank must make the same calls in the same order."
    return MismatchError("\n".join(["the ranks made different calls:", *lines, advice]))


def failed_earlier(failure: CommError) -> CommError:
    """The error of every call after the one that raised `failure`."""
    return type(failure)(f"the communicator failed earlier: {failure}")


def _ending(ranks: Ranks, rank: int, status: Status) -> str:
    who, last = ranks.describe([rank]), status.last_call
    if status.state == "dead":
        return f"{who} died or exited"
    if status.state == "interrupted":
        return f"{who} was interrupted" + (f" in {last}" if last else "")
    return f"{who} closed its communicator or exited" + (f" after {last}" if last else "")


def _absence(ranks: Ranks, rank: int, status: Status) -> str:
    text = f"{ranks.describe([rank])} has not arrived"
    if status.state == "silent":
        return f"{text} and does not answer: it is stopped or dead, or its link is down"
    return f"{text}; its last call was {status.last_call}" if status.last_call else text
