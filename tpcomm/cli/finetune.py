"""`tpcomm finetune`: train a Llama on a data file, with tensor and data parallelism."""

import contextlib
import signal
import sys
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from tpcomm.cli import options
from tpcomm.cli.job import run_job
from tpcomm.communicator import Communicator
from tpcomm.startup import DEFAULT_TIMEOUT
from tpcomm.terminal import PlainConsole, printable

_STOPPING = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


class _ProgressStream:
    """A stream whose failures are ignored, so that a run still saves once its terminal has gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _in(panel: str, text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **settings)


def _setting(text: str, default: str, **settings: Any) -> Any:
    """Left out, it is None, so that --resume can tell it from one that was given."""
    return _in("Training (--resume restores these)", text, show_default=default, **settings)


def command(
    model: options.Model,
    data: Annotated[
        Path,
        typer.Option(
            metavar="FILE", help="Text, JSON Lines, JSON, CSV, TSV or Parquet; or gzipped."
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the metrics, the checkpoints and the model."),
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Count the data, show what is learned from it, and stop."),
    ] = False,
    revision: options.Revision = None,
    eval_data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Held out: scored before and after.")
    ] = None,
    eval_every: Annotated[
        int | None, typer.Option(min=1, help="Also score it every so many steps.")
    ] = None,
    save_every: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="Steps between checkpoints; the last is saved too. 0: save none.",
            show_default="every 10 minutes, keeping the latest",
        ),
    ] = None,
    resume: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="A checkpoint, or a run's DIR for its latest. auto: go on in --out, or start.",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Delete an earlier run in DIR.")
    ] = False,
    dtype: options.TrainingDType = None,
    steps: Annotated[int | None, _setting("Optimizer steps in all.", "one pass", min=1)] = None,
    batch_size: Annotated[
        int | None, _setting("Sequences a step, over all ranks.", "8", min=1, max=2**20)
    ] = None,
    seq_len: Annotated[int | None, _setting("Tokens a sequence.", "256", min=1)] = None,
    lr: Annotated[float | None, _setting("Peak learning rate.", "2e-5; 2e-4 with LoRA")] = None,
    warmup_steps: Annotated[
        int | None, _setting("Steps up to the peak.", "5% of the steps", min=0)
    ] = None,
    weight_decay: Annotated[float | None, _setting("AdamW's, on matrices.", "0")] = None,
    max_grad_norm: Annotated[float | None, _setting("Clip to this norm. 0: never.", "1")] = None,
    seed: Annotated[
        int | None, _setting("For the data's order and LoRA's start.", "0", min=0, max=2**32 - 1)
    ] = None,
    lora_rank: Annotated[
        int | None, _setting("Train adapters of this rank. 0: all weights.", "0", min=0)
    ] = None,
    format: Annotated[
        str | None,
        _setting("text, json, csv or parquet.", "told from the file", metavar="NAME"),
    ] = None,
    columns: Annotated[
        str | None,
        _setting("Such as prompt=q,completion=a.", "the usual names", metavar="PAIRS"),
    ] = None,
    long_rows: Annotated[
        str | None,
        _setting("cut or split a conversation longer than --seq-len.", "cut", metavar="HOW"),
    ] = None,
    tp: Annotated[
        int | None,
        _in(
            "Memory and ranks",
            "Ranks that share a replica of the model.",
            min=1,
            metavar="N",
            show_default="a host's",
        ),
    ] = None,
    micro_batch_size: Annotated[
        int | None,
        _in(
            "Memory and ranks",
            "Sequences that a replica runs at once.",
            min=1,
            metavar="N",
            show_default="its share",
        ),
    ] = None,
    activation_checkpointing: Annotated[
        bool,
        typer.Option(
            "--activation-checkpointing",
            help="Save memory: run each layer again in backward.",
            rich_help_panel="Memory and ranks",
        ),
    ] = False,
    ranks: options.Ranks = None,
    backend: options.Backend = "auto",
    rendezvous: options.Rendezvous = None,
    device: options.Device = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Fine-tune a Llama on texts or conversations, and write a model that transformers can load."""
    if out is None and not dry_run:
        raise typer.BadParameter("it is needed, unless --dry-run is given", param_hint="--out")
    out = (out or Path()).expanduser()
    if resume == Path("auto") and not resume.exists():
        if overwrite:
            raise typer.BadParameter("it contradicts --resume auto", param_hint="--overwrite")
        resume = out

    from huggingface_hub.utils import disable_progress_bars
    from transformers import AutoTokenizer  # noqa: F401  (once, before the ranks are forked)

    from tpcomm.finetune.run import Request, Run

    settings = {
        "steps": steps,
        "batch_size": batch_size,
        "seq_len": seq_len,
        "lr": lr,
        "warmup_steps": warmup_steps,
        "weight_decay": weight_decay,
        "max_grad_norm": max_grad_norm,
        "dtype": dtype and str(dtype).removeprefix("torch."),
        "seed": seed,
        "lora_rank": lora_rank,
        "format": format,
        "columns": columns,
        "long_rows": long_rows,
    }
    request = Request(
        model=model,
        data=data.expanduser(),
        out=out,
        settings={name: value for name, value in settings.items() if value is not None},
        revision=revision,
        eval_data=eval_data and eval_data.expanduser(),
        eval_every=eval_every,
        save_every=save_every,
        resume=resume and resume.expanduser(),
        overwrite=overwrite,
        tp=tp,
        micro_batch_size=micro_batch_size,
        activation_checkpointing=activation_checkpointing,
        dry_run=dry_run,
    )

    def body(comm: Communicator) -> None:
        if eval_every and eval_data is None:
            raise ValueError("--eval-every needs --eval-data")
        if comm.rank != 0:
            disable_progress_bars()
        console = PlainConsole(
            file=_ProgressStream(sys.stderr), quiet=comm.rank != 0, soft_wrap=True
        )
        run, received = Run(request, comm, console), [0]
        if dry_run:
            if comm.rank == 0:
                print(printable(run.samples()))
            return
        for number in _STOPPING:
            if signal.getsignal(number) != signal.SIG_IGN:  # as nohup has SIGHUP
                signal.signal(number, lambda number, _: received.append(number))
        if stop := run.train(lambda: received[-1]):
            name = signal.Signals(stop).name
            console.print(
                f"Stopped by {name} after step {run.state.step}: go on with --resume {out}"
            )
            comm.barrier()  # a launcher may end every rank when the first one exits
            raise typer.Exit(128 + stop)
        if comm.rank == 0:
            print(printable(str(out / "model")))

    run_job(
        body, ranks=ranks, backend=backend, rendezvous=rendezvous, device=device, timeout=timeout
    )
