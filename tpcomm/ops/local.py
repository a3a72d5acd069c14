"""Steps of a layer that do not communicate: a kernel, or its definition where autograd looks on."""

from torch import Tensor

from tpcomm import kernels
from tpcomm.kernels import HeadNorms, Heads, definitions
from tpcomm.ops.library import runs_directly


def cached_attention(
    qkv: Tensor,
    rotary: Tensor,
    heads: Heads,
    cache: Tensor,
    positions: Tensor,
    norms: HeadNorms | None = None,
) -> Tensor:
    """See `kernels.definitions.cached_attention`."""
    source = kernels if runs_directly(qkv, cache) else definitions
    return source.cached_attention(qkv, rotary, heads, cache, positions, norms)
