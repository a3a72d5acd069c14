"""`parallelize`: shards a model that was written for one process."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeVar

from torch import nn

from tpcomm.communicator import Communicator
from tpcomm.nn.guard.checks import protect
from tpcomm.nn.guard.dropout import has_dropout, keep_masks_equal
from tpcomm.nn.guard.enabled import unguarded
from tpcomm.nn.guard.misuse import install_hooks
from tpcomm.nn.guard.structure import require_same_model
from tpcomm.nn.layout import model_comm
from tpcomm.nn.replication import share_state
from tpcomm.resolve import CommLike
from tpcomm.sharder import diffusers
from tpcomm.sharder.first_call import BlockCheck, block_checks
from tpcomm.sharder.libraries import holds, is_instance
from tpcomm.sharder.library_hooks import watch_libraries
from tpcomm.sharder.plan import Sharding
from tpcomm.sharder.styles import Plan
from tpcomm.sharder.verify import verify_plan

Model = TypeVar("Model", bound=nn.Module)


class Planner(Protocol):
    """What a library's integration knows about a model that is, or holds, one of its models."""

    plan: Plan | None
    draws_randomly: bool  # in training, and without an `nn.Dropout`

    def check(self) -> str:
        """Collective. Raise if the plan is wrong. Returns why it could not be run, or ""."""

    def take_options(self, fused_loss: bool, sequence_parallel: bool, check: bool) -> None:
        """Collective. Raise unless these can serve the model; `adapt` then applies them."""

    def adapt(self) -> None:
        """Make the library's methods work on the sharded model."""


def parallelize(
    model: Model,
    plan: Plan | None = None,
    *,
    verify: Any = None,
    fused_loss: bool = False,
    sequence_parallel: bool = False,
    mlp_unit: int = 1,
    comm: CommLike = None,
) -> Model:
    """Collective. Shard `model` in place. Its modules and parameters stay the same objects.

    The weights are rank 0's, and for a model with dropout so is the random state from here on.

    Args:
        model: Any module, with or without peft's LoRA adapters. It may be on the meta device.
        plan: Maps patterns of module names to styles. Most transformers models need none.
        verify: Example inputs (a tensor, a tuple or a dict), or a function of the model that gives
            a tensor. The output and every gradient are compared before and after sharding. By
            default a transformers model is checked on random data, and another model block by
            block on its first call. False turns both off.
        fused_loss: A transformers model that is given labels takes its loss by
            `linear_cross_entropy`, and returns no logits.
        sequence_parallel: In a transformers decoder's layers, norms and residuals hold only this
            rank's share of the tokens. It is checked on random data, unless `verify` is False.
        mlp_unit: A transformers model's MLPs are cut between runs of this many features, where
            their width allows. `quantize_` needs 32.
        comm: The ranks that share the model.

    Returns:
        `model`.

    Raises:
        ValueError: The plan or an option does not fit the model, or changes its results. The
            message names the module, and the model is as it was.
    """
    comm = model_comm(model, comm)
    if plan is not None and not isinstance(plan, Mapping):
        raise TypeError(f"a plan maps name patterns to styles; it is not a {type(plan).__name__}")
    if type(mlp_unit) is not int or mlp_unit < 1:
        raise ValueError(f"mlp_unit must be a positive integer, not {mlp_unit!r}")
    require_same_model(model, comm)
    with _without_adapters(model, plan, comm) as (plain, plain_plan):
        planner = _shard(plain, plain_plan, verify, fused_loss, sequence_parallel, mlp_unit, comm)
    surely_draws = has_dropout(model) or (planner is not None and planner.draws_randomly)
    keep_masks_equal(model, comm, surely_draws)
    require_same_model(model, comm)
    protect(model, comm)
    watch_libraries()
    if comm.size > 1:
        install_hooks()
    return model


def _shard(
    model: nn.Module,
    plan: Plan | None,
    verify: Any,
    fused_loss: bool,
    sequence_parallel: bool,
    mlp_unit: int,
    comm: Communicator,
) -> Planner | None:
    planner = _find_planner(model, plan, mlp_unit, comm)
    plan = plan if planner is None else planner.plan
    if plan is None and is_instance(model, "diffusers.models.modeling_utils", "ModelMixin"):
        plan = diffusers.shipped_plan(model, comm)
    if plan is None:
        raise ValueError(
            "this model needs a plan: only transformers' models, and some of diffusers', bring one"
        )
    if planner is None and (fused_loss or sequence_parallel):
        raise ValueError(
            "fused_loss and sequence_parallel are for transformers' models: in your own, call "
            "tpcomm.linear_cross_entropy, and give the layers' styles sequence_parallel=True"
        )
    sharding, later = Sharding(model, plan, comm), {}
    with unguarded():
        if verify is None or verify is True:
            later = _check_unasked(model, sharding, planner, comm, required=verify is True)
        elif verify is not False:
            verify_plan(model, plan, verify, comm)
        if planner is not None and (fused_loss or sequence_parallel):
            planner.take_options(fused_loss, sequence_parallel, check=verify is not False)
    share_state(model, comm)
    sharding.apply()
    for module, check in later.items():
        check.attach(module)
    if planner is not None:
        planner.adapt()
    return planner


def _check_unasked(
    model: nn.Module,
    sharding: Sharding,
    planner: Planner | None,
    comm: Communicator,
    required: bool,
) -> dict[nn.Module, BlockCheck]:
    """Collective. Check what can be now. Returns the checks that wait for a module's inputs."""
    if comm.size == 1:  # nothing is split
        return {}
    obstacle = "tpcomm does not know its inputs" if planner is None else planner.check()
    if obstacle and required:
        raise ValueError(
            f"the plan for this {type(model).__name__} is unchecked ({obstacle}): "
            "pass example inputs as verify="
        )
    return block_checks(model, sharding.styles, comm) if obstacle else {}


def _find_planner(
    model: nn.Module, plan: Plan | None, mlp_unit: int, comm: Communicator
) -> Planner | None:
    """The planner of the library that `model`, or a model inside it, comes from."""
    if not holds(model, "transformers.modeling_utils", "PreTrainedModel"):
        return None
    from tpcomm.sharder.transformers.planner import TransformersPlanner

    return TransformersPlanner(model, plan, mlp_unit, comm)


def _without_adapters(
    model: nn.Module, plan: Plan | None, comm: Communicator
) -> AbstractContextManager[tuple[nn.Module, Plan | None]]:
    """The plain model and its plan. Afterwards the adapters go back on, and are sharded."""
    has_adapters = holds(model, "peft.tuners.tuners_utils", "BaseTunerLayer")
    if not (has_adapters or is_instance(model, "peft.peft_model", "PeftModel")):
        return nullcontext((model, plan))
    from tpcomm.sharder import peft

    return peft.without_adapters(model, plan, comm)
