"""Deadlines and Ctrl-C for calls to a torch store, which knows neither once its server stalls."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from tpcomm.errors import CommTimeoutError

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.04
_STUCK_AFTER = 3.0  # seconds past the deadline, in which a task may still explain what it missed


class Deadline:
    """The deadline of one wait, which may span several polling loops."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._start = time.monotonic()
        self._cancelled = threading.Event()

    @property
    def left(self) -> float:
        return 0.0 if self._cancelled.is_set() else self._start + self.seconds - time.monotonic()

    def cancel(self) -> None:
        self._cancelled.set()

    def polls(self, limit: float | None = None) -> Iterator[float]:
        """Yields the seconds waited, with growing pauses, until the deadline or else `limit`."""
        start = time.monotonic()
        while True:
            waited = time.monotonic() - start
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
        thread.join(min(max(deadline.left, 0) + _STUCK_AFTER, threading.TIMEOUT_MAX))
    except BaseException:
        deadline.cancel()
        thread.join(0.2)
        raise
    if not outcome.done():
        deadline.cancel()
        raise CommTimeoutError(stuck)
    return outcome.result()
