"""What /proc says about other processes of this machine."""

import os
from pathlib import Path


def _read(pid: int, name: str) -> bytes:
    """Empty for a process that has gone, or that is not ours to inspect."""
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def _status(pid: int) -> list[bytes]:
    """The fields of `stat` after the program's name: the state, the parent, and so on."""
    return _read(pid, "stat").rpartition(b")")[2].split()


def is_running(pid: int) -> bool:
    return _status(pid)[:1] not in ([], [b"Z"], [b"X"])


def arguments(pid: int) -> list[bytes]:
    """The words of a process's command line, after the program."""
    return _read(pid, "cmdline").split(b"\0")[1:-1]


def ancestor_that_set(variable: str) -> int:
    """The nearest ancestor of this process that was itself started without `variable`."""
    pid, entry = os.getppid(), f"\0{variable}=".encode()
    while entry in b"\0" + _read(pid, "environ") and (status := _status(pid)):
        pid = int(status[1])
    return pid


def sees_own_namespace() -> bool:
    """Whether /proc numbers processes as this one does. Under `unshare --pid` it may not."""
    return os.readlink("/proc/self") == str(os.getpid())
