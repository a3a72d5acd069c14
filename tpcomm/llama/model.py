"""The network. Modules have transformers' names, except the merged qkv_proj and gate_up_proj."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tpcomm import ops
from tpcomm.communicator import Communicator
from tpcomm.kernels import Heads
from tpcomm.kernels.definitions import causal_attention, swiglu
from tpcomm.llama.config import LlamaConfig
from tpcomm.nn import (
    ColumnParallelLinear,
    HeadSplit,
    RowParallelLinear,
    Split,
    VocabParallelEmbedding,
)

Attend = Callable[
    [Tensor], Tensor
]  # from this rank's queries, keys and values to its heads' output


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig, heads: HeadSplit, comm: Communicator) -> None:
        super().__init__()
        hidden, bias = config.hidden_size, config.attention_bias
        qkv, query = heads.qkv(config.head_dim), heads.query(config.head_dim)
        self.qkv_proj = ColumnParallelLinear(
            hidden, qkv.length, bias, split=qkv, device="meta", comm=comm
        )
        self.o_proj = RowParallelLinear(
            query.length, hidden, bias, split=query, device="meta", comm=comm
        )

    def forward(self, x: Tensor, attend: Attend, residual: Tensor) -> Tensor:
        return self.o_proj(attend(self.qkv_proj(x)), residual)


class Mlp(nn.Module):
    def __init__(self, config: LlamaConfig, width: Split, comm: Communicator) -> None:
        super().__init__()
        hidden, bias, both = config.hidden_size, config.mlp_bias, Split.merged(width, width)
        self.gate_up_proj = ColumnParallelLinear(
            hidden, both.length, bias, split=both, device="meta", comm=comm
        )
        self.down_proj = RowParallelLinear(
            width.length, hidden, bias, split=width, device="meta", comm=comm
        )

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_up_proj(x)), residual)


class Layer(nn.Module):
    def __init__(
        self, config: LlamaConfig, heads: HeadSplit, width: Split, comm: Communicator
    ) -> None:
        super().__init__()
        self.input_layernorm = _norm(config)
        self.self_attn = Attention(config, heads, comm)
        self.post_attention_layernorm = _norm(config)
        self.mlp = Mlp(config, width, comm)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        x = self.self_attn(self.input_layernorm(x), attend, x)
        return self.mlp(self.post_attention_layernorm(x), x)


class Body(nn.Module):
    def __init__(self, config: LlamaConfig, heads: HeadSplit, comm: Communicator) -> None:
        super().__init__()
        width = Split.even(config.intermediate_size, heads.ranks)
        self.embed_tokens = VocabParallelEmbedding(
            config.vocab_size, config.hidden_size, config.padding_idx, device="meta", comm=comm
        )
        self.layers = nn.ModuleList(
            Layer(config, heads, width, comm) for _ in range(config.num_hidden_layers)
        )
        self.norm = _norm(config)


class Network(nn.Module):
    """This rank's shard of a Llama, on the meta device until a loader gives it weights.

    Set `activation_checkpointing` to recompute each layer in backward, not keep its activations.
    """

    def __init__(self, config: LlamaConfig, comm: Communicator) -> None:
        super().__init__()
        self.config, self.comm = config, comm
        self.activation_checkpointing = False
        heads = HeadSplit(config.num_attention_heads, config.num_key_value_heads, comm.size)
        self.heads = Heads.of(heads.kv_index(comm.rank), config.head_dim)
        self.model = Body(config, heads, comm)
        self.lm_head = ColumnParallelLinear(
            config.hidden_size, config.vocab_size, False, device="meta", comm=comm
        )
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(self, ids: Tensor, *, gather: bool = True) -> Tensor:
        """Collective. Logits [batch, length, vocabulary] for `ids` [batch, length].

        Without `gather`, this rank's run of the vocabulary, for `vocab_parallel_cross_entropy`.
        """
        logits = self.lm_head(self.hidden_states(ids))
        if not gather:
            return logits
        return ops.all_gather(logits, -1, self.lm_head.split.sizes, comm=self.comm)

    def hidden_states(self, ids: Tensor) -> Tensor:
        """Collective. What `lm_head` takes: [batch, length, hidden], the same on every rank."""
        if ids.ndim != 2 or ids.is_floating_point():
            raise ValueError(f"ids must be integers [batch, length], not {ids.dtype} {ids.shape}")
        x = self.model.embed_tokens(ids.to(self.device))
        attend = partial(
            causal_attention,
            rotary=self.rotary_table(ids.shape[1]),
            heads=self.heads,
            dropout=self.config.attention_dropout if self.training else 0.0,
        )
        for layer in self.model.layers:
            if self.activation_checkpointing and torch.is_grad_enabled():
                x = checkpoint(layer, x, attend, use_reentrant=False)
            else:
                x = layer(x, attend)
        return self.model.norm(x)

    def rotary_table(self, length: int) -> Tensor:
        if length > (context := self.config.max_position_embeddings):
            raise ValueError(f"{length} tokens do not fit the model's context of {context}")
        return self.config.rope.table(length, self.config.head_dim, self.device)

    @property
    def device(self) -> torch.device:
        return self.model.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.norm.weight.dtype


def _norm(config: LlamaConfig) -> nn.RMSNorm:
    return nn.RMSNorm(config.hidden_size, config.rms_norm_eps, device="meta")
