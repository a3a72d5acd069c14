"""Keeps the ranks' random states equal where numbers are drawn for unevenly split activations.

Ranks with more features draw more numbers. Their next dropout on a replicated tensor, or their next
shuffle, would then differ. So the row-parallel layer that ends such a stretch shares rank 0's state
again. In a model that is found to draw nothing, it only looks now and then.
"""

import math
import weakref

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from tpcomm.communicator import Communicator
from tpcomm.nn.replication import share_rng
from tpcomm.ops.library import define, ref_of, runs_directly

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_DROPOUTS += (nn.AlphaDropout, nn.FeatureAlphaDropout)  # type: ignore[assignment]
_PATIENCE = 1024  # stretches in a row that must leave the states equal
_NOW_AND_THEN = 64  # stretches from one look to the next, after that

# How many more stretches must compare the states. Below zero, every `_NOW_AND_THEN`th does.
_countdowns: weakref.WeakKeyDictionary[Communicator, float] = weakref.WeakKeyDictionary()


def has_dropout(model: nn.Module) -> bool:
    """Whether `model` holds one of torch's dropout layers, with a probability above 0."""
    return any(isinstance(module, _DROPOUTS) and module.p for module in model.modules())


def keep_masks_equal(model: nn.Module, comm: Communicator, surely_draws: bool = True) -> None:
    """Collective. Share the random state after uneven stretches; if `surely_draws`, now too."""
    if surely_draws:
        share_rng(comm)
    _countdowns[comm] = max(_countdowns.get(comm, 0), math.inf if surely_draws else _PATIENCE)
    for layer in map(vars, model.modules()):
        if "scatter_input" in layer and not layer["sequence_parallel"]:
            layer["_ends_uneven_stretch"] = len(set(layer["split"].sizes)) > 1


def restore_equal_rng(x: Tensor | None, comm: Communicator) -> None:
    """Collective. `share_rng` inside a forward, which may be compiled or captured.

    `x` is the activation that ends an uneven stretch. Without one, no call is ever skipped.
    """
    if is_compiling() or (x is None and not runs_directly()):
        _share_rng_op(None if x is None else x.detach(), ref_of(comm))
    else:  # selective checkpointing would skip an operator as it recomputes, and draw other masks
        _share_rng(x, comm)


def _share_rng(x: Tensor | None, comm: Communicator) -> Tensor:
    if comm.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return _nothing()
    left = _countdowns.get(comm, math.inf)
    differed = (x is None or left > 0 or left % _NOW_AND_THEN == 0) and share_rng(comm)
    if x is not None:
        _countdowns[comm] = max(left, _PATIENCE) if differed else left - 1
    return _nothing()


def _nothing(*_: object) -> Tensor:
    return torch.empty(0, device="cpu")  # which keeps the operator out of inductor's CUDA graphs


_share_rng_op = define("share_rng(Tensor? x, int[] comm) -> Tensor", _share_rng, _nothing)
