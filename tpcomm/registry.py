"""This process's open communicators: their handles, the default one, and their end."""

import atexit
import itertools
import os
import sys
from contextlib import ExitStack
from typing import Any, Protocol

from tpcomm.errors import CommError


class Registered(Protocol):
    """What the registry needs of a `Communicator`, which imports this module."""

    def __exit__(self, error_type: type | None, *_: object) -> None: ...

    def _disown(self) -> None: ...


default: Any = None  # the communicator of calls without `comm=`

_open: dict[int, Registered] = {}
_handles = itertools.count()
_inherited: list[Registered] = []


def add(comm: Registered) -> int:
    """Keep `comm` until it is removed, and close it at exit. Gives its handle."""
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
    if handle not in _open:
        raise CommError("the communicator of this operation is closed")
    return _open[handle]


def offer_default(comm: Registered) -> None:
    """Make `comm` the default unless one is open."""
    global default
    default = default or comm


@atexit.register
def _close_all() -> None:
    with ExitStack() as closing:
        for comm in _open.values():
            closing.callback(comm.__exit__, getattr(sys, "last_type", None))


def _disown_all() -> None:
    """A forked child must neither use nor close what belongs to its parent."""
    global default
    for comm in _open.values():
        comm._disown()
    _inherited.extend(_open.values())  # their destructors must not run here either
    _open.clear()
    default = None


os.register_at_fork(after_in_child=_disown_all)
