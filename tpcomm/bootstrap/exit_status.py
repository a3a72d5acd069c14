"""How this program is ending. Python shows its exit handlers neither the status nor the cause."""

import dis
import sys
import threading
from types import FrameType

_outermost: FrameType | None = None  # of the main thread; it keeps its last instruction


def watch() -> None:
    """Call it while the program still runs."""
    global _outermost
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        _outermost, frame = frame, frame.f_back


def has_crashed() -> bool:
    """Whether an uncaught exception other than `SystemExit` has ended the program."""
    return hasattr(sys, "last_value")


def has_run_to_its_end() -> bool:
    """Whether the program returned. After `sys.exit` it has not, whatever the status."""
    if _outermost is None:
        return False
    return dis.opname[_outermost.f_code.co_code[_outermost.f_lasti]].startswith("RETURN_")
