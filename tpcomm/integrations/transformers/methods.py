"""The methods of a transformers model that would go wrong on shards, made collective."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tpcomm.communicator import Communicator
from tpcomm.nn.replication import share_rng
from tpcomm.nn.state_dict import full_state_dict, require_whole


def wrap_methods(model: Any, comm: Communicator) -> None:
    """Replace `generate` and `save_pretrained` on this instance."""
    if hasattr(model, "generate"):
        model.generate = partial(_generate, model, model.generate, comm)
    if hasattr(model, "save_pretrained"):
        model.save_pretrained = partial(_save, model, model.save_pretrained, comm)


def _generate(
    model: Any, generate: Callable, comm: Communicator, /, *args: Any, **kwargs: Any
) -> Any:
    """The logits are the same on all ranks, so with one random state they sample one text."""
    configs = model.generation_config, kwargs.get("generation_config"), *args[1:2]
    limits = kwargs.get("max_time"), *(getattr(each, "max_time", None) for each in configs)
    if comm.size > 1 and any(limit is not None for limit in limits):
        raise ValueError("max_time would stop the ranks at different tokens: use max_new_tokens")
    share_rng(comm)
    return generate(*args, **kwargs)


def _save(model: Any, save: Callable, comm: Communicator, /, *args: Any, **kwargs: Any) -> None:
    """Collective. Rank 0 writes the unsharded weights, where each rank would write its shards."""
    if kwargs.get("state_dict") is not None:  # the caller has gathered them
        require_whole(model, kwargs["state_dict"])
        save(*args, **kwargs)
        return
    kwargs["state_dict"] = full_state_dict(model, device="meta" if comm.rank else "cpu")
    saved = False
    try:
        if comm.rank == 0:
            save(*args, **kwargs)
        saved = True
    finally:
        saved = comm.all_gather_json(saved)[0]
    if not saved:
        raise OSError("rank 0 could not save the model, and has raised the cause")
