"""`tpcomm bench train`."""

from collections.abc import Iterator
from typing import Annotated

import torch
import typer

from tpcomm.bench.report import Report
from tpcomm.cli import options
from tpcomm.cli.bench.output import Measure, Seconds, progress
from tpcomm.communicator import Communicator


def prepare(
    model: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="A hub name or a folder.", show_default="that of generate"
        ),
    ] = options.DEFAULT_MODEL,
    batch_size: Annotated[
        int, typer.Option(min=1, max=2**20, help="Sequences a step, over all ranks.")
    ] = 2,
    seq_len: Annotated[int, typer.Option(min=1, max=2**20, help="Tokens a sequence.")] = 128,
    tp: Annotated[
        int | None,
        typer.Option(
            min=1, show_default="a host's", help="Ranks that share a replica of the model."
        ),
    ] = None,
    dtype: options.TrainingDType = None,
    seconds: Seconds = 10.0,
) -> Measure:
    """Time a fine-tuning step and find its peak memory.

    A contender is timed only if its loss after one update agrees with tpcomm's.
    All must fit in memory together. A peak is what the process held before the
    first contender, plus this one's growth while it loads and takes two steps. On
    a GPU it counts tensors only.
    """
    from tpcomm.bench import train
    from tpcomm.finetune.settings import Settings

    kind = str(dtype or torch.float32).removeprefix("torch.")
    settings = Settings(batch_size=batch_size, seq_len=seq_len, dtype=kind)

    def measure(comm: Communicator) -> Report:
        def shown(contenders: list) -> Iterator:
            return progress(comm, contenders, lambda each: f"checking {each.name}")

        return train.run(comm, model, settings, tp, seconds, shown)

    return measure
