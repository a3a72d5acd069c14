"""The methods of a transformers model that would go wrong on shards, made collective."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from tpcomm.agreement import on_first
from tpcomm.checkpoint.lease import in_turn
from tpcomm.communicator import Communicator
from tpcomm.nn.guard.steps import guarding_steps
from tpcomm.nn.layout import layouts
from tpcomm.nn.quantized_weight import QuantizedWeight
from tpcomm.nn.replication import share_rng
from tpcomm.nn.sharded_layer import ShardedLayer
from tpcomm.nn.state.models import full_state_dict, gathered_state, require_whole
from tpcomm.nn.surgery import call_on_whole
from tpcomm.sharder.transformers.cache import GrowingCaches
from tpcomm.sharder.transformers.hooks import SharedSampling
from tpcomm.sharder.transformers.lean import lean_layers
from tpcomm.sharder.transformers.overriding import replaced
from tpcomm.sharder.transformers.private import (
    has_adapter,
    size_static_caches_lazily,
    wrap_module_init,
)
from tpcomm.sharder.trl import announced_head


def wrap_methods(model: Any, sampling: SharedSampling, fast: bool, comm: Communicator) -> None:
    """Replace the methods that need the whole model, on this instance."""
    size_static_caches_lazily(model)
    wrap_module_init(model, call_on_whole)
    model.initialize_weights = partial(_initialize, model.initialize_weights, comm)
    model.get_output_embeddings = partial(announced_head, model.get_output_embeddings)
    if hasattr(model, "should_save_on_this_rank"):
        model.should_save_on_this_rank = partial(_writes, model.should_save_on_this_rank, comm)
    model.num_parameters = partial(num_parameters, model)
    model.resize_token_embeddings = partial(_resize, model, model.resize_token_embeddings, comm)
    if hasattr(model, "generate"):
        model.generate = partial(_generate, model, model.generate, sampling, fast, comm)
    wrap_saving(model, _saved_state, comm)


def _saved_state(model: Any, device: str) -> dict[str, Tensor]:
    """Of a model with an adapter transformers saves only that, so its base may be quantised."""
    if not has_adapter(model):
        return full_state_dict(model, device=device)
    parameters = model.named_parameters(remove_duplicate=False)
    base = {name for name, each in parameters if isinstance(each, QuantizedWeight)}
    return gathered_state(model, lambda name: name not in base, device=device)


def wrap_saving(model: Any, gather: Callable[..., dict[str, Tensor]], comm: Communicator) -> None:
    """Make `save_pretrained` collective: rank 0 writes `gather(model, device=...)`."""
    vars(model)["save_pretrained"] = partial(_save, model, model.save_pretrained, gather, comm)


def num_parameters(
    model: Any, /, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    """transformers' method of this name, for the unsharded model."""
    records = layouts(model)
    tables = {each.weight for each in model.modules() if isinstance(each, nn.Embedding)}
    return sum(
        math.prod(records[name].shape)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad or not only_trainable
        if not (exclude_embeddings and parameter in tables)
    )


def _writes(usually: Callable[[bool], bool], comm: Communicator, is_main_process: bool) -> bool:
    """transformers lets only torch.distributed's rank 0 write, which may not hold this model."""
    return usually(is_main_process) or (is_main_process and comm.rank == 0)


def _initialize(initialize: Callable, comm: Communicator) -> None:
    share_rng(comm)
    initialize()


def _resize(model: Any, resize: Callable, comm: Communicator, /, *args: Any, **kwargs: Any) -> Any:
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    if any(isinstance(table, ShardedLayer) for table in tables):
        raise ValueError(
            "the vocabulary is split over the ranks: call resize_token_embeddings before "
            "tpcomm.parallelize, on a model from transformers' own from_pretrained"
        )
    share_rng(comm)  # the new rows are drawn
    return resize(*args, **kwargs)


def _generate(
    model: Any,
    generate: Callable,
    sampling: SharedSampling,
    fast: bool,
    comm: Communicator,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    configs = model.generation_config, kwargs.get("generation_config"), *args[1:2]
    limits = kwargs.get("max_time"), *(getattr(each, "max_time", None) for each in configs)
    if comm.size > 1 and any(limit is not None for limit in limits):
        raise ValueError("max_time would stop the ranks at different tokens: use max_new_tokens")
    with sampling.once(), _fast_steps(model, args, kwargs) if fast else nullcontext():
        return generate(*args, **kwargs)


@contextmanager
def _fast_steps(model: Any, args: tuple, kwargs: dict) -> Iterator[None]:
    """Collective. The fast path, for one call of `generate`. Nothing of it outlasts the block."""
    prepare = getattr(model, "prepare_inputs_for_generation", None)
    if prepare is None:  # its `generate` hands the work to a model inside it
        yield
        return

    @wraps(prepare)  # `generate` reads its signature
    def prepare_step(*given: Any, **named: Any) -> Any:
        inputs = prepare(*given, **named)
        caches.adopt(inputs.values())
        guard(inputs)
        return inputs

    with (
        guarding_steps(model, args, kwargs) as guard,
        closing(GrowingCaches()) as caches,
        lean_layers(model),
        replaced([(vars(model), "prepare_inputs_for_generation", prepare_step)]),
    ):
        yield


def _save(
    model: Any, save: Callable, gather: Callable, comm: Communicator, /, *args: Any, **kwargs: Any
) -> None:
    if kwargs.get("state_dict") is not None:  # the caller has gathered them
        require_whole(model, kwargs["state_dict"])
        save(*args, **kwargs)
        return
    kwargs["state_dict"] = gather(model, device="meta" if comm.rank else "cpu")

    def write() -> None:
        if not dist.is_initialized() or dist.get_world_size() == comm.size:
            return save(*args, **kwargs)
        # Each replica's first rank writes, and a save deletes the files of another.
        folder = Path(args[0] if args else kwargs["save_directory"])
        folder.mkdir(parents=True, exist_ok=True)
        with in_turn(folder / ".saving"):
            save(*args, **kwargs)

    on_first(comm, write, patient=True)
