"""A whole fine-tuning run: checks, the loop, checkpoints and the export."""

import dataclasses
import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from tpcomm.agreement import on_first, together
from tpcomm.checkpoint import load, save
from tpcomm.checkpoint.loading import read_extra
from tpcomm.communicator import Communicator
from tpcomm.finetune import lora
from tpcomm.finetune.data import Dataset
from tpcomm.finetune.export import export
from tpcomm.finetune.folder import RunFolder, find_checkpoint, require_apart
from tpcomm.finetune.grid import Grid, default_tp, open_grid
from tpcomm.finetune.plot import plot_losses
from tpcomm.finetune.progress import Progress
from tpcomm.finetune.settings import Settings
from tpcomm.finetune.trainer import Trainer
from tpcomm.llama import files

_DEFAULT_SEQ_LEN = 256
_STATE_KEY, _STATE_VERSION = "tpcomm finetune", 1


@dataclass(frozen=True)
class Request:
    """The command's options. `settings` has only those fields of `Settings` that were given."""

    model: str
    data: Path
    out: Path
    settings: dict[str, Any] = field(default_factory=dict)
    revision: str | None = None
    eval_data: Path | None = None
    eval_every: int | None = None
    save_every: int | None = None
    resume: Path | None = None
    overwrite: bool = False
    tp: int | None = None
    micro_batch_size: int | None = None
    activation_checkpointing: bool = False


@dataclass
class State:
    """A checkpoint's `extra`, with the settings. `position` counts the sequences used so far."""

    step: int = 0
    position: int = 0
    data: str | None = None
    base_model: int | None = None


