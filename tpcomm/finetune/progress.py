"""Shows a run's progress: a bar on a terminal, and a line now and then in a log."""

import math
import time
from typing import Any

from rich import progress
from rich.console import Console

_LOG_SECONDS = 10.0


class Progress:
    """A context manager, for a run of `steps` steps of which `done` are behind it."""

    def __init__(self, console: Console, done: int, steps: int) -> None:
        self._console, self._steps = console, steps
        self._last_line = -math.inf
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            auto_refresh=False,  # its thread would take the GIL from the step
            redirect_stdout=False,
            speed_estimate_period=600,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", completed=done, total=steps)

    def __enter__(self) -> "Progress":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def show(self, metrics: dict[str, Any]) -> None:
        """Show one step's metrics."""
        step, now = metrics["step"], time.monotonic()
        text = f"loss {metrics['loss']:.4f}, {metrics['tokens_per_s']:,.0f} tokens/s"
        self._bar.update(self._task, completed=step, description=text, refresh=True)
        if "initial_eval_loss" in metrics:
            self._console.print(
                f"Held-out loss before training: {metrics['initial_eval_loss']:.4f}"
            )
        due = step == self._steps or now - self._last_line >= _LOG_SECONDS
        if due and not self._console.is_terminal:
            self._console.print(f"Step {step}/{self._steps}: {text}")
            self._last_line = now
        if "eval_loss" in metrics:
            self._console.print(f"Held-out loss after step {step}: {metrics['eval_loss']:.4f}")
