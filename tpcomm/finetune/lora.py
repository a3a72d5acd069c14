"""LoRA: each linear layer of a frozen Llama learns a low-rank change, sharded as its weight is."""

from typing import Any

import torch
from torch import Tensor, nn

from tpcomm.llama import Llama
from tpcomm.nn import ColumnParallelLinear, RowParallelLinear, layouts

SCALE = 2  # alpha over the rank


class Adapter(nn.Module):
    """Adds `SCALE * up(down(x))` to a layer's output. Only `rank` features cross between ranks."""

    def __init__(self, layer: ColumnParallelLinear | RowParallelLinear, rank: int) -> None:
        super().__init__()
        sharded: dict[str, Any] = {"split": layer.split, "comm": layer.comm}
        self.down: nn.Linear | RowParallelLinear
        self.up: nn.Linear | ColumnParallelLinear
        # Both halves draw as nn.Linear does, so the values do not depend on the rank count.
        if isinstance(layer, ColumnParallelLinear):
            self.down = nn.Linear(layer.in_features, rank, bias=False)
            self.up = ColumnParallelLinear(rank, layer.out_features, False, **sharded)
        else:
            self.down = RowParallelLinear(layer.in_features, rank, False, **sharded)
            self.up = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor, out: Tensor) -> Tensor:
        return out.add(self.up(self.down(x)), alpha=SCALE)


class Lora(nn.Module):
    """Freezes `model` and hooks into its layers. Holds the adapters alone, so saves are small."""

    def __init__(self, model: Llama, rank: int, seed: int) -> None:
        super().__init__()
        if rank > model.config.hidden_size:
            raise ValueError(
                f"--lora-rank {rank} is above the model's hidden size, {model.config.hidden_size}"
            )
        model.requires_grad_(False)
        self._hooked = []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            for name, layer in model.model.layers.named_modules():
                if isinstance(layer, ColumnParallelLinear | RowParallelLinear):
                    adapter = Adapter(layer, rank).to(model.device)
                    self.add_module(name.replace(".", "/"), adapter)
                    hook = layer.register_forward_hook(
                        lambda _, inputs, out, adapter=adapter: adapter(inputs[0], out)
                    )
                    self._hooked.append((layer, adapter, hook))

    @torch.no_grad()
    def merge(self) -> None:
        """Add each change to its layer's weight, and leave the model."""
        while self._hooked:
            layer, adapter, hook = self._hooked.pop()
            layer.weight.add_(adapter.up.weight @ adapter.down.weight, alpha=SCALE)
            hook.remove()


def fingerprint(model: Llama) -> int:
    """Collective. Tells one base model from another, whatever the dtype and the rank count."""
    records = layouts(model)
    total = torch.zeros((), dtype=torch.int64, device=model.device)
    for name, parameter in model.named_parameters():
        for part in records[name].owned(parameter.detach(), model.comm.rank):
            for rows in part.split(1024):
                total += rows.bfloat16().view(torch.int16).sum()
    model.comm.all_reduce_(total)
    model.comm.synchronize()
    return int(total)
