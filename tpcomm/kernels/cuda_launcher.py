"""Launches the decode kernels of csrc/cuda on one GPU, and gives them the memory that they need."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from tpcomm._C import cuda as native
from tpcomm.kernels.operands import HeadNorms, Heads, Norm, Weight

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# By KV cache. A graph may replay after its `Launcher` has been dropped, so they are not kept there.
_counters: WeakKeyDictionary[UntypedStorage, dict[tuple[int, int], Tensor]] = WeakKeyDictionary()


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured on this thread's current stream of `device`."""
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


class Launcher:
    """The kernels of `definitions`, each as one launch on the current stream.

    A method gives None, having done nothing, for operands that it has no kernel for. It raises
    `ValueError` if their shapes do not fit each other.

    Args:
        device: A GPU, with its index.

    Raises:
        CommError: The driver cannot load the kernels there.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._native = native.DecodeKernels(device.index)
        self._scratch_bytes = self._native.scratch_bytes()

    def linear(
        self, x: Tensor, weight: Weight, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor | None:
        """`definitions.linear`, for up to 16 rows."""
        return self._matmul(x, None, weight, bias, False, residual)

    def norm_linear(
        self, x: Tensor, norm: Norm, weight: Weight, bias: Tensor | None, gated: bool
    ) -> Tensor | None:
        """`definitions.norm_linear`, for up to 16 rows."""
        return self._matmul(x, norm, weight, bias, gated, None)

    def cached_attention(
        self,
        qkv: Tensor,
        rotary: Tensor,
        heads: Heads,
        cache: Tensor,
        positions: Tensor,
        norms: HeadNorms | None,
    ) -> Tensor | None:
        """`definitions.cached_attention`, for heads of up to 256 elements.

        It reads the cache only up to `positions`. A position outside the cache gives NaN.
        """
        if not _are_readable(qkv, cache, *(norm.weight for norm in norms or ())):
            return None
        out = qkv.new_empty(*qkv.shape[:-1], heads.query * heads.dim)
        scratch = qkv.new_empty(self._scratch_bytes, dtype=torch.uint8)
        counters = self._counters_of(cache, len(qkv) * heads.query)
        layout = heads.query, heads.group, heads.skipped
        done = self._native.cached_attention(
            qkv, cache, rotary, positions, *layout, norms, scratch, counters, out
        )
        return out if done else None

    def _matmul(
        self,
        x: Tensor,
        norm: Norm | None,
        weight: Weight,
        bias: Tensor | None,
        gated: bool,
        residual: Tensor | None,
    ) -> Tensor | None:
        scale, eps = norm or (None, 0.0)
        if not _are_readable(x, scale, weight.values, bias, residual):
            return None
        features = weight.values.shape[0]
        out = x.new_empty(*x.shape[:-1], features // 2 if gated else features)
        done = self._native.norm_linear(x, scale, eps, weight.values, bias, gated, residual, out)
        return out if done else None

    def _counters_of(self, cache: Tensor, count: int) -> Tensor:
        """`count` zeros, on which attention's blocks count their arrivals, and which it restores.

        Zeroing them for each call would be a second launch, so they are kept. They belong to the
        cache: launches that write one cache never overlap, whatever streams and graphs they are
        in, and a graph that holds the counters' address already needs the cache to stay alive.
        """
        kept = _counters.setdefault(cache.untyped_storage(), {})
        key = int(cache.storage_offset()), count
        counters = kept.get(key)
        if counters is None:
            counters = torch.zeros(count, dtype=torch.int32, device=self._device)
            if is_capturing(self._device):  # they are zero only within this graph's replays
                return counters
            kept[key] = counters
        counters.record_stream(torch.cuda.current_stream(self._device))
        return counters


def _are_readable(*operands: Tensor | None) -> bool:
    """Whether native code knows their dtypes, and finds their values in memory as they stand."""
    return all(x is None or (x.dtype in DTYPES and not x.is_neg()) for x in operands)
