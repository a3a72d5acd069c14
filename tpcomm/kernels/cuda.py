"""The GPU's kernels: tpcomm's own for decoding, on each GPU where they have passed their check."""

import threading

import torch
from torch import Tensor

from tpcomm._C import cuda as native
from tpcomm.bootstrap.deadline import Deadline, bounded
from tpcomm.bootstrap.group import Group
from tpcomm.errors import CommError
from tpcomm.kernels import fallback
from tpcomm.kernels.cuda_check import first_fault
from tpcomm.kernels.cuda_launcher import Launcher, is_capturing
from tpcomm.kernels.operands import HeadNorms, Heads, Norm, Weight
from tpcomm.switches import switched_on

FORMATS = frozenset(["dense"])
VARIABLE = "TPCOMM_CUDA_KERNELS"

_CHECK_SECONDS = 300.0  # the check also waits for what the program has queued on the GPU
_CHOICES = "torch's ops", "tpcomm's CUDA kernels"

# By a GPU's index, once it is settled: its launcher, or None if it runs the definitions.
_launchers: dict[int, Launcher | None] = {}
_settling = threading.Lock()


def linear(
    x: Tensor, weight: Weight, bias: Tensor | None, residual: Tensor | None
) -> Tensor | None:
    """`definitions.linear`, or None."""
    launcher = _launcher_for(x)
    return launcher.linear(x, weight, bias, residual) if launcher else None


def norm_linear(
    x: Tensor, norm: Norm, weight: Weight, bias: Tensor | None, gated: bool
) -> Tensor | None:
    """`definitions.norm_linear`, or None."""
    launcher = _launcher_for(x)
    return launcher.norm_linear(x, norm, weight, bias, gated) if launcher else None


def cached_attention(
    qkv: Tensor,
    rotary: Tensor,
    heads: Heads,
    cache: Tensor,
    positions: Tensor,
    norms: HeadNorms | None,
) -> Tensor | None:
    """`definitions.cached_attention`, or None."""
    launcher = _launcher_for(qkv)
    if launcher is None:
        return None
    return launcher.cached_attention(qkv, rotary, heads, cache, positions, norms)


def check_together(group: Group, device: torch.device) -> None:
    """Collective. Check the kernels on each rank's GPU, unless that has been done.

    If they fail anywhere, all ranks use the definitions from now on, and rank 0 warns.

    Args:
        group: The ranks.
        device: This rank's GPU, with its index.

    Raises:
        CommError: The GPU failed or hung during the check, which leaves nothing to fall back on.
    """
    problems = group.exchange("CUDA kernels' self-check", _settle(device))
    if obstacle := fallback.first_obstacle(group, problems):
        _launchers[device.index] = None
        if group.rank == 0:
            fallback.warn(*_CHOICES, obstacle)


def _launcher_for(x: Tensor) -> Launcher | None:
    """A GPU that no communicator has checked is checked here, by this process alone."""
    index = x.get_device()
    if index not in _launchers and (problem := _settle(x.device)):
        fallback.warn(*_CHOICES, f"on {x.device}, {problem}")
    return _launchers.get(index)


def _settle(device: torch.device) -> str | None:
    """Give `device` its entry in `_launchers`. Returns what is wrong, if this call found it."""
    with _settling:
        if device.index in _launchers:
            return None
        if not native.archs() or not switched_on(VARIABLE, default=True):
            _launchers[device.index] = None
            return None
        if is_capturing(device):  # the check waits for the GPU, so it is left to a later call
            return None
        # The check's own thread is outside the caller's autocast, dispatch and device modes.
        _launchers[device.index], problem = bounded(
            lambda: _checked_launcher(device),
            Deadline(_CHECK_SECONDS),
            f"{device} did not finish the self-check of tpcomm's kernels; {VARIABLE}=0 skips it",
        )
        return problem


def _checked_launcher(device: torch.device) -> tuple[Launcher | None, str | None]:
    torch.cuda.set_device(device)  # a thread starts on GPU 0
    try:
        launcher = Launcher(device)
        problem = first_fault(launcher, device)
    except CommError as error:
        return None, str(error)
    except RuntimeError as error:  # after a fault in a kernel, CUDA refuses all further work
        raise CommError(
            f"{device} failed during the self-check of tpcomm's kernels; {VARIABLE}=0 runs "
            f"without them: {error}"
        ) from error
    return (None, problem) if problem else (launcher, None)
