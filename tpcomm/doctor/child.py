"""Runs a task in a forked process that is killed if it goes quiet."""

import ctypes
import json
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from tpcomm.bootstrap.deadline import Deadline
from tpcomm.errors import CommTimeoutError, PeerLostError

Notes = dict[str, Any]
Tell = Callable[..., None]  # takes JSON values by keyword, and so renews the deadline
Task = Callable[[Tell], None]

# The kinds of failure, from the likeliest to be a cause to the likeliest to be an effect.
KINDS = ("wrong", "crashed", "refused", "error", "hung", "timed out", "lost a peer")

_PR_SET_PDEATHSIG = 1


class WrongResult(Exception):
    """A backend returned, but not with the right values."""


_KIND_OF = {
    WrongResult: "wrong",
    ValueError: "refused",
    CommTimeoutError: "timed out",
    PeerLostError: "lost a peer",
}


def attempt(task: Task, tell: Tell) -> None:
    """Run `task` here. A failure is told as `kind` and `error`."""
    try:
        task(tell)
    except Exception as error:
        tell(kind=_KIND_OF.get(type(error), "error"), error=str(error).strip() or repr(error))


def watch(task: Task, seconds: float, listen: Callable[[Notes], None]) -> Notes:
    """All that `task` told from a child, with later values replacing earlier ones.

    `listen` hears each note as it comes. The child may be silent for `seconds` at a time.
    """
    ours, theirs = Pipe(duplex=False)
    pid = os.fork()
    if pid == 0:
        _serve(task, theirs)
    theirs.close()
    notes: Notes = {}
    try:
        while ours.poll(seconds):
            if (note := json.loads(ours.recv_bytes())) is None:
                return notes
            notes.update(note)
            listen(note)
        return {"kind": "hung", "error": f"no answer in {seconds:g} s, so it was killed", **notes}
    except EOFError:
        pass
    finally:
        ours.close()
        code = _end(pid)
    how = f"exited with status {code}" if code >= 0 else f"crashed: {signal.strsignal(-code)}"
    return {"kind": "crashed", "error": f"the process {how}", **notes}


def _serve(task: Task, pipe: Connection) -> NoReturn:
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.dup2(2, 1)  # libraries log to stdout, which is the report's
        attempt(task, lambda **note: pipe.send_bytes(json.dumps(note).encode()))
        pipe.send_bytes(b"null")
    finally:
        os._exit(0)


def _end(pid: int) -> int:
    """Its exit code. A process stuck in a driver may outlast even SIGKILL."""
    os.kill(pid, signal.SIGKILL)
    for _ in Deadline(5).polls():
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
    return -signal.SIGKILL
