"""Activation checkpointing that does not communicate twice."""

from typing import Any

from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts


def keep_collectives() -> tuple[Any, Any]:
    """A `context_fn` for torch's `checkpoint`: saves tpcomm's results and recomputes the rest.

    A checkpoint inside torch.compile needs it, since the compiler cannot repeat an ordered effect.
    """
    return create_selective_checkpoint_contexts(_policy)


def _policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    kept = operator.namespace == "tpcomm"
    return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE
