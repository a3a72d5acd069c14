"""A rank's own arithmetic: matmuls, norms and attention, with no communication and no gradient.

`definitions` states each kernel in plain torch. The functions here give the same result by the
device's own kernel where it has one for the operands, and by that definition otherwise.
"""

from tpcomm.kernels.choice import (
    cached_attention,
    linear,
    linear_in_fp32,
    norm_linear,
    widen,
    widened_blocks,
)
from tpcomm.kernels.operands import HeadNorms, Heads, Norm, Weight

__all__ = [
    "HeadNorms",
    "Heads",
    "Norm",
    "Weight",
    "cached_attention",
    "linear",
    "linear_in_fp32",
    "norm_linear",
    "widen",
    "widened_blocks",
]
