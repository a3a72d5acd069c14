"""`tpcomm generate`: stream text from a Llama that is split over the ranks."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, TextIO

import torch
import typer
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from tpcomm.agreement import on_first, together
from tpcomm.cli import options
from tpcomm.cli.job import run_job
from tpcomm.communicator import Communicator
from tpcomm.decode.sampling import check_sampling
from tpcomm.llama import Llama
from tpcomm.llama.generation import checked_prompts
from tpcomm.llama.text import Reply, decode, encode_chat
from tpcomm.nn.quantized_weight import QuantizedWeight
from tpcomm.startup import DEFAULT_TIMEOUT
from tpcomm.terminal import PlainConsole, printable

_DEFAULT_PROMPT = "Explain in two sentences why the sky is blue."
_CHARACTERS_PER_TOKEN = 256  # no token is longer, so more text than that cannot fit the context


def command(
    model: Annotated[
        str, typer.Option(metavar="NAME", help="A Hugging Face hub name, a folder or a GGUF file.")
    ] = options.DEFAULT_MODEL,
    gguf_file: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The GGUF file to read, in that hub model or folder."),
    ] = None,
    revision: options.Revision = None,
    prompt: Annotated[
        list[str] | None,
        typer.Option(
            help="Text to continue; - reads stdin. Repeat it for a batch. "
            "Without it: a sample question."
        ),
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send the prompt through the model's chat template.")
    ] = False,
    system: Annotated[
        str | None, typer.Option(help="The chat's system message. It implies --chat.")
    ] = None,
    interactive: Annotated[
        bool, typer.Option("--interactive", help="Hold a conversation: answer each line of stdin.")
    ] = False,
    stop: Annotated[
        list[str] | None,
        typer.Option(help="End a text before this string or special token. Repeatable."),
    ] = None,
    max_new_tokens: Annotated[
        int,
        typer.Option(min=1, metavar="N", help="Fewer if the model stops or its context is full."),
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
    dtype: options.DType = None,
    quantize: options.Quantize = None,
    ranks: options.Ranks = None,
    backend: options.Backend = "auto",
    rendezvous: options.Rendezvous = None,
    device: options.Device = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Stream text from a Llama that is split over the ranks.

    Of a batch, the first text streams, and the longest prompt decides when the
    context is full.

    A conversation ends with Ctrl-D. Each answer prefills all of it, less the
    oldest messages that no longer fit. While rank 0 waits for stdin, --timeout
    does not apply.

    Without --dtype, the model keeps the dtype of its stored weights.
    """
    from tpcomm.llama import files

    given, stops = prompt or [], stop or []
    opening = [] if system is None else [{"role": "system", "content": system}]
    sampling: dict[str, Any] = {
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "seed": seed,
    }

    def body(comm: Communicator) -> None:
        check_sampling(temperature, top_p, top_k)
        _check_texts(given, system, stops, interactive)
        console = PlainConsole(stderr=True, quiet=comm.rank != 0, soft_wrap=True)
        path = _find(model, revision, gguf_file, comm)
        config, tokenizer = files.read_config(path), files.read_tokenizer(path)
        limit = config.context_length * _CHARACTERS_PER_TOKEN
        texts = [_read_stdin(comm, limit) if each == "-" else each for each in given]
        has_template = tokenizer.chat_template is not None
        as_chat = chat or interactive or system is not None or (not texts and has_template)

        def encode(text: str) -> list[int]:
            if as_chat:
                return encode_chat(tokenizer, [*opening, {"role": "user", "content": text}])
            return tokenizer.encode(text, verbose=False)

        # The prompts are checked first, since loading the weights takes long.
        prompts = checked_prompts(list(map(encode, texts or [_DEFAULT_PROMPT])), 1, config)
        llama = _load(path, gguf_file or model, dtype, quantize, comm, console)
        generate = partial(llama.generate, **sampling, ignore_eos=ignore_eos)
        writer = _Writer(llama, tokenizer, generate, max_new_tokens, stops, console)
        if interactive:
            _converse(writer, opening, chain(texts, _user_lines(comm, console, limit)))
            return
        if not texts:
            console.print(
                "No prompt was given, so this answers a sample question. "
                "Give --prompt TEXT, --prompt - to read stdin, or --interactive."
            )
            if as_chat:
                console.print(f"> {_DEFAULT_PROMPT}")
        writer.write(prompts, echo=not as_chat)

    run_job(
        body, ranks=ranks, backend=backend, rendezvous=rendezvous, device=device, timeout=timeout
    )


class _AllStopped(Exception):
    """Ends `generate`. Every rank has the same tokens, so all raise it at the same step."""


@dataclass
class _Writer:
    """Continues prompts, and prints on rank 0."""

    llama: Llama
    tokenizer: Any
    generate: Callable[..., object]
    max_new_tokens: int
    stops: list[str]
    console: Console

    def write(self, prompts: list[list[int]], echo: bool) -> list[str]:
        """Collective. Gives each reply's text. The first streams, and the others follow it."""
        context = self.llama.config.context_length
        count = min(self.max_new_tokens, context - max(map(len, prompts)))
        replies = [Reply(self.tokenizer, self.stops, ids if echo else ()) for ids in prompts]
        times, counts = [time.perf_counter()], list[int]()

        def on_tokens(tokens: list[int | None]) -> None:
            times.append(time.perf_counter())
            running = [(r, t) for r, t in zip(replies, tokens, strict=True) if t is not None]
            counts.append(sum(not reply.stopped for reply, _ in running))
            for reply, token in running:
                reply.add(token)
            self._print(replies[0].take())
            if all(reply.stopped for reply, _ in running):
                raise _AllStopped

        for number, (ids, reply) in enumerate(zip(prompts, replies, strict=True), 1):
            if len(prompts) > 1:
                self.console.print(f"--- prompt {number}")
            self._print(decode(self.tokenizer, ids) if echo else "")
            try:
                if number == 1:
                    with contextlib.suppress(_AllStopped):
                        self.generate(prompts, count, on_tokens=on_tokens)
            finally:
                self._print(reply.take(is_last=True) + "\n")
        if len(counts) == count < self.max_new_tokens:
            self.console.print(f"Stopped: the model's context of {context} tokens is full.")
        self.console.print(_rates(sum(map(len, prompts)), counts, times))
        return [reply.text for reply in replies]

    def _print(self, text: str) -> None:
        if text and self.llama.comm.rank == 0:
            print(
                printable(text) if sys.stdout and sys.stdout.isatty() else text, end="", flush=True
            )


