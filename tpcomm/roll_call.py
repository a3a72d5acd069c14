"""Asks whether all ranks have come to a collective that some of them may never reach.

The ranks meet in the store, so a refusal leaves their communicator usable. A missing rank may be
slow, and is awaited until the timeout. It is given up on once it is seen to have gone on: it has
left, or it waits for the asking rank in another collective, of tpcomm's or of torch.distributed's.
"""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from tpcomm import registry
from tpcomm.bootstrap.deadline import Deadline, bounded
from tpcomm.communicator import Communicator
from tpcomm.errors import MismatchError
from tpcomm.torch_private import (
    collectives_begun,
    default_store,
    still_awaited,
    store_of_group,
)

_KEY = "tpcomm/roll-call"
_GRACE_SECONDS = 2.0  # for a rank that has only run ahead with an asynchronous call
_REPORT_SECONDS = 1.0

_reporting: set[Communicator] = set()


def roll_call(
    comm: Communicator, subject: str, remedy: str, group: dist.ProcessGroup | None = None
) -> None:
    """Return once all ranks of `comm`, or else of `group`, have called with the same `subject`.

    Raises:
        MismatchError: They have not and will not. It ends in `remedy`.
    """
    if group is None:
        store, rank = comm.group.store, comm.rank
        names = [_name((member.machine, member.pid)) for member in comm.group.members]
    else:
        store, rank = store_of_group(group), group.rank()
        names = list(map(_name, dist.get_process_group_ranks(group)))
    deadline = Deadline(comm.timeout)
    try:
        subjects = bounded(
            lambda: _meet(comm, store, rank, names, subject, deadline),
            deadline,
            f"{subject}: the store stopped answering",
        )
    except dist.DistError:  # the rank that served the store has left
        subjects = {}
    if len(subjects) < len(names):
        raise MismatchError(f"{subject} needs all ranks, and not all are doing it: {remedy}")
    if others := set(subjects.values()) - {subject}:
        raise MismatchError(f"this rank is {subject}, and another is {min(others)}: {remedy}")


def _meet(
    comm: Communicator,
    store: dist.Store,
    rank: int,
    names: list[str],
    subject: str,
    deadline: Deadline,
) -> dict[str, str]:
    """Each rank's subject, or none at all if this rank has withdrawn.

    The store holds [turn, subjects so far, subjects of the turn before]. The last rank to come ends
    the turn, and no further turn can end before every rank has seen that.
    """

    def update(change: Callable[[int, dict, dict], list | None]) -> list:
        text = store.compare_set(_KEY, "", "[0, {}, {}]").decode()
        while (wanted := change(*json.loads(text))) is not None:
            text = store.compare_set(_KEY, text, json.dumps(wanted)).decode()
        return json.loads(text)

    def arrive(now: int, present: dict, before: dict) -> list | None:
        if now != turn or own in present:
            return None
        present[own] = subject
        return [turn + 1, {}, present] if len(present) == len(names) else [turn, present, before]

    def withdraw(now: int, present: dict, before: dict) -> list | None:
        return [turn, present, before] if now == turn and present.pop(own, None) else None

    own, turn = str(rank), update(lambda *_: None)[0]
    for waited in deadline.polls():
        now, present, before = update(arrive)
        if now != turn:
            return before
        missing = (name for other, name in enumerate(names) if str(other) not in present)
        if waited > _GRACE_SECONDS and any(_has_gone_on(name, comm) for name in missing):
            break
    now, _, before = update(withdraw)
    return before if now != turn else {}


def _name(rank_or_process: Any) -> str:
    return f"tpcomm/progress/{rank_or_process}"


def _has_gone_on(name: str, comm: Communicator) -> bool:
    process, theirs = name, {}
    if dist.is_initialized() and default_store().check([name]):
        process, theirs = json.loads(default_store().get(name))
    behind = any(theirs.get(group, 0) > count for group, count in collectives_begun().items())
    return behind or process in map(_name, registry.processes_gone_on(comm))


def report_progress(comm: Communicator) -> None:
    """While `comm` is open, let a `roll_call` see this rank wait in torch.distributed.

    torch's backends tell a rank nothing of its peers. So a thread puts this rank's counts of
    collectives in torch's store, for as long as they stand still.
    """
    if comm in _reporting or comm.closed:
        return
    closing, member = threading.Event(), comm.group.members[comm.rank]
    process = _name((member.machine, member.pid))

    def report() -> None:
        earlier = awaited = reported = dict[str, int]()
        while not closing.wait(_REPORT_SECONDS):
            latest = collectives_begun()
            awaited = still_awaited(awaited) if latest == earlier else latest
            counts = awaited if latest == earlier else {}
            if counts != reported:
                with suppress(RuntimeError, ValueError):  # torch's group, or its store, has ended
                    for name in (process, _name(dist.get_rank())):
                        default_store().set(name, json.dumps([process, counts]))
                reported = counts
            earlier = latest

    def stop() -> None:
        _reporting.discard(comm)
        closing.set()
        thread.join(_REPORT_SECONDS)

    thread = threading.Thread(target=report, name="tpcomm progress", daemon=True)
    _reporting.add(comm)
    comm.before_close(stop)
    thread.start()
