"""The picture of a run's losses."""

from pathlib import Path
from typing import Any


def plot_losses(history: list[dict[str, Any]], path: Path) -> None:
    """Draw the training and held-out losses of the logged steps, into the image `path`."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    steps, losses = ([each[key] for each in history] for key in ("step", "loss"))
    axes.plot(steps, losses, ".-" if len(steps) < 50 else "-", linewidth=1, label="training batch")
    held_out = [
        (each["step"] - earlier, each[key])
        for each in history
        for key, earlier in (("initial_eval_loss", 1), ("eval_loss", 0))
        if each.get(key) is not None
    ]
    if held_out:
        axes.plot(*zip(*held_out, strict=True), "o-", label="held out")
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
