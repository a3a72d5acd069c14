"""`quantize_`: int8 or int4 weights for the parallel layers of a model."""

from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from tpcomm.agreement import together
from tpcomm.kernels import quantized
from tpcomm.nn.layout import model_comm
from tpcomm.nn.linear import ColumnParallelLinear, RowParallelLinear
from tpcomm.nn.sharded_layer import ShardedLayer
from tpcomm.nn.vocab import VocabParallelEmbedding
from tpcomm.resolve import CommLike

Model = TypeVar("Model", bound=nn.Module)


def quantize_(model: Model, format: str, *, comm: CommLike = None) -> Model:
    """Collective. Quantise the weights of a model's parallel layers in place, for inference.

    The model is left in eval mode, with no parameter that needs a gradient. It can then be neither
    trained nor saved.

    Args:
        model: Any model with tpcomm's layers. Its other weights stay as they are.
        format: "int8" or "int4". With "int4" the embedding and the head are "int8".
        comm: By default, the model's.

    Returns:
        `model`.

    Raises:
        ValueError: A layer's input features, or a rank's share of them, are no multiple of 32, or a
            weight is not finite. The message names the layer, and nothing has changed.
    """
    formats = layer_formats(model, format)
    names = {layer: name for name, layer in model.named_modules()}
    made: dict[Tensor, nn.Parameter] = {}

    def convert() -> None:
        for layer, its_format in formats.items():
            if layer.weight not in made:
                matrix = layer.weight.T if getattr(layer, "transposed", False) else layer.weight
                try:
                    values = quantized.quantize(matrix, its_format)
                except ValueError as error:
                    raise ValueError(f"cannot quantise {names[layer]}: {error}") from None
                made[layer.weight] = nn.Parameter(values, requires_grad=False)

    together(model_comm(model, comm), convert, patient=True)
    for layer, its_format in formats.items():
        set_quantized(layer, made[layer.weight], its_format, layer.weight.dtype)
    return model.requires_grad_(False).eval()


def layer_formats(model: nn.Module, format: str) -> dict[ShardedLayer, str]:
    """The format that each parallel layer of `model` gets. Raises as `quantize_` does."""
    quantized.check_format(format)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, ShardedLayer)}
    if not layers:
        raise ValueError("the model has none of tpcomm's layers: call tpcomm.parallelize first")
    for name, layer in layers.items():
        if problem := _problem(layer):
            raise ValueError(f"cannot quantise {name or 'the layer'}: {problem}")
    tables = [each for each in layers.values() if isinstance(each, VocabParallelEmbedding)]
    vocabularies = {each.num_embeddings for each in tables}
    heads = [
        each
        for name, each in layers.items()
        if isinstance(each, ColumnParallelLinear) and each.out_features in vocabularies
        if each.gather_output or "." not in name or any(each.weight is t.weight for t in tables)
    ]
    return {each: "int8" if each in tables or each in heads else format for each in layers.values()}


def set_quantized(layer: Any, values: nn.Parameter, format: str, dtype: torch.dtype) -> None:
    """Give `layer` a weight in `format`, for activations of `dtype`."""
    layer.weight, layer.weight_format = values, format
    if hasattr(layer, "transposed"):
        layer.transposed = False
    no_floats = torch.empty(0, dtype=dtype, device=values.device)
    layer.register_buffer("_no_floats", no_floats, persistent=False)
    layer.register_state_dict_pre_hook(_refuse_state)
    layer.register_load_state_dict_pre_hook(_refuse_state)


def _problem(layer: Any) -> str:
    if layer.weight_format != "dense":
        return f"it is {layer.weight_format} already"
    is_table = isinstance(layer, VocabParallelEmbedding)
    features = layer.embedding_dim if is_table else layer.in_features
    if features % quantized.GROUP:
        return f"its {features} input features are no multiple of {quantized.GROUP}"
    if isinstance(layer, RowParallelLinear):
        edges = (edge for spans in layer.split.ranges for span in spans for edge in span)
        if any(edge % quantized.GROUP for edge in edges) or 0 in layer.split.sizes:
            return (
                f"the ranks hold {layer.split.sizes} of its input features, which are not whole "
                f"groups of {quantized.GROUP}: use another rank count, or a plan with "
                f"unit={quantized.GROUP}"
            )
    return ""


def _refuse_state(layer: Any, *_: Any) -> NoReturn:
    raise ValueError(
        f"a model that is quantised to {layer.weight_format} cannot be saved or loaded into: do "
        "that first, and quantise afterwards"
    )
