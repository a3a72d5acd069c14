"""`tpcomm.from_pretrained`: shards a model that has no memory yet, and then reads the shards."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import find_adapter_config_file, is_peft_available

from tpcomm.agreement import require_same, together
from tpcomm.checkpoint import filling, hub
from tpcomm.checkpoint.pretrained import is_gguf_path, missing_config, read_json, weight_files
from tpcomm.checkpoint.safetensors_files import read_safetensors
from tpcomm.checkpoint.sources import Source
from tpcomm.communicator import Communicator
from tpcomm.integrations.transformers.sources import find_sources
from tpcomm.integrations.transformers.unread import ADVICE, UnreadLoader
from tpcomm.kernels.memory import release_unused
from tpcomm.kernels.quantized import GROUP, check_format
from tpcomm.nn import layouts
from tpcomm.nn.quantization import layer_formats
from tpcomm.sharder.convert import parallelize
from tpcomm.sharder.transformers import private
from tpcomm.sharder.transformers.attention import use_kernel

_MAX_ADAPTER_CONFIG_BYTES = 2**24
# Values of peft's `init_lora_weights` that leave the base model as it is.
_STARTS_THAT_KEEP_WEIGHTS = (True, False, "gaussian", "eva", "orthogonal")
_HUB_KEYWORDS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
_GGUF = "tpcomm.llama.Llama.from_pretrained reads GGUF files"
_PLACED = "tpcomm splits the model, and puts each shard on its communicator's device"
_REFUSED_KEYWORDS = {
    **dict.fromkeys(["device_map", "max_memory", "offload_folder"], _PLACED),
    **dict.fromkeys(["distributed_config", "device_mesh", "tp_plan", "tp_size"], _PLACED),
    **dict.fromkeys(["state_dict", "use_kernels", "kernel_config"], ADVICE),
    "quantization_config": "give quantize='int8' or 'int4'",
    "gguf_file": _GGUF,
}


def load_sharded(
    name_or_dir: str | os.PathLike[str],
    model_class: Any,
    quantize: str | None,
    sharding: dict[str, Any],
    keywords: dict[str, Any],
    comm: Communicator,
) -> Any:
    """Collective. See `tpcomm.from_pretrained`. `sharding` has the keywords of `parallelize`."""
    if quantize is not None:
        check_format(quantize)
    keywords = _checked(keywords, comm.device)
    wants_info = keywords.pop("output_loading_info", False)
    loader, found = UnreadLoader(), list[Any]()

    def find() -> None:
        with _quiet(comm.rank):
            name = os.path.expanduser(name_or_dir)
            found.extend(_unread_model(loader, name, model_class, keywords))

    together(comm, find, patient=True)
    require_same(comm, {"checkpoints": loader.fingerprints}, "load the same files on every rank")
    model, sources, info = found
    parallelize(model, mlp_unit=1 if quantize is None else GROUP, comm=comm, **sharding)
    if keywords.get("attn_implementation") is not None:  # even "sdpa" is then the user's choice
        use_kernel(model, False)
    together(comm, partial(_fill, model, sources, quantize, comm), patient=True)
    return (model, info) if wants_info else model


def read_shards(model: Any, folder: Path, comm: Communicator) -> None:
    """Collective. Overwrite a sharded model's weights with those that `save_pretrained` wrote."""

    def read() -> None:
        sources = find_sources(model, read_safetensors(*weight_files(folder)))
        records = layouts(model)
        names = model.named_parameters(remove_duplicate=False)
        stored = {parameter: sources[name] for name, parameter in names if name in sources}
        for name, parameter in model.named_parameters():
            if parameter not in stored:
                raise ValueError(f"the weights in {folder} lack {name}")
            sources[name] = stored[parameter]
            sources[name].require(records[name].shape, parameter.dtype)
        filling.read(model, sources, comm.rank)

    together(comm, read, patient=True)


