"""Data parallelism: sums gradients over the copies of a model while backward is still running."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from tpcomm.resolve import CommLike, resolve
from tpcomm.work import Work


class GradientBuckets:
    """Collective. Keeps the gradients of `parameters` in a few flat tensors that peers can reach.

    A step is `zero()`, any backwards that only accumulate, `backward(loss)`, and `wait()`. Each
    gradient is then the sum over the ranks of `comm`, so divide the loss by the whole batch's size.
    A rank that has no data goes from `zero()` to `wait()`.

    Args:
        parameters: The same, in the same order, on all ranks.
        bucket_bytes: About how much is summed in one call.
        comm: The data-parallel ranks.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        *,
        bucket_bytes: int = 2**25,
        comm: CommLike = None,
    ) -> None:
        self._comm = resolve(comm)
        self._trained = [parameter for parameter in parameters if parameter.requires_grad]
        self._groups = _grouped(self._trained, bucket_bytes) if self._comm.size > 1 else []
        self._buckets: list[Tensor] = []
        self._views: dict[Tensor, Tensor] = {}
        self._started: list[Work] = []
        for group in self._groups:
            sizes = [parameter.numel() for parameter in group]
            self._buckets.append(self._comm.empty(sum(sizes), group[0].dtype))
            for parameter, part in zip(group, self._buckets[-1].split(sizes), strict=True):
                self._views[parameter] = part.view(parameter.shape)
        self.zero()

    def zero(self) -> None:
        """In place of the optimizer's `zero_grad`."""
        for bucket in self._buckets:
            bucket.zero_()
        for parameter in self._trained:
            parameter.grad = self._views.get(parameter)

    def backward(self, loss: Tensor) -> None:
        """The step's last backward, of `loss`. A bucket's sum starts once it is complete."""
        if self._started:
            raise RuntimeError("the gradients are being summed: call wait() before backward()")
        missing = [set(group) for group in self._groups]

        def arrived(index: int, parameter: Tensor) -> None:
            if index < len(self._started):
                raise RuntimeError(
                    "a gradient has grown after its sum began, as it does for a layer that is used "
                    "twice under reentrant checkpointing: pass use_reentrant=False, or call "
                    "loss.backward() and then wait()"
                )
            missing[index].discard(parameter)
            # In order only, so that all ranks make the same calls whatever their graphs are.
            while len(self._started) < len(missing) and not missing[len(self._started)]:
                self._start_next()

        hooks = [
            parameter.register_post_accumulate_grad_hook(partial(arrived, index))
            for index, group in enumerate(self._groups)
            for parameter in group
        ]
        try:
            loss.backward()
        finally:
            for hook in hooks:
                hook.remove()

    def wait(self) -> None:
        """Collective. Finish the sums."""
        while len(self._started) < len(self._buckets):
            self._start_next()
        started, self._started = self._started, []
        for work in started:
            work.wait()

    @torch.no_grad()
    def _start_next(self) -> None:
        index = len(self._started)
        if any(parameter.grad is not self._views[parameter] for parameter in self._groups[index]):
            raise RuntimeError("a gradient has left its bucket: call zero(), not zero_grad()")
        self._started.append(self._comm.all_reduce_(self._buckets[index], async_op=True))


def _grouped(parameters: list[nn.Parameter], bucket_bytes: int) -> list[list[nn.Parameter]]:
    """Last first, as backward reaches them."""
    groups: list[list[nn.Parameter]] = []
    filled = 0
    for parameter in reversed(parameters):
        filled += parameter.nbytes
        if not groups or filled > bucket_bytes or parameter.dtype != groups[-1][0].dtype:
            groups.append([])
            filled = parameter.nbytes
        groups[-1].append(parameter)
    return groups
