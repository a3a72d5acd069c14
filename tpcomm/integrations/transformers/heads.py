"""Fits transformers' attention modules to the heads that a rank holds."""

import itertools
import math
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def fit_heads(attention: Any, kv_index: list[int]) -> None:
    """transformers wants equal groups of query heads, so KV heads repeat where they are not."""
    group = math.gcd(*Counter(kv_index).values())
    heads, kv_heads, held = len(kv_index), kv_index[::group], kv_index[-1] + 1
    attention.num_key_value_groups = group
    if hasattr(attention, "qkv_proj"):
        attention.num_key_value_heads = len(kv_heads)
        attention.config = _LocalConfig(attention.config, heads)
        keys, values = ([at + head for head in kv_heads] for at in (heads, heads + held))
        picks = {attention.qkv_proj: list(itertools.chain(range(heads), keys, values))}
    else:
        picks = {attention.k_proj: kv_heads, attention.v_proj: kv_heads}
    if len(kv_heads) > held:
        for projection, index in picks.items():
            projection.register_forward_hook(partial(_pick_heads, index, attention.head_dim))


def _pick_heads(index: list[int], head_dim: int, layer: nn.Module, args: tuple, out: Tensor) -> Any:
    heads = out.split(head_dim, -1)
    return torch.cat([heads[each] for each in index], -1)


class _LocalConfig:
    """The model's config as Phi-3's attention must see it, to find its queries in `qkv`."""

    def __init__(self, config: Any, heads: int) -> None:
        self._whole = config
        self.num_attention_heads = heads

    def __getattr__(self, name: str) -> Any:
        if name == "_whole" or name.startswith("__"):  # asked of a copy that is not yet filled
            raise AttributeError(name)
        return getattr(self._whole, name)
