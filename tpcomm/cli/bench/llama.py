"""`tpcomm bench llama`."""

from typing import Annotated

import torch
import typer

from tpcomm.bench import llama
from tpcomm.bench.report import Report
from tpcomm.cli import options
from tpcomm.cli.bench.output import Measure, Seconds, progress
from tpcomm.communicator import Communicator
from tpcomm.llama import Llama

_MAX_BATCH = 4096


def prepare(
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="A hub name or a folder.", show_default="that of generate"
        ),
    ] = None,
    revision: options.Revision = None,
    shape: Annotated[
        str | None,
        typer.Option(help=f"Random weights, in place of --model: {', '.join(llama.SHAPES)}."),
    ] = None,
    prompt_length: Annotated[
        list[int] | None, typer.Option(min=1, help="Time a prefill this long. Repeatable.")
    ] = None,
    context: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Time decoding after this many tokens. Repeatable."),
    ] = None,
    batch: Annotated[
        list[int] | None, typer.Option(min=1, max=_MAX_BATCH, help="Repeatable. By default 1.")
    ] = None,
    peer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help=f"Repeatable. By default all: {', '.join(llama.BASELINES)}. Or none.",
        ),
    ] = None,
    rounds: Annotated[
        int, typer.Option(min=1, max=1000, help="Turns for each contender, of at least one call.")
    ] = 5,
    dtype: options.DType = None,
    quantize: options.Quantize = None,
    seconds: Seconds = 1.0,
) -> Measure:
    """Time a Llama: by default decoding after 32 tokens, and a prefill of 256.

    The peer `torch` is this model with torch.distributed's collectives,
    `transformers` is one process, `parallelize` is tpcomm.from_pretrained, and
    `transformers-tp` is transformers' own tensor parallelism. Each contender's
    logits must first match the plain forward pass. Times include choosing the
    token; transformers' models are timed between the tokens of `generate`.

    `streamed` is the unsharded weights and cache over the time of a step, and `of
    limit` compares that with plain reads of memory. `peak` is the most that a
    rank held before the peers loaded.
    """
    for unknown in set(peer or ()) - {*llama.BASELINES, "none"}:
        raise typer.BadParameter(f"{unknown!r} is not one of {', '.join(llama.BASELINES)}, none")
    if shape is not None and shape not in llama.SHAPES:
        raise typer.BadParameter(f"{shape!r} is not one of {', '.join(llama.SHAPES)}")
    if shape and (model or revision):
        raise typer.BadParameter("--shape takes the place of --model and --revision")
    if not (context or prompt_length):
        context, prompt_length = [32], [256]
    cases = [
        llama.Case(decodes, rows, length)
        for decodes, lengths in ((True, context), (False, prompt_length))
        for rows in sorted(set(batch or [1]))
        for length in sorted(set(lengths or ()))
    ]
    wanted = set(peer or llama.BASELINES) - {"none"}

    def measure(comm: Communicator) -> Report:
        if shape:
            name, folder = f"{shape} with random weights", None
            llama.check_cases(cases, llama.SHAPES[shape])
            config, wide = llama.SHAPES[shape], dtype or torch.bfloat16
            loaded = Llama.from_config(config, wide, quantize=quantize, comm=comm)
        else:
            from tpcomm.llama import files

            name = model or options.DEFAULT_MODEL
            with files.bars_on_first(comm.rank):
                folder = files.find_folder(name, revision)
            llama.check_cases(cases, files.read_config(folder))
            loaded = Llama.from_pretrained(folder, dtype, quantize=quantize, comm=comm)
        shown = progress(comm, cases, str)
        return llama.run(loaded, name, folder, cases, wanted, seconds, rounds, shown)

    return measure
