"""Support for other libraries. None of them is imported until it is in use."""

import os
from typing import Any, TypeVar

import torch

from tpcomm.integrations.trl_configs import watch_configs
from tpcomm.nn.state.stepping import prepare_optimizer
from tpcomm.resolve import CommLike, resolve
from tpcomm.sharder.libraries import is_instance
from tpcomm.sharder.styles import Plan

Tool = TypeVar("Tool")

watch_configs()


def from_pretrained(
    name_or_dir: str | os.PathLike[str],
    *,
    model_class: Any = None,
    quantize: str | None = None,
    plan: Plan | None = None,
    verify: Any = None,
    fused_loss: bool = False,
    sequence_parallel: bool = False,
    comm: CommLike = None,
    **keywords: Any,
) -> Any:
    """Collective. Load a transformers model, of which each rank reads only its own shard.

    For a rare conversion, such as cutting a fused weight apart, that conversion's tensors are read
    whole. It refuses pickled weights, quantised formats other than FP8, files that lack a layer's
    tensor, and weights that transformers changes after reading them, as for PiSSA.

    Args:
        name_or_dir: A hub name or a folder, with safetensors weights, a LoRA adapter, or both.
        model_class: Such as `AutoModel` or `BertModel`. By default, the one that the config names.
            A head that the files lack is drawn as transformers draws it, on rank 0.
        quantize: "int8" or "int4": see `quantize_`. The weights are quantised as they are read.
        plan, verify: As in `parallelize`. The check runs before any weight is read.
        fused_loss, sequence_parallel: Likewise.
        comm: The ranks that share the model.
        keywords: Those of transformers' `from_pretrained`, such as `dtype`, `revision` and
            `num_labels`, but for those that place, split or quantise the model.

    Returns:
        The parallelized model, in eval mode on the communicator's device.

    Raises:
        OSError: A file is missing, or cannot be downloaded.
        ValueError: The model cannot be split, or a tensor or a keyword is refused; it is named.
        MismatchError: The ranks have found different weights.
    """
    try:
        from tpcomm.integrations.transformers.loading import load_sharded
    except ModuleNotFoundError as error:
        raise ImportError(f"{error.name} is not installed: pip install 'tpcomm[llama]'") from error
    sharding = {"plan": plan, "verify": verify, "fused_loss": fused_loss}
    sharding["sequence_parallel"] = sequence_parallel
    return load_sharded(name_or_dir, model_class, quantize, sharding, keywords, resolve(comm))


def prepare(tool: Tool, *, comm: CommLike = None) -> Tool:
    """Collective over the job. Make a training tool work on a sharded model, in place.

    The ranks that share a model then act as one process, and those processes are data parallel.
    An optimizer that looks at whole tensors, such as Muon, then takes the unsharded model's steps.

    Args:
        tool: A transformers `Trainer` or a subclass of it, such as TRL's, before `train`; or an
            `Accelerator`, before its own `prepare`. For a trainer that uses the model while it is
            being built, also its `TrainingArguments`, before that. Or an `Optimizer`, once its
            model is sharded.
        comm: The ranks that share a model. By default, those of the tool's model, or else of this
            process's sharded models.

    Returns:
        `tool`.

    Raises:
        TypeError: It is none of these.
        ValueError: It is set up in a way that cannot work on shards, which the message names.
        NotImplementedError: The library's version lacks a method that tpcomm must replace.
    """
    given = None if comm is None else resolve(comm)
    if is_instance(tool, "transformers.trainer", "Trainer"):
        from tpcomm.integrations.transformers.trainer import prepare_trainer

        prepare_trainer(tool, given)
    elif is_instance(tool, "transformers.training_args", "TrainingArguments"):
        from tpcomm.integrations.transformers.trainer import prepare_arguments

        prepare_arguments(tool, given)
    elif is_instance(tool, "accelerate.accelerator", "Accelerator"):
        from tpcomm.integrations.accelerate import prepare_accelerator

        prepare_accelerator(tool, given)
    elif isinstance(tool, torch.optim.Optimizer):
        prepare_optimizer(tool)
    else:
        raise TypeError(
            f"prepare takes a Trainer, an Accelerator or an Optimizer, not a {type(tool).__name__}"
        )
    return tool