def _converse(writer: _Writer, opening: list[dict[str, str]], lines: Iterator[str]) -> None:
    """Collective. Answer each line. The oldest exchanges make room once the context is full."""
    context = writer.llama.config.context_length
    room = context - min(writer.max_new_tokens, context // 2)  # the rest is for the answer
    history: list[dict[str, str]] = []
    for line in lines:
        messages = [*history, {"role": "user", "content": line}]
        while len(ids := encode_chat(writer.tokenizer, opening + messages)) > room and messages[1:]:
            del messages[:2]
        if len(ids) >= context:
            writer.console.print(f"Not sent: its {len(ids)} tokens fill the context of {context}.")
            continue
        if len(messages) <= len(history):
            writer.console.print("The context is full, so the oldest messages are forgotten.")
        (answer,) = writer.write([ids], echo=False)
        history = [*messages, {"role": "assistant", "content": answer}]


def _user_lines(comm: Communicator, console: Console, limit: int) -> Iterator[str]:
    """Collective. The lines of rank 0's stdin that are not blank, however long the user takes."""
    console.print("Type a message and Enter. Ctrl-D ends the conversation.")
    while True:
        console.print("> ", end="")
        if not (line := on_first(comm, lambda: _typed(_stdin().readline, limit), patient=True)):
            console.print()
            return
        if line.strip():
            yield line.removesuffix("\n")


def _read_stdin(comm: Communicator, limit: int) -> str:
    """Collective. All of rank 0's stdin, less the newline at its end."""
    return on_first(comm, lambda: _typed(_stdin().read, limit), patient=True).removesuffix("\n")


def _stdin() -> TextIO:
    if sys.stdin is None:
        raise ValueError("stdin is closed, and --prompt - and --interactive read it")
    return sys.stdin


def _typed(read: Callable[[int], str], limit: int) -> str:
    if len(text := read(limit + 1)) > limit:
        raise ValueError(f"stdin has over {limit:,} characters, which cannot fit the context")
    text.encode()  # raises for bytes that are not UTF-8, which Python has let through
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def _check_texts(
    prompts: list[str], system: str | None, stops: list[str], interactive: bool
) -> None:
    for text in (*prompts, *stops, system or ""):
        text.encode()  # the tokenizer would call an argument that is not UTF-8 a wrong type
    if prompts.count("-") + interactive > 1:
        raise ValueError("stdin can be read once: give --prompt - once, and not with --interactive")
    if "" in stops:
        raise ValueError("--stop needs at least one character")


def _find(name: str, revision: str | None, gguf_file: str | None, comm: Communicator) -> Path:
    """Collective. Rank 0 downloads first, so that its progress bar shows the whole download."""
    from tpcomm.llama import files

    found: list[Path] = []

    def find() -> None:
        with files.bars_on_first(comm.rank):
            found.append(files.find_model(name, revision, gguf_file))

    on_first(comm, find, patient=True)
    together(comm, find if comm.rank else lambda: None, patient=True)
    return found[0]


def _load(
    path: Path,
    name: str,
    dtype: torch.dtype | None,
    quantize: str | None,
    comm: Communicator,
    console: Console,
) -> Llama:
    from tpcomm.llama import files

    columns = *Progress.get_default_columns()[:2], DownloadColumn(binary_units=True)
    bar = Progress(*columns, console=console, redirect_stdout=False)
    task = bar.add_task("Loading rank 0's shard")

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # only now, so that a checkpoint that is refused gives its error alone

    try:
        llama = Llama.from_pretrained(path, dtype, quantize=quantize, progress=advance, comm=comm)
    finally:
        if bar.live.is_started:
            bar.stop()
    comm.barrier()  # so that the prefill rate does not count another rank's loading
    ranks = "1 rank" if comm.size == 1 else f"{comm.size} ranks"
    formats = {
        each.format for each in llama.model.layers.parameters() if isinstance(each, QuantizedWeight)
    }
    kind = " and ".join(sorted(formats)) or str(llama.dtype).removeprefix("torch.")
    if quantize is None and (types := files.converted_types(path)):
        console.print(f"Its {', '.join(types)} tensors became int8: only Q8_0 and Q4_0 are kept.")
    console.print(f"{name} in {kind} on {ranks} ({comm.backend}, {comm.device.type})")
    return llama


def _rates(prompt_tokens: int, counts: list[int], times: list[float]) -> str:
    """`counts` has each step's tokens, and `times` the start and each step's end."""
    phases = [("prefill", prompt_tokens, times[1] - times[0])]  # which gives the first tokens
    if len(counts) > 1:
        phases.append(("decode", sum(counts[1:]), times[-1] - times[1]))
    return "; ".join(
        f"{name}: {count} tokens at {count / seconds:.1f} tokens/s"
        for name, count, seconds in phases
    )
