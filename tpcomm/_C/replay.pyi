from collections.abc import Callable

from torch import Tensor

from tpcomm._C.shm import Team
from tpcomm.kernels import HeadNorms, Norm, Weight

class CallList:
    def norm_linear(
        self,
        x: Tensor,
        norm: Norm,
        weight: Weight,
        bias: Tensor | None,
        gated: bool,
        out: Tensor,
        /,
    ) -> bool: ...
    def cached_attention(
        self,
        qkv: Tensor,
        cache: Tensor,
        rotary: Tensor,
        positions: Tensor,
        heads: int,
        group: int,
        skipped: int,
        norms: HeadNorms | None,
        out: Tensor,
        /,
    ) -> bool: ...
    def embedding(
        self, ids: Tensor, weight: Weight, first_id: int, vocabulary: int, out: Tensor, /
    ) -> bool: ...
    def all_reduce(self, team: Team, x: Tensor, /) -> bool: ...
    def linear_all_reduce(
        self,
        team: Team,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        residual: Tensor | None,
        out: Tensor,
        /,
    ) -> bool: ...
    def python(self, function: Callable[[], object], /) -> bool: ...
    def run(self, threads: int, /) -> bool: ...
