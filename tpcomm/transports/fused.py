"""A transport's own ways to run a collective together with the step beside it."""

from collections.abc import Sequence

from torch import Tensor

from tpcomm._C.replay import CallList
from tpcomm.kernels import Weight


class Fused:
    """The fused operations and their recorded forms. This class has none.

    None means "no better way for these arguments", and the caller composes the operation from
    collectives. That answer may depend only on facts that all ranks share, which the reduced
    dimension and the split weight's size are not. Operands are floating-point, and a result is a
    new contiguous tensor. Where `rows` is given, `weight` may be the transpose of a contiguous
    matrix.
    """

    overlaps = False  # whether the two matmuls that take `rows` are worth asking for

    def linear_all_reduce(
        self, x: Tensor, weight: Weight, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor | None:
        """x [..., k], weight [n, k], bias [n], residual [..., n], all of one dtype.

        On a GPU it rounds no term to fp16, in which one may overflow although the sum does not.
        """
        return None

    def all_reduce_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor] | None:
        """x and residual [..., n], weight [n], all of one dtype. Gives (normed, new residual)."""
        return None

    def all_gather_linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Sequence[int],
        gathered: Tensor | None = None,
    ) -> Tensor | None:
        """x [rows[rank], k] and weight [n, k] give [sum(rows), n]; `gathered` gets the whole x."""
        return None

    def linear_reduce_scatter(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Sequence[int]
    ) -> Tensor | None:
        """x [sum(rows), k] and weight [n, k] give [rows[rank], n], with `bias` added once."""
        return None

    # For replay on the CPU. Each appends a native call that does what its namesake has just done
    # to the same contiguous tensors. False means that there is none.

    def record_all_reduce(self, calls: CallList, x: Tensor) -> bool:
        """The sum, in place."""
        return False

    def record_linear_all_reduce(
        self,
        calls: CallList,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        residual: Tensor | None,
        out: Tensor,
    ) -> bool:
        return False


NOT_FUSED = Fused()
