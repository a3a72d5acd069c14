"""TRL's trainers compute their losses from the head's weight, without calling the head."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import nn

from tpcomm import ops
from tpcomm.integrations.extending import overriding
from tpcomm.nn import ColumnParallelLinear
from tpcomm.torch_private import parameter_table


def is_trl_trainer(trainer: Any) -> bool:
    return any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)


@contextmanager
def whole_heads(trainer: Any) -> Iterator[None]:
    """Collective. In the block, the head of each of the trainer's models is a plain linear layer.

    Its weight is gathered from the shards, which get their gradients through that gather.
    """
    models = (each for each in vars(trainer).values() if isinstance(each, nn.Module))
    heads = (getattr(model, "get_output_embeddings", lambda: None)() for model in models)
    layers = [
        layer for head in dict.fromkeys(heads) if head is not None for layer in head.modules()
    ]
    with ExitStack() as stack:
        for layer in layers:
            if isinstance(layer, ColumnParallelLinear) and layer.gather_output:
                whole = {
                    name: ops.all_gather(shard, 0, layer.split.sizes, comm=layer.comm)
                    for name, shard in layer.named_parameters()
                }
                stack.enter_context(overriding(parameter_table(layer), **whole))
                stack.enter_context(overriding(vars(layer), forward=partial(F.linear, **whole)))
        yield