class Run:
    """Collective. The constructor checks all that it can before any weight is read."""

    def __init__(self, request: Request, world: Communicator, console: Console) -> None:
        self._request, self._world, self._console = request, world, console
        self._out = RunFolder(request.out)
        self._checkpoint = None if request.resume is None else find_checkpoint(request.resume)
        self._goes_on_here = (
            self._checkpoint is not None
            and self._checkpoint.resolve().parent == request.out.resolve()
        )
        self._settings, self.state = self._starting_point()
        self._source = files.find_folder(request.model, request.revision)
        self._config = files.read_config(self._source)
        on_first(world, self._check_folder)
        read = together(world, self._read_data)
        if others := [rank for rank, each in enumerate(read) if each != read[0]]:
            raise ValueError(f"ranks 0 and {others[0]} have different data, options or checkpoints")

    def train(self, should_stop: Callable[[], int] = lambda: 0) -> int:
        """Gives 0 once the model is written, or else the highest `should_stop()` of any rank."""
        request, world = self._request, self._world
        heads = self._config.num_attention_heads
        with open_grid(world, request.tp or default_tp(world.hosts, heads)) as grid:
            trainer = self._start(grid)
            stop = self._loop(trainer, grid, should_stop)
            on_first(world, self._plot)
            if not stop and grid.data.rank == 0:
                export(trainer.finish(), self._source, self._out.model, trainer.dtype)
            world.barrier()
        return stop

    def _loop(self, trainer: Trainer, grid: Grid, should_stop: Callable[[], int]) -> int:
        request, settings, state = self._request, self._settings, self.state
        first: dict[str, float] = {}
        if self._held_out is not None and state.step == 0:
            first["initial_eval_loss"] = self._evaluate(trainer, self._held_out)
        with Progress(self._console, state.step, self._steps) as progress:
            while state.step < self._steps:
                batch = self._data.shuffled(state.position, settings.batch_size, settings.seed)
                state.step += 1
                state.position += settings.batch_size
                metrics = {"step": state.step, **trainer.step(batch, settings.lr_at(state.step))}
                if self._held_out is not None and self._is_due(request.eval_every):
                    metrics["eval_loss"] = self._evaluate(trainer, self._held_out)
                metrics, first = metrics | first, {}
                if grid.world.rank == 0:
                    self._out.log(metrics)
                progress.show(metrics)
                stop = int(grid.world.all_reduce_(torch.tensor(should_stop()), "max"))
                if stop or (request.save_every != 0 and self._is_due(request.save_every)):
                    self._save(trainer, grid)
                if stop:
                    return stop
        return 0

    def _is_due(self, every: int | None) -> bool:
        return self.state.step == self._steps or bool(every and self.state.step % every == 0)

    def _evaluate(self, trainer: Trainer, data: Dataset) -> float:
        return trainer.evaluate(data.in_order(self._settings.batch_size))

    def _save(self, trainer: Trainer, grid: Grid) -> None:
        path = self._out.checkpoint(self.state.step)
        if grid.data.rank == 0:
            extra = {
                _STATE_KEY: _STATE_VERSION,
                "settings": vars(self._settings),
                **vars(self.state),
            }
            save(path, trainer.trained, trainer.optimizer, extra=extra)
        grid.world.barrier()
        self._console.print(f"Saved {path}")

    def _starting_point(self) -> tuple[Settings, State]:
        given = self._request.settings
        if self._checkpoint is None:
            return Settings(**given), State()
        extra = read_extra(self._checkpoint)
        if not isinstance(extra, dict) or extra.pop(_STATE_KEY, None) != _STATE_VERSION:
            raise ValueError(
                f"{self._checkpoint} was not written by this tpcomm's finetune command"
            )
        return Settings(**extra.pop("settings")).resumed_with(given), State(**extra)

    def _check_folder(self) -> None:
        request = self._request
        inputs = list(filter(None, [self._source, request.data, request.eval_data, request.resume]))
        if self._goes_on_here:
            require_apart(self._out.superseded(self.state.step), inputs)
        else:
            self._out.require_room(request.overwrite, inputs)

    def _read_data(self) -> list[Any]:
        """Settles the defaults that depend on the data. Gives what the ranks must agree on."""
        request, state, context = self._request, self.state, self._config.max_position_embeddings
        length = self._settings.seq_len or min(_DEFAULT_SEQ_LEN, context)
        if length > context:
            raise ValueError(f"--seq-len {length} does not fit the model's context of {context}")
        self._console.print(f"Reading {request.data}")
        options = files.read_tokenizer(self._source), length, self._config.vocab_size
        self._data = Dataset(request.data, *options)
        self._held_out = None if request.eval_data is None else Dataset(request.eval_data, *options)
        if state.data not in (None, self._data.text_digest):
            raise ValueError(f"{self._checkpoint} was trained on other data than {request.data}")
        state.data = self._data.text_digest
        self._steps = self._settings.steps or math.ceil(len(self._data) / self._settings.batch_size)
        if self._steps < state.step:
            raise ValueError(f"{self._checkpoint} is already past --steps {self._steps}")
        self._settings = dataclasses.replace(self._settings, seq_len=length, steps=self._steps)
        digests = [data.token_digest for data in (self._data, self._held_out) if data is not None]
        return [vars(self._settings), vars(state), digests]

    def _start(self, grid: Grid) -> Trainer:
        """The output folder changes only when nothing else can refuse the run."""
        request, settings, state = self._request, self._settings, self.state
        trainer = Trainer(
            self._source, settings, grid, request.micro_batch_size, request.activation_checkpointing
        )
        if settings.lora_rank:
            saved, state.base_model = state.base_model, lora.fingerprint(trainer.model)
            if saved not in (None, state.base_model):
                raise ValueError(f"{self._checkpoint} adapts another model than {request.model}")
        if self._checkpoint is not None:
            load(self._checkpoint, trainer.trained, trainer.optimizer)
        grid.world.barrier()
        on_first(grid.world, self._prepare_folder)
        self._console.print(
            f"{request.model} in {settings.dtype}, {grid.tensor.size} tensor-parallel x "
            f"{grid.data.size} data-parallel ranks "
            f"({grid.world.backend}, {grid.world.device.type})\n"
            f"{len(self._data)} sequences of up to {settings.seq_len} tokens, "
            f"{settings.batch_size} a step"
        )
        return trainer

    def _prepare_folder(self) -> None:
        if not self._goes_on_here:
            self._out.clear()
        elif aside := self._out.rewind(self.state.step):
            self._console.print(f"What came after step {self.state.step} is now in {aside}")

    def _plot(self) -> None:
        if importlib.util.find_spec("matplotlib") is None:
            self._console.print("No loss plot without matplotlib: pip install 'tpcomm[finetune]'")
        elif history := self._out.history():
            plot_losses(history, self._out.plot)
