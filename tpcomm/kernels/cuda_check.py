"""Compares every compiled variant of the decode kernels with its definition.

The definitions run on the CPU in fp64, so the check neither waits for cuBLAS and cuDNN to start nor
depends on their settings. It draws nothing from torch's global generators.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tpcomm.kernels import definitions
from tpcomm.kernels.cuda_launcher import DTYPES
from tpcomm.kernels.operands import Heads, Norm, Weight

_Trial = tuple[str, tuple]  # a kernel's name, and its operands on the CPU


def first_fault(kernels: Any, device: torch.device) -> str | None:
    """Run `kernels`, and wait for `device`.

    Args:
        kernels: Has the functions of a `Launcher`.
        device: Where they take their operands.

    Returns:
        Which kernel first differs from its definition, or None if all agree.
    """
    for dtype in DTYPES:
        for name, operands in _trials(dtype):
            if not _agrees(getattr(kernels, name), getattr(definitions, name), operands, device):
                return f"{name} of {dtype}{list(operands[0].shape)} differs from torch's result"
    return None


def _trials(dtype: torch.dtype) -> Iterator[_Trial]:
    """There is a variant for rows that are whole 16-byte packs and one for other rows. Each matmul
    has a tile for up to 8 rows of x, and one for more."""
    generator = torch.Generator("cpu").manual_seed(0)

    def random(*shape: int, spread: float = 1.0, dtype: torch.dtype = dtype) -> Tensor:
        values = torch.randn(shape, dtype=torch.float64, device="cpu", generator=generator)
        return (values * spread).to(dtype)

    def norm(length: int) -> Norm:
        return Norm(1 + random(length, spread=0.25), 0.25)

    for k in (264, 21):  # the first is long enough for several warps
        weight, bias = Weight(random(34, k, spread=k**-0.5)), random(34)
        yield "norm_linear", (random(2, k, spread=2), norm(k), weight, bias, True)
        yield "linear", (random(11, k), weight, bias, random(11, 34))

    # At position 140 the keys are split among blocks. At position 2 the new token weighs much.
    for heads, positions, norms in [
        (Heads(query=4, kv=1, group=4, skipped=0, dim=128), [140, 2], None),
        (Heads(query=3, kv=2, group=2, skipped=1, dim=6), [2], (norm(6), norm(6))),
    ]:
        batch, capacity = len(positions), max(positions) + 2
        qkv = random(batch, (heads.query + 2 * heads.kv) * heads.dim)
        rotary = random(capacity, 2, heads.dim // 2, spread=0.5**0.5, dtype=torch.float32)
        cache = random(batch, 2, heads.kv, capacity, heads.dim)
        places = torch.tensor(positions, device="cpu")
        yield "cached_attention", (qkv, rotary, heads, cache, places, norms)


def _agrees(kernel: Callable, definition: Callable, operands: tuple, device: torch.device) -> bool:
    """Compares the operands afterwards too, since attention writes its cache. The kernel runs
    twice, since attention relies on the counters that its last launch has left."""
    narrow = map_tensors(partial(Tensor.to, device=device, copy=True), operands)
    wide = map_tensors(lambda x: x.double() if x.is_floating_point() else x, operands)
    tolerance = max(4 * torch.finfo(operands[0].dtype).eps, 1e-4)
    kernel(*narrow)
    return all(
        actual is not None and _is_near(actual.cpu(), expected, tolerance)
        for actual, expected in zip(
            (kernel(*narrow), *narrow), (definition(*wide), *wide), strict=True
        )
        if isinstance(expected, Tensor)
    )


def _is_near(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether each error is within `tolerance` of the largest value in its row. NaN is not."""
    limit = tolerance * expected.abs().amax(-1, keepdim=True)
    return bool(((actual - expected).abs() <= limit).all())


def map_tensors(convert: Callable[[Tensor], Tensor], operand: Any) -> Any:
    """`operand` with `convert` applied to its tensors, through tuples such as a `Norm`."""
    if isinstance(operand, Tensor):
        return convert(operand)
    if not isinstance(operand, tuple):
        return operand
    parts = [map_tensors(convert, part) for part in operand]
    return tuple(parts) if type(operand) is tuple else type(operand)(*parts)
