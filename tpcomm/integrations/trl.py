"""What TRL's trainers need beyond `Trainer`'s: they count processes while they are being built.

Their fused head is made right on shards in `sharder/trl.py`.
"""

import sys
from collections import deque
from typing import Any

from transformers import set_seed

from tpcomm.communicator import Communicator
from tpcomm.integrations.extending import Mixin, extend, require_names
from tpcomm.integrations.replicas import Replicas
from tpcomm.integrations.trl_configs import GIVEN_BATCH
from tpcomm.nn.layout import layouts, model_comm
from tpcomm.sharder.convert import parallelize
from tpcomm.sharder.trl import KERNEL, KERNEL_MODULE

# Those whose steps have been compared with one process's.
_TESTED = "SFTTrainer", "DPOTrainer", "KTOTrainer", "GRPOTrainer", "RLOOTrainer", "RewardTrainer"
_REFUSED = {
    "use_vllm": "vLLM would be sent the shards as whole weights",
    "use_transformers_continuous_batching": "its cache is laid out for whole attention layers",
    "cast_lm_head_to_fp32": "it replaces the head's forward with one for a whole weight",
}


def trl_class(trainer: Any) -> type | None:
    """The class of TRL's that `trainer` is, or most nearly derives from."""
    return next((kind for kind in type(trainer).__mro__ if _is_trls(kind)), None)


def _is_trls(kind: type) -> bool:
    return kind.__module__.startswith("trl.")


def check_trl_trainer(trainer: Any, kind: type) -> None:
    """Refuse a trainer of TRL's class `kind` that is not known to be right on shards."""
    if kind.__name__ not in _TESTED or not kind.__module__.startswith("trl.trainer."):
        raise ValueError(
            f"{kind.__module__}.{kind.__name__} has not been compared with one process on a "
            f"sharded model. TRL's {', '.join(_TESTED)} have."
        )
    require_names(sys.modules[KERNEL_MODULE], [KERNEL])
    for name, reason in _REFUSED.items():
        if getattr(trainer.args, name, False):
            raise ValueError(f"{name} cannot be used with a sharded model: {reason}")


def fit_trl_trainer(trainer: Any, kind: type, replicas: Replicas) -> None:
    """Collective. Redo for `replicas` what the trainer's constructor did for the job's ranks."""
    if _generates(trainer.args):
        extend(trainer, kind, _OneReward, ["_logs"])
        trainer._tpcomm_ranks = replicas.comm
        for name, log in trainer._logs.items():
            if isinstance(log, deque):
                trainer._logs[name] = deque(log, trainer.args.generation_batch_size)
    if getattr(trainer, "ref_model", None) is not None:
        _shard_reference(trainer, replicas.comm)
    if _generates(trainer.args):
        set_seed(trainer.args.seed + replicas.index)


def _generates(args: Any) -> bool:
    return hasattr(args, "generation_batch_size") and hasattr(args, "num_generations")


def fit_generation_batch(args: Any, replicas: Replicas) -> None:
    """Size the batch of completions for `replicas`, if `args` is a config of GRPO's or RLOO's.

    Raises:
        ValueError: A batch would not hold whole groups of completions, or whole steps, which one
            process refuses. Or it is not known which of its two sizes the config was given.
    """
    if not _generates(args):
        return
    steps, step_rows = args.steps_per_generation, args.per_device_train_batch_size * replicas.count
    if GIVEN_BATCH not in vars(args) and args.generation_batch_size != step_rows * steps:
        raise ValueError(
            f"this {type(args).__name__} has counted every rank as a process, and was built before "
            "tpcomm was imported, so its generation_batch_size cannot be put right: build it later"
        )
    if given := vars(args).get(GIVEN_BATCH):
        if given % step_rows:
            raise ValueError(
                f"generation_batch_size={given} must be a multiple of the {step_rows} rows that "
                f"the {replicas.count} replicas take at a time"
            )
        steps = given // step_rows
    batches = [("train", step_rows * steps, args.num_generations)]
    if args.eval_strategy != "no":
        group = args.num_generations_eval or args.num_generations
        batches.append(("eval", args.per_device_eval_batch_size * replicas.count, group))
    for stage, rows, group in batches:
        if rows % group:
            raise ValueError(
                f"a {stage} batch has {rows} completions, which are not whole groups of {group} "
                f"generations: the ranks that share a model count as one process, so raise "
                f"per_device_{stage}_batch_size"
            )
    args.steps_per_generation, args.generation_batch_size = steps, step_rows * steps


def _shard_reference(trainer: Any, comm: Communicator) -> None:
    """TRL loads the reference model whole. `sync_ref_model` then mixes it shard by shard."""
    reference = trainer.accelerator.unwrap_model(trainer.ref_model, keep_torch_compile=False)
    reference.to(comm.device)
    if not any(_splits(reference).values()):
        parallelize(reference, comm=comm)
    model_comm(reference, comm)
    if getattr(trainer.args, "sync_ref_model", False):
        if _splits(reference) != _splits(trainer.model):
            raise ValueError(
                "sync_ref_model needs a reference that is split as the model is: before "
                "tpcomm.prepare, call tpcomm.parallelize(trainer.ref_model, plan) with its plan"
            )


def _splits(model: Any) -> dict[str, Any]:
    return {name: each.split and (each.dim, each.split) for name, each in layouts(model).items()}


class _OneReward(Mixin):
    """A reward function runs on every rank, and one that asks a judge or a clock may disagree."""

    def _calculate_rewards(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._tpcomm_ranks.broadcast_(super()._calculate_rewards(*args, **kwargs))
