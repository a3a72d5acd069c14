"""`parallelize`: shards a model that was written for one process."""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from torch import nn

from tpcomm.communicator import Communicator
from tpcomm.nn import guard
from tpcomm.nn.layout import model_comm
from tpcomm.nn.plan import Plan, Sharding
from tpcomm.nn.replication import share_rng, share_state
from tpcomm.resolve import CommLike

Model = TypeVar("Model", bound=nn.Module)


class Planner(Protocol):
    """What a library's integration knows about one of its models."""

    def plan(self) -> Plan: ...

    def adapt(self) -> None: ...


# The hook through which integrations, a layer above this one, supply plans. The package fills it.
planners: list[Callable[[nn.Module, Communicator], Planner]] = []


def parallelize(model: Model, plan: Plan | None = None, *, comm: CommLike = None) -> Model:
    """Collective. Shards `model` in place and returns it. Make its optimizer afterwards.

    `plan` maps patterns of module names to styles; transformers' decoder models need none. What
    cannot be sharded is refused by name before anything changes. The weights are rank 0's, and
    for a model with dropout so is the random state from here on.
    """
    comm = model_comm(model, comm)
    if plan is not None and not isinstance(plan, Mapping):
        raise TypeError(f"a plan maps name patterns to styles; it is not a {type(plan).__name__}")
    guard.require_same_model(model, comm)
    planner = None
    if plan is None:
        planner = planners[0](model, comm)
        plan = planner.plan()
    sharding = Sharding(model, plan, comm)
    share_state(model, comm)
    if any(isinstance(each, nn.modules.dropout._DropoutNd) and each.p for each in model.modules()):
        share_rng(comm)
    sharding.apply()
    if planner is not None:
        planner.adapt()
    guard.require_same_model(model, comm)
    guard.protect(model, comm)
    return model
