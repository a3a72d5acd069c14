"""Every name of transformers that plans and loading use, and that is not part of its interface.

If one moves, `from_pretrained` refuses the models that need it, or a plan goes unchecked with a
warning. `parallelize` on a loaded model needs none of them to be right.
"""

import copy
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tpcomm.sharder.trial import replace_tensors


def use_portable_kernels(config: Any) -> None:
    """Have the models of `config` use attention and expert kernels that run anywhere."""
    if attention_name(config) not in (None, "eager", "sdpa"):
        config._attn_implementation = "eager"
    portable = None, "eager", "auto", "batched_mm", "grouped_mm"
    if getattr(config, "_experts_implementation", None) not in portable:
        config._experts_implementation = "eager"


def attention_name(config: Any) -> str | None:
    """The entry of the attention interface that a module with `config` calls."""
    return getattr(config, "_attn_implementation", None)


def with_kernel_functions(model: nn.Module) -> Iterator[nn.Module]:
    """The modules of `model`, and the hidden ones through which they call replaceable functions."""
    for module in model.modules():
        yield module
        yield from vars(module).get("_kernel_funcs", {}).values()


def kernel_name(module: nn.Module) -> str | None:
    """The name under which a kernel may replace the `forward` of `module`."""
    condition = getattr(type(module), "kernel_condition", None)
    name = getattr(type(module), "kernel_layer_name", None)
    return None if condition and not condition(module) else name


def drop_hub_kernel(module: nn.Module) -> None:
    """Have `module` run its own `forward`, in place of a kernel from the hub."""
    if kernel_name(module) and isinstance(vars(module).get("forward"), MethodType):
        del module.forward


def drop_hub_functions(module: nn.Module) -> None:
    """In a `trial`: the same for the functions that `module` calls."""
    functions = vars(module).get("_kernel_funcs", {})
    functions.update({name: type(each)() for name, each in functions.items()})


def size_static_caches_lazily(model: Any) -> None:
    """Have a static cache take its number of heads from the first keys, not from the config."""
    model._get_static_cache_init_shape = _no_shape


def _no_shape() -> None:
    return None


def wrap_module_init(model: Any, wrapper: Callable) -> None:
    """Have `init_weights` call `wrapper(function, module)` in place of `function(module)`."""
    model._init_weights = partial(wrapper, model._init_weights)


def checkpoint_through(layer: Any, run: Callable) -> list[tuple[dict, str, Any]]:
    """The attribute with which `layer` checkpoints `partial(run, function)`, and not `function`."""
    if (checkpoint := vars(layer).get("_gradient_checkpointing_func")) is None:
        return []

    def through(function: Callable, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(run, function), *args, **kwargs)

    return [(vars(layer), "_gradient_checkpointing_func", through)]


def compute_buffers(model: Any, device: torch.device) -> None:
    """Give values to the buffers on the meta device. All parameters must be there too."""
    if not any(buffer.is_meta for buffer in model.buffers()):
        return

    def allocated(buffer: Tensor) -> Tensor:
        return torch.zeros_like(buffer, device=device) if buffer.is_meta else buffer

    replace_tensors(model, lambda _, kept: kept, allocated)
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        model.initialize_weights()


def pinned_revision(name: str, place: dict[str, Any]) -> Any:
    """The commit of a hub model, for which the cache also knows the files that it lacks."""
    from transformers.utils import hub

    revision = place.get("revision")
    options = {
        key: place[key] for key in ("cache_dir", "local_files_only", "token") if key in place
    }
    resolve = getattr(hub, "resolve_revision", None)
    return revision if resolve is None else resolve(name, revision, **options)


