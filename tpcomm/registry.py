"""This process's open communicators: their handles, the default one, and their end."""

import atexit
import itertools
import logging
import os
from collections import defaultdict
from typing import Any, Literal, Protocol

from tpcomm._C import fail_at_exit
from tpcomm.bootstrap import exit_status
from tpcomm.errors import CommError

# For the calls in flight after `sys.exit`, whose status is unknown: it may well be a failure.
EXIT_GRACE_SECONDS = 3.0

Process = tuple[str, int]  # its machine and pid
# A member has left a communicator, or waits in a collective that this rank has not begun.
Whereabouts = Literal["gone", "ahead"] | None


class Registered(Protocol):
    """What the registry needs of a `Communicator`, which imports this module."""

    def _close(self, grace: float | None, *, raises: bool) -> None: ...

    def _disown(self) -> None: ...

    def _whereabouts(self) -> dict[Process, Whereabouts]: ...


default: Any = None  # the communicator of calls without `comm=`

_open: dict[int, Registered] = {}
_handles = itertools.count()
_inherited: list[Registered] = []


def add(comm: Registered) -> int:
    """Keep `comm` until it is removed, and close it at exit. Gives its handle."""
    exit_status.watch()
    handle = next(_handles)
    _open[handle] = comm
    return handle


def remove(handle: int) -> bool:
    """Whether the communicator was still there, and so is the caller's to close."""
    global default
    comm = _open.pop(handle, None)
    if comm is default:
        default = None
    return comm is not None


def from_handle(handle: int) -> Any:
    """The open communicator of that handle. Raises `CommError` if it is closed."""
    if handle not in _open:
        raise CommError("the communicator of this operation is closed")
    return _open[handle]


def processes_gone_on(comm: Registered) -> set[Process]:
    """The peers that will not come to a collective of `comm`'s, or of torch.distributed's.

    Such a peer waits in some communicator, or has left `comm` or all that it shares with this rank.
    """
    known = {each: each._whereabouts() for each in list(_open.values())}
    seen = defaultdict(set)
    for members in known.values():
        for process, where in members.items():
            seen[process].add(where)
    left = {process for process, where in known.get(comm, {}).items() if where == "gone"}
    return left | {each for each, places in seen.items() if "ahead" in places or places == {"gone"}}


def offer_default(comm: Registered) -> None:
    """Make `comm` the default unless one is open."""
    global default
    default = default or comm


@atexit.register
def _close_all() -> None:
    """Close what the program left open. A failure that nothing has raised fails the program."""
    crashed = exit_status.has_crashed()
    grace = 0 if crashed else None if exit_status.has_run_to_its_end() else EXIT_GRACE_SECONDS
    for comm in reversed(list(_open.values())):
        try:
            comm._close(grace, raises=not crashed)
        except (Exception, KeyboardInterrupt) as error:
            logging.getLogger("tpcomm").error(
                "tpcomm: at exit, %s: %s", type(error).__name__, error
            )
            fail_at_exit()
            grace = 0


def _disown_all() -> None:
    """A forked child must neither use nor close what belongs to its parent."""
    global default
    for comm in _open.values():
        comm._disown()
    _inherited.extend(_open.values())  # their destructors must not run here either
    _open.clear()
    default = None


os.register_at_fork(after_in_child=_disown_all)
