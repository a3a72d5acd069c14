"""Steps of a layer that do not communicate: a kernel, or its definition where autograd looks on."""

from torch import Tensor

from tpcomm import kernels
from tpcomm._C.replay import CallList
from tpcomm.kernels import HeadNorms, Heads, Norm, Weight, definitions
from tpcomm.ops.library import runs_directly
from tpcomm.ops.recording import recordable
from tpcomm.torch_private import in_autocast


def norm_linear(
    x: Tensor, norm: Norm, weight: Weight, bias: Tensor | None = None, gated: bool = False
) -> Tensor:
    """See `kernels.definitions.norm_linear`."""
    direct = runs_directly(x, norm.weight, weight.values, bias) and not in_autocast()
    return (_norm_linear if direct else definitions.norm_linear)(x, norm, weight, bias, gated)


def cached_attention(
    qkv: Tensor,
    rotary: Tensor,
    heads: Heads,
    cache: Tensor,
    positions: Tensor,
    norms: HeadNorms | None = None,
) -> Tensor:
    """See `kernels.definitions.cached_attention`."""
    direct = runs_directly(qkv, cache, *(norm.weight for norm in norms or ()))
    attend = _cached_attention if direct else definitions.cached_attention
    return attend(qkv, rotary, heads, cache, positions, norms)


def _native_norm_linear(
    calls: CallList,
    out: Tensor,
    x: Tensor,
    norm: Norm,
    weight: Weight,
    bias: Tensor | None,
    gated: bool,
) -> bool:
    return calls.norm_linear(x, norm, weight, bias, gated, out)


def _native_cached_attention(
    calls: CallList,
    out: Tensor,
    qkv: Tensor,
    rotary: Tensor,
    heads: Heads,
    cache: Tensor,
    positions: Tensor,
    norms: HeadNorms | None,
) -> bool:
    layout = heads.query, heads.group, heads.skipped
    return calls.cached_attention(qkv, cache, rotary, positions, *layout, norms, out)


_norm_linear = recordable(kernels.norm_linear, _native_norm_linear)
_cached_attention = recordable(kernels.cached_attention, _native_cached_attention)
