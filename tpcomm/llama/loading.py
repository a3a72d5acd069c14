"""Giving a network on the meta device its weights: this rank's part of each, held once."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from tpcomm.kernels import quantized
from tpcomm.llama import memory
from tpcomm.llama.config import LlamaConfig
from tpcomm.llama.model import Network
from tpcomm.nn import layouts
from tpcomm.nn.quantization import layer_formats, set_quantized
from tpcomm.nn.sharded_layer import ShardedLayer

if TYPE_CHECKING:
    from tpcomm.llama.files import Weights

Progress = Callable[[int, int], None]  # bytes of this rank's shard: done, and in all

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_READS_AT_ONCE = 8  # steps of the quantiser for each opening of a file
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Part(NamedTuple):
    """A piece of a parameter, `length` long along `dim`.

    It begins at `local` there, and at `start` in transformers' tensor of this `name` and `shape`.
    """

    name: str
    shape: tuple[int, ...]
    dim: int
    start: int
    local: int
    length: int

    def of(self, parameter: Tensor) -> Tensor:
        return parameter.narrow(self.dim, self.local, self.length)


def settle_tying(config: LlamaConfig, weights: "Weights") -> LlamaConfig:
    """Like transformers, unties embeddings that the files store twice with different values."""
    stored_twice = config.tie_word_embeddings and {_EMBEDDING, _HEAD} <= weights.shapes.keys()
    if stored_twice and not weights.equal(_EMBEDDING, _HEAD):
        return dataclasses.replace(config, tie_word_embeddings=False)
    return config


def load_weights(
    network: Network,
    weights: "Weights",
    dtype: torch.dtype | None,
    quantize: str | None,
    progress: Progress | None,
) -> None:
    only_head = network.config.tie_word_embeddings and _EMBEDDING not in weights.shapes
    renamed = {_EMBEDDING: _HEAD} if only_head and _HEAD in weights.shapes else {}
    parts = {
        name: [part._replace(name=renamed.get(part.name, part.name)) for part in its_parts]
        for name, its_parts in _parts(network).items()
    }
    # Everything is checked before any memory is taken.
    stored = {p.name: weights.check(p.name, p.shape) for each in parts.values() for p in each}
    for name in weights.shapes:
        if name.startswith("model.") and name not in stored and not name.endswith(".inv_freq"):
            raise ValueError(f"{weights.folder} holds {name}, for which its config has no place")
    formats = {} if quantize is None else layer_formats(network, quantize)
    shapes = {name: parameter.shape for name, parameter in network.named_parameters()}
    _allocate(network, dtype or stored["model.layers.0.mlp.up_proj.weight"], formats)
    done, total = 0, sum(parameter.nbytes for parameter in network.parameters())
    for name, parameter in network.named_parameters():
        target = parameter.detach()
        if target.is_floating_point():
            for part in parts[name]:
                weights.read_into(part.of(target), part.name, part.dim, part.start)
        else:
            format = formats[network.get_submodule(name.removesuffix(".weight"))]  # type: ignore[index]
            _read_quantized(target, shapes[name][1], format, parts[name], weights)
        done += target.nbytes
        if progress is not None:
            progress(done, total)


def _read_quantized(
    target: Tensor, features: int, format: str, parts: list[Part], weights: "Weights"
) -> None:
    """A few panels at a time, so that no more than those is ever held in floats."""
    step = _READS_AT_ONCE * quantized.rows_at_once(features)
    for first in range(0, len(target), step):
        rows = torch.empty(min(step, len(target) - first), features, device="cpu")
        for part in parts:
            if part.dim == 1:
                weights.read_into(part.of(rows), part.name, 1, part.start, first_row=first)
                continue
            low, high = max(part.local, first), min(part.local + part.length, first + len(rows))
            if low < high:
                start = part.start + low - part.local
                weights.read_into(rows[low - first : high - first], part.name, 0, start)
        try:
            target[first : first + step] = quantized.quantize(rows, format)
        except ValueError as error:
            raise ValueError(f"cannot quantise {parts[0].name}: {error}") from None


def draw_weights(network: Network, dtype: torch.dtype, seed: int) -> None:
    """Each tensor is drawn whole, so that the model does not depend on the rank count."""
    _allocate(network, dtype, {})
    generator = torch.Generator(network.device).manual_seed(seed)
    for name, parts in _parts(network).items():
        for part in parts:
            target = part.of(network.get_parameter(name).detach())
            if len(part.shape) == 1:
                target.fill_(1 if part.name.endswith("norm.weight") else 0)
            else:
                whole = target.new_empty(part.shape).normal_(std=0.02, generator=generator)
                target.copy_(whole.narrow(part.dim, part.start, part.length))


def _allocate(network: Network, dtype: torch.dtype, formats: dict[ShardedLayer, str]) -> None:
    """`formats` has the layers whose weights are to be quantised."""
    if dtype not in _DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype!r}")
    packed = {
        layer.weight: quantized.stored_shape(len(layer.weight), layer.weight.shape[1], format)
        for layer, format in formats.items()
    }
    floats = {each: each.shape for each in network.parameters() if each not in packed}
    real: dict[Tensor, nn.Parameter] = {}
    for shapes, kind in (floats, dtype), (packed, torch.uint8):
        tensors = memory.zeros(list(shapes.values()), kind, network.comm.device) if shapes else []
        real |= {
            old: nn.Parameter(new, not formats) for old, new in zip(shapes, tensors, strict=True)
        }
    for module in network.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, real[parameter])
    for layer, format in formats.items():
        set_quantized(layer, layer.weight, format, dtype)


def _parts(network: Network) -> dict[str, list[Part]]:
    records, found = layouts(network), {}
    for name, _ in network.named_parameters():
        layout = records[name]
        if layout.split is None:
            found[name] = [Part(name, layout.shape, 0, 0, 0, layout.shape[0])]
            continue
        # A merged parameter has one piece of each of its tensors, in order.
        lengths = network.config.merged_parts(name) or {name: layout.split.length}
        pieces, before, found[name] = layout.split.pieces(network.comm.rank), 0, []
        for (original, length), piece in zip(lengths.items(), pieces, strict=True):
            shape = (*layout.shape[: layout.dim], length, *layout.shape[layout.dim + 1 :])
            start = piece.start - before
            found[name].append(Part(original, shape, layout.dim, start, piece.local, piece.length))
            before += length
    return found
