"""Deadlines and Ctrl-C for calls to a torch store, which knows neither once its server stalls."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from tpcomm._C import running_seconds
from tpcomm.errors import CommTimeoutError

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.04
_STUCK_AFTER = 3.0  # seconds past the deadline, in which a task may still explain what it missed


class Deadline:
    """The deadline of one wait, which may span several polling loops.

    Time in which this process was stopped does not count. Nor does most of a time in which no
    thread polls, so a call that may block goes through `bounded`.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._start = running_seconds()
        self._cancelled = threading.Event()

    @property
    def left(self) -> float:
        return 0.0 if self._cancelled.is_set() else self._start + self.seconds - running_seconds()

    def cancel(self) -> None:
        self._cancelled.set()

    def polls(self, limit: float | None = None) -> Iterator[float]:
        """Yields the seconds waited, with growing pauses, until the deadline or else `limit`."""
        start = running_seconds()
        while True:
            waited = running_seconds() - start
            is_last = self.left <= 0 if limit is None else waited >= limit
            yield waited
            pause = min(max(waited / 8, _FIRST_PAUSE), _LONGEST_PAUSE)
            if is_last or self._cancelled.wait(pause):
                return


def bounded(task: Callable[[], T], deadline: Deadline, stuck: str) -> T:
    """`task()`, on a thread that is left behind if a store call blocks past the deadline."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(task())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="tpcomm-control", daemon=True)
    thread.start()
    try:
        limit = Deadline(max(deadline.left, 0) + _STUCK_AFTER)
        while thread.is_alive() and limit.left > 0:
            thread.join(_LONGEST_PAUSE)
    except BaseException:
        deadline.cancel()
        thread.join(0.2)
        raise
    if not outcome.done():
        deadline.cancel()
        raise CommTimeoutError(stuck)
    return outcome.result()
