"""`tpcomm generate`: stream text from a Llama that is split over the ranks."""

import time
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from tpcomm.cli.job import run_job
from tpcomm.cli.options import Backend, Device, DType, Ranks, Rendezvous, Timeout
from tpcomm.communicator import Communicator
from tpcomm.llama import Llama
from tpcomm.llama.generation import checked_prompts
from tpcomm.llama.sampling import check_sampling
from tpcomm.startup import DEFAULT_TIMEOUT

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DEFAULT_PROMPT = "Explain in two sentences why the sky is blue."


def command(
    model: Annotated[
        str, typer.Option(metavar="NAME", help="A Hugging Face hub name, or a folder.")
    ] = DEFAULT_MODEL,
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit on the hub.")
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(help="Text to continue. Without it: a sample question.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send the prompt through the model's chat template.")
    ] = False,
    max_new_tokens: Annotated[
        int, typer.Option(min=1, help="Fewer if the model stops or its context is full.")
    ] = 128,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.0,
    top_p: Annotated[
        float | None, typer.Option(help="Sample from the fewest tokens with this probability.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many tokens.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on past the model's stop tokens.")
    ] = False,
    dtype: DType = None,
    ranks: Ranks = None,
    backend: Backend = "auto",
    rendezvous: Rendezvous = None,
    device: Device = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Stream text from a Llama that is split over the ranks."""
    from huggingface_hub.utils import disable_progress_bars

    from tpcomm.llama import files

    def body(comm: Communicator) -> None:
        check_sampling(temperature, top_p, top_k)
        console = Console(stderr=True, quiet=comm.rank != 0, markup=False, highlight=False)
        if comm.rank != 0:
            disable_progress_bars()
        folder = files.find_folder(model, revision)
        config = files.read_config(folder)
        tokenizer = files.read_tokenizer(folder)
        as_chat = chat or (prompt is None and tokenizer.chat_template is not None)
        ids = _encode(tokenizer, _DEFAULT_PROMPT if prompt is None else prompt, as_chat)
        checked_prompts([ids], 1, config)  # before the wait for the weights
        count = min(max_new_tokens, config.max_position_embeddings - len(ids))

        llama = _load(folder, model, dtype, comm, console)
        if prompt is None and as_chat:
            console.print(f"> {_DEFAULT_PROMPT}")
        from transformers import TextStreamer  # slow, so a bad model name does not wait for it

        streamer = TextStreamer(
            tokenizer, as_chat, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        times = [time.perf_counter()]

        def show(tokens: list[Any]) -> None:
            if comm.rank == 0:
                streamer.put(torch.tensor(tokens))

        def on_tokens(tokens: list[int | None]) -> None:
            times.append(time.perf_counter())
            show(tokens)

        try:
            show(ids)
            options = temperature, top_p, top_k, seed, ignore_eos
            text = llama.generate(ids, count, *options, on_tokens=on_tokens)
        finally:
            if comm.rank == 0:
                streamer.end()
        if count < max_new_tokens and len(text) == config.max_position_embeddings:
            console.print(f"Stopped: the model's context of {len(text)} tokens is full.")
        console.print(_rates(len(ids), times), soft_wrap=True)

    run_job(
        body, ranks=ranks, backend=backend, rendezvous=rendezvous, device=device, timeout=timeout
    )


def _encode(tokenizer: Any, prompt: str, as_chat: bool) -> list[int]:
    prompt.encode()  # the tokenizer would call an argument that is not UTF-8 a wrong type
    if as_chat:
        if tokenizer.chat_template is None:
            raise ValueError("this model has no chat template: leave out --chat")
        message = {"role": "user", "content": prompt}
        prompt = tokenizer.apply_chat_template(
            [message], add_generation_prompt=True, tokenize=False
        )
    return tokenizer.encode(prompt, add_special_tokens=not as_chat, verbose=False)


def _load(
    folder: Path, name: str, dtype: torch.dtype | None, comm: Communicator, console: Console
) -> Llama:
    columns = *Progress.get_default_columns()[:2], DownloadColumn(binary_units=True)
    bar = Progress(*columns, console=console, redirect_stdout=False)
    task = bar.add_task("Loading rank 0's shard")

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # only now, so that a checkpoint that is refused gives its error alone

    try:
        llama = Llama.from_pretrained(folder, dtype, progress=advance, comm=comm)
    finally:
        if bar.live.is_started:
            bar.stop()
    comm.barrier()  # so that the prefill rate does not count another rank's loading
    ranks = "1 rank" if comm.size == 1 else f"{comm.size} ranks"
    kind = str(llama.dtype).removeprefix("torch.")
    console.print(
        f"{name} in {kind} on {ranks} ({comm.backend}, {comm.device.type})", soft_wrap=True
    )
    return llama


def _rates(prompt_length: int, times: list[float]) -> str:
    """`times` holds the start, then when each token was chosen. Prefill gives the first."""
    phases = [("prefill", prompt_length, times[1] - times[0])]
    if len(times) > 2:
        phases.append(("decode", len(times) - 2, times[-1] - times[1]))
    return "; ".join(
        f"{name}: {count} tokens at {count / seconds:.1f} tokens/s"
        for name, count, seconds in phases
    )
