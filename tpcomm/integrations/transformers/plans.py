"""The plan for transformers' decoder models, and what their modules need to run on shards.

transformers is not imported: the caller has brought the model.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

from tpcomm.communicator import Communicator
from tpcomm.integrations.transformers.heads import fit_heads
from tpcomm.integrations.transformers.methods import wrap_methods
from tpcomm.nn.plan import Style
from tpcomm.nn.sharded_layer import ShardedLayer
from tpcomm.nn.split import HeadSplit, Split
from tpcomm.nn.vocab import VocabParallelEmbedding
from tpcomm.ops.collectives import all_reduce_grad

# A list, since look-alikes are not safe: OLMo 2's q_norm, for one, spans all the heads.
MODEL_TYPES = (
    "gemma",
    "gemma2",
    "gemma3_text",
    "granite",
    "llama",
    "ministral",
    "mistral",
    "olmo",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
)


class Decoder:
    """A transformers model, checked to be one whose sharding is known."""

    def __init__(self, model: Any, comm: Communicator) -> None:
        config: Any = getattr(model, "config", None)
        kind = getattr(config, "model_type", None)
        if kind not in MODEL_TYPES:
            described = f"{type(model).__name__} (model type {kind!r})" if kind else "this model"
            raise ValueError(
                f"{described} needs a plan; parallelize has its own only for transformers' "
                f"{', '.join(MODEL_TYPES)}"
            )
        self._model, self._comm = model, comm
        self._heads = HeadSplit(config.num_attention_heads, config.num_key_value_heads, comm.size)
        self._attentions, self._mlps = self._blocks("self_attn"), self._blocks("mlp")
        uneven = config.num_attention_heads % comm.size
        if uneven and config.attention_dropout and getattr(config, "resid_pdrop", 0):
            raise ValueError(
                "with heads split unevenly, attention_dropout would put the ranks' random states "
                "out of step for resid_pdrop: set one of the two to 0"
            )

    def _blocks(self, attribute: str) -> dict[str, Any]:
        modules = self._model.named_modules()
        blocks = {name: block for name, block in modules if name.endswith(f".{attribute}")}
        for name, block in blocks.items():
            if not type(block).__module__.startswith("transformers.models."):
                raise ValueError(
                    f"cannot shard {name}: a {type(block).__module__}.{type(block).__name__} "
                    "is not transformers' own class, so the model needs a plan"
                )
        return blocks

    def plan(self) -> dict[str, Style]:
        plan = {}
        for blocks, styles in (self._attentions, self._attention), (self._mlps, self._mlp):
            for path, block in blocks.items():
                known = styles(block)
                for name, child in block.named_children():
                    if name in known:
                        plan[f"{path}.{name}"] = known[name]
                    elif list(child.parameters()):
                        raise ValueError(f"cannot shard {path}.{name}: its role is not known")
        embedding, head = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        for name, module in self._model.named_modules():
            if module is embedding:
                scaled = type(module).__name__.endswith("TextScaledWordEmbedding")
                plan[name] = _ScaledStyle("vocab") if scaled else Style("vocab")
            elif module is head:  # the model's own loss and sampling read all the logits
                plan[name] = Style("column", gather_output=True)
        return plan

    def _attention(self, block: Any) -> dict[str, Style]:
        query, kv = self._heads.query(block.head_dim), self._heads.kv(block.head_dim)
        return {
            "q_proj": Style("column", split=query, sum_input_grad=False),
            "k_proj": Style("column", split=kv, sum_input_grad=False),
            "v_proj": Style("column", split=kv, sum_input_grad=False),
            "qkv_proj": Style("column", split=Split.merged(query, kv, kv), sum_input_grad=False),
            "o_proj": Style("row", split=query),
            "q_norm": Style("sum_grad"),
            "k_norm": Style("sum_grad"),
        }

    def _mlp(self, block: Any) -> dict[str, Style]:
        width = Split.even(self._model.config.intermediate_size, self._comm.size)
        return {
            "gate_proj": Style("column", split=width, sum_input_grad=False),
            "up_proj": Style("column", split=width, sum_input_grad=False),
            "gate_up_proj": Style("column", split=Split.merged(width, width), sum_input_grad=False),
            "down_proj": Style("row", split=width),
        }

    def adapt(self) -> None:
        """Once the plan is applied: fit the modules around the parallel layers to this rank."""
        for block in (*self._attentions.values(), *self._mlps.values()):
            block.register_forward_pre_hook(partial(_enter_block, self._comm), with_kwargs=True)
        for block in self._attentions.values():
            fit_heads(block, self._heads.kv_index(self._comm.rank))
        wrap_methods(self._model, self._comm)


def _enter_block(comm: Communicator, block: nn.Module, args: tuple, kwargs: dict) -> tuple:
    """One all-reduce in backward for all the projections that read a block's input."""
    if args:
        return (all_reduce_grad(args[0], comm=comm), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": all_reduce_grad(kwargs["hidden_states"], comm=comm)}


class _ScaledEmbedding(VocabParallelEmbedding):
    """Gemma's embedding."""

    embed_scale: Tensor

    def forward(self, ids: Tensor, **options: Any) -> Tensor:
        return super().forward(ids, **options) * self.embed_scale.to(self.weight.dtype)


class _ScaledStyle(Style):
    def _blank(self, module: Any, comm: Communicator) -> ShardedLayer:
        layer = _ScaledEmbedding._like(module, comm=comm)
        layer.register_buffer("embed_scale", module.embed_scale, persistent=False)
        return layer