def _checked(keywords: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """The keywords for transformers."""
    keywords = {"trust_remote_code": False, **keywords}
    if keywords.get("revision") is None:
        keywords.pop("revision", None)
    placement = keywords.get("device_map")
    if isinstance(placement, dict) and list(placement) == [""]:
        placement = placement[""]
    if placement in ("auto", device.type, str(device), device, device.index):
        keywords.pop("device_map", None)
    for name, remedy in _REFUSED_KEYWORDS.items():
        if keywords.pop(name, None) not in (None, False):
            raise ValueError(f"tpcomm.from_pretrained does not take this {name}=: {remedy}")
    return keywords | {"use_kernels": False}


@contextmanager
def _quiet(rank: int) -> Iterator[None]:
    """Only rank 0 shows its downloads, and transformers' report of the load."""
    log = transformers.logging
    with ExitStack() as stack:
        stack.enter_context(hub.bars_on_first(rank))
        if rank != 0:
            stack.callback(log.set_verbosity, log.get_verbosity())
            log.set_verbosity_error()
        yield


def _unread_model(
    loader: UnreadLoader, name: str, model_class: Any, keywords: dict[str, Any]
) -> tuple[Any, dict[str, Source], dict[str, Any]]:
    """The model with its stored parameters on the meta device, their sources, and the report."""
    if is_gguf_path(name):
        raise ValueError(f"{name} is neither a folder nor a hub name. {_GGUF}")
    if name.startswith(("/", ".")) and not os.path.isdir(name):
        raise FileNotFoundError(f"{name!r} is not a folder")
    hub_options = {key: keywords[key] for key in _HUB_KEYWORDS if key in keywords}
    base = _base_model(name, hub_options)
    model_class = model_class or _named_class(base, hub_options, keywords)
    load = partial(model_class.from_pretrained, name, output_loading_info=True, **keywords)
    model, info = loader.run(load)
    sources = loader.sources(model)
    # Buffers are small, and the check of the plan runs on their values.
    for path, buffer in list(model.named_buffers(remove_duplicate=False)):
        if path in sources:
            holder, _, own = path.rpartition(".")
            setattr(model.get_submodule(holder), own, sources.pop(path).whole().to(buffer.dtype))
    return model, sources, info


def _base_model(name: str, hub_options: dict[str, Any]) -> str:
    """`name`, or if it holds only an adapter, the model that the adapter is for."""
    pinned = hub_options | {"revision": private.pinned_revision(name, hub_options)}
    if (adapter := find_adapter_config_file(name, **pinned)) is None:
        return name
    if not is_peft_available():  # transformers would leave the adapter out
        raise ImportError(f"{name} holds an adapter, which needs peft: pip install 'tpcomm[train]'")
    config = read_json(Path(adapter), _MAX_ADAPTER_CONFIG_BYTES)
    if (start := config.get("init_lora_weights", True)) not in _STARTS_THAT_KEEP_WEIGHTS:
        raise ValueError(
            f"the adapter's init_lora_weights={start!r:.80} changes the model's weights: {ADVICE}"
        )
    if Path(name, "config.json").exists():
        return name
    base = config.get("base_model_name_or_path")
    if not base:
        raise ValueError(f"{adapter} has no base_model_name_or_path")
    return str(base)


def _named_class(name: str, hub_options: dict[str, Any], keywords: dict[str, Any]) -> Any:
    """The class that the model's config names."""
    given = keywords.get("config") or name
    if isinstance(given, transformers.PreTrainedConfig):
        config = given.to_dict()
    elif not (config := transformers.PreTrainedConfig.get_config_dict(given, **hub_options)[0]):
        raise missing_config(Path(given, hub_options.get("subfolder", "")))
    named = (config.get("architectures") or ["AutoModelForCausalLM"])[0]
    is_remote = keywords["trust_remote_code"] and config.get("auto_map")
    if is_remote or not hasattr(transformers, named):
        raise ValueError(
            f"the config names {named}, which is not transformers' own: give model_class, such as "
            "AutoModelForCausalLM"
        )
    return getattr(transformers, named)


def _fill(model: Any, sources: dict[str, Source], quantize: str | None, comm: Communicator) -> None:
    release_unused()  # what the check of the plan took
    formats = [] if quantize is None else layer_formats(model, quantize)
    options = {"unit": "B", "unit_scale": True, "disable": comm.rank != 0}
    with transformers.logging.tqdm(desc="Loading rank 0's shard", **options) as bar:
        shown = 0

        def advance(done: int, total: int) -> None:
            nonlocal shown
            bar.total = total
            bar.update(done - shown)
            shown = done

        filling.fill(model, sources, formats, comm, advance)