def has_adapter(model: Any) -> bool:
    """Whether transformers itself has put one of peft's adapters into the model."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


class ReadingStep:
    """A call of the step of transformers' `from_pretrained` that reads files into a model.

    Attributes:
        model: The model, with its parameters on the meta device.
        files: The files of its weights, or of its adapter.
        index: The file of each tensor, if there are several.
        transforms: The renamings and conversions from the stored names to the model's.
        is_adapter: Whether the files hold only a part of the model.
        ignores_mismatches: Whether a tensor of another shape is to be drawn anew.
    """

    def __init__(
        self,
        original: Callable[..., Any],
        model: Any,
        state_dict: Any,
        checkpoint_files: list[str],
        load_config: Any,
        **options: Any,
    ) -> None:
        self.model, self.files = model, checkpoint_files
        self.index = (load_config.sharded_metadata or {}).get("weight_map")
        self.transforms = load_config.weight_mapping or []
        self.is_adapter = options.get("expected_keys") is not None
        self.ignores_mismatches = load_config.ignore_mismatched_sizes
        on_meta = dataclasses.replace(load_config, device_map={"": "meta"})
        self._original = partial(original, model, load_config=on_meta, **options)

    def run(self, tensors: dict[str, Tensor]) -> Any:
        """Have transformers load meta `tensors`. Gives its lists of missing and unexpected keys."""
        from transformers import core_model_loading

        with _replaced(core_model_loading, "tqdm", lambda _, items, **__: items):
            return self._original(tensors, self.files)[0]


@contextmanager
def loading_steps_replaced(
    take_quantization: Callable[[Any], None],
    check_download: Callable[[str, str], None],
    read: Callable[[ReadingStep], Any],
) -> Iterator[None]:
    """In the block, `from_pretrained` calls these.

    Args:
        take_quantization: Gets the config, in place of transformers' quantisers.
        check_download: Gets a hub model's name and that of a file, before the file is fetched.
        read: Replaces the reading of the weights. It gives what `ReadingStep.run` gave it.
    """
    from transformers import modeling_utils

    def no_quantizer(_: Any, config: Any, asked: Any, device_map: Any, *__: Any, **___: Any) -> Any:
        take_quantization(config)
        return None, config, device_map

    def fetch(original: Any, name: Any, file: str, *args: Any, **kwargs: Any) -> Any:
        check_download(str(name), file)
        return original(name, file, *args, **kwargs)

    def load(*args: Any, **kwargs: Any) -> Any:
        return read(ReadingStep(*args, **kwargs)), None

    with (
        _replaced(modeling_utils, "get_hf_quantizer", no_quantizer),
        _replaced(modeling_utils, "cached_file", fetch),
        _replaced(modeling_utils.PreTrainedModel, "_load_pretrained_model", load),
        _replaced(modeling_utils.PreTrainedModel, "_adjust_bias", _pad_only_a_short_bias),
    ):
        yield


def _pad_only_a_short_bias(pad: Callable, model: Any, head: nn.Module, *args: Any) -> None:
    """Tying pads a head's bias even by no rows, and the copy would count as a changed weight."""
    bias = getattr(head, "bias", None)
    if not isinstance(bias, Tensor):
        return pad(model, head, *args)
    before = bias.data
    pad(model, head, *args)
    if bias.shape == before.shape:
        bias.data = before


@contextmanager
def _replaced(holder: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """In the block and on this thread, a call of `name` is one of `function(original, ...)`."""
    if name not in vars(holder):
        raise _unknown_version(f"it has no {name}")
    held, original, thread = vars(holder)[name], getattr(holder, name), threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        chosen = partial(function, original) if threading.get_ident() == thread else original
        return chosen(*args, **kwargs)

    setattr(holder, name, staticmethod(call) if isinstance(held, staticmethod) else call)
    try:
        yield
    finally:
        setattr(holder, name, held)


def _unknown_version(cause: object) -> NotImplementedError:
    return NotImplementedError(
        "tpcomm.from_pretrained does not know this version of transformers: load the model "
        f"with transformers, and give it to tpcomm.parallelize ({cause})"
    )


class Conversion(NamedTuple):
    """How transformers makes one or more of a model's tensors from those in its files.

    Attributes:
        converter: None for a tensor that is only renamed.
        stored: The names in the files, in a list for each of the converter's patterns.
    """

    converter: Any
    stored: dict[str, list[str]]

    def stacks(self) -> bool:
        """Whether it stacks each list along dimension 0, and then at most joins the stacks."""
        first, *others = self.converter.operations
        kinds = [type(each).__name__ for each in (first, *others)]
        known = kinds in (["MergeModulelist"], ["MergeModulelist", "Concatenate"])
        return known and first.dim == 0 and (bool(others) or len(self.stored) == 1)

    def joined_dim(self) -> int:
        """For one that `stacks`: the dimension along which the stacks are joined."""
        return self.converter.operations[-1].dim

    def lists(self) -> list[list[str]]:
        """`stored`, in the converter's order."""
        return [self.stored[each] for each in self.converter.source_patterns if each in self.stored]

    def run(self, model: Any, first: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """All the tensors that it makes, by name. `first` is the name that it is filed under."""
        converter = copy.deepcopy(self.converter)
        for pattern, names in self.stored.items():
            for name in names:
                converter.add_tensor(first, name, pattern, partial(read, name))
        made = converter.convert(first, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def conversions(
    model: Any, stored: Iterable[str], transforms: list[Any] | None
) -> dict[str, Conversion]:
    """The conversions by the first tensor that each makes. `transforms` default to the model's."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import (
            WeightConverter,
            dot_natural_key,
            rename_source_key,
        )
    except ImportError as error:
        raise _unknown_version(error) from error
    transforms = get_model_conversion_mapping(model) if transforms is None else transforms
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    state, prefix = model.state_dict(keep_vars=True), model.base_model_prefix
    found: dict[str, Conversion] = {}
    for name in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, prefix, state)
        if target not in state and name in state:
            target, pattern = rename_source_key(name, [], [], prefix, state)
        if target in state:
            conversion = found.setdefault(target, Conversion(by_pattern.get(pattern), {}))
            conversion.stored.setdefault(pattern or "", []).append(name)
    return found
