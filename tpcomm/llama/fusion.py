"""The network's modules as fused operations, for inference, with their tensors looked up once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tpcomm.communicator import Communicator
from tpcomm.kernels import Norm, Weight, definitions, norm_linear
from tpcomm.llama.model import Attend, Attention, Layer, Mlp, Network
from tpcomm.nn import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from tpcomm.ops import linear_all_reduce
from tpcomm.ops.library import runs_directly
from tpcomm.transports.shm.transport import ShmTransport

_FUSIBLE = (
    *(Layer, Attention, Mlp, nn.RMSNorm),
    *(ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding),
)

LayerFunction = Callable[[Tensor, Attend], Tensor]
_Linear = tuple[Tensor, Tensor | None]
_NormLinear = tuple[Tensor, float, Tensor, Tensor | None]


@dataclass
class _FusedLayer:
    to_qkv: _NormLinear
    output: _Linear
    to_gated: _NormLinear
    down: _Linear
    comm: Communicator

    def __call__(self, x: Tensor, attend: Attend) -> Tensor:
        x = linear_all_reduce(
            attend(_norm_linear(x, *self.to_qkv)), *self.output, x, comm=self.comm
        )
        gated = _norm_linear(x, *self.to_gated, gated=True)
        return linear_all_reduce(gated, *self.down, x, comm=self.comm)


def layer(module: Any) -> LayerFunction:
    if not _fusible(module):
        return module
    attention, mlp = module.self_attn, module.mlp
    return _FusedLayer(
        _operands(module.input_layernorm, attention.qkv_proj),
        (attention.o_proj.weight, attention.o_proj.bias),
        _operands(module.post_attention_layernorm, mlp.gate_up_proj),
        (mlp.down_proj.weight, mlp.down_proj.bias),
        mlp.down_proj.comm,
    )


def head(norm: nn.Module, linear: nn.Module) -> Callable[[Tensor], Tensor]:
    if not _fusible(norm, linear):
        return nn.Sequential(norm, linear)
    operands = _operands(norm, linear)
    return lambda x: _norm_linear(x, *operands)


def native_step(
    network: Network,
    layers: Sequence[LayerFunction],
    caches: Sequence[Tensor],
    rotary: Tensor,
    positions: Tensor,
) -> Callable[[list[int]], Tensor | None]:
    """From tokens to the last layer's output in one native call, over shared memory.

    The function gives None, having done nothing, where the layers must be called one by one. That
    is each rank's own affair, since both ways make the same collective calls.
    """
    embed, heads = network.model.embed_tokens, network.heads
    fused = [each for each in layers if isinstance(each, _FusedLayer)]
    plain = network.device.type == "cpu" and runs_directly(*network.parameters())
    if not (plain and _fusible(embed) and len(fused) == len(layers)):
        return lambda tokens: None
    weights = [(each.to_qkv, each.output, each.to_gated, each.down) for each in fused]
    attention = caches, rotary, positions, heads.query, heads.group, heads.skipped
    qkv, attended = (heads.query + 2 * heads.kv) * heads.dim, heads.query * heads.dim
    widths = embed.embedding_dim, qkv, attended, fused[0].down[0].shape[1]
    hidden, *between = (embed.weight.new_empty(len(positions), width) for width in widths)

    def step(tokens: list[int]) -> Tensor | None:
        transport = network.comm.transport_for(hidden)
        if not (isinstance(transport, ShmTransport) and runs_directly()):
            return None
        rows, threads = [token - embed.start for token in tokens], torch.get_num_threads()
        done = transport.decode_token(
            embed.weight, rows, weights, *attention, hidden, *between, threads
        )
        return hidden if done else None

    return step


def _norm_linear(
    x: Tensor, scale: Tensor, eps: float, weight: Tensor, bias: Tensor | None, gated: bool = False
) -> Tensor:
    fused = norm_linear if runs_directly(x, scale, weight, bias) else definitions.norm_linear
    return fused(x, Norm(scale, eps), Weight(weight), bias, gated)


def _fusible(*modules: nn.Module) -> bool:
    """Fusing reads the weights directly, which would pass over an adapter or a hook."""
    return all(
        type(module) in _FUSIBLE
        and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
        for root in modules
        for module in root.modules()
    )


def _operands(norm: Any, linear: Any) -> _NormLinear:
    return norm.weight, norm.eps, linear.weight, linear.bias
