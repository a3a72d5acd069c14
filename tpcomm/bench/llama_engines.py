"""The ways to run a Llama that `bench llama` compares, behind one interface."""

import contextlib
import copy
import itertools
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from tpcomm.bench import baselines, machine
from tpcomm.communicator import Communicator
from tpcomm.decode.sampling import Sampler
from tpcomm.llama import Llama
from tpcomm.llama.decoder import Decoder
from tpcomm.nn import full_state_dict
from tpcomm.sharding import Parts
from tpcomm.transports.base import Capabilities, Transport


class Engine(ABC):
    """Token ids are on the CPU. `prefill` and `step` end by choosing tokens, on the host."""

    setting: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
    times_its_steps = False  # `step` makes several tokens, and gives the seconds between two

    @abstractmethod
    def logits(self, ids: Tensor) -> Tensor | None:
        """[batch, 2, vocabulary]: after a prefill of all but the last ids, and after those."""

    @abstractmethod
    def prefill(self, ids: Tensor) -> None: ...

    @abstractmethod
    def invent_context(self, batch: int, length: int) -> None:
        """Fills the cache with random values, which take as long to read as real ones."""

    @abstractmethod
    def rewind(self) -> None:
        """Back to the end of the invented context."""

    @abstractmethod
    def step(self, tokens: list[int]) -> float | None: ...

    @abstractmethod
    def drop_context(self) -> None: ...


class Own(Engine):
    def __init__(self, model: Llama) -> None:
        self._model, self._sizes = model, model.lm_head.split.sizes
        self._sampler = Sampler(model.comm, self._sizes, 0, None, None, None)

    def logits(self, ids: Tensor) -> Tensor:
        with contextlib.closing(Decoder(self._model, *ids.shape)) as decoder:
            prefilled = decoder.prefill(ids[:, :-1].tolist())
            decoder.step(ids[:, -1].tolist())  # records; what is timed, and so checked, is a replay
            decoder.positions.sub_(1)
            mine = torch.stack([prefilled, decoder.step(ids[:, -1].tolist())], dim=1)
        # Summed, since torch.distributed gathers only equal parts.
        before = sum(self._sizes[: self._model.comm.rank])
        whole = mine.new_zeros(len(ids), 2, sum(self._sizes))
        whole[..., before : before + mine.shape[-1]] = mine
        return self._model.comm.all_reduce_(whole)

    def prefill(self, ids: Tensor) -> None:
        self._choose(
            Decoder(self._model, len(ids), ids.shape[1], greedy=True).prefill(ids.tolist())
        )

    def invent_context(self, batch: int, length: int) -> None:
        self._decoder, self._length = Decoder(self._model, batch, length + 1, True), length
        first, *others = self._decoder.caches
        first.normal_()
        for cache in others:
            cache.copy_(first)
        for _ in range(2):  # the first step is recorded, and on a GPU the second is captured
            self.rewind()
            self.step([0] * batch)

    def start(self, ids: Tensor, capacity: int) -> Decoder:
        """`invent_context` with a real prompt, and room for more steps. Close the result."""
        self._decoder, self._length = Decoder(self._model, len(ids), capacity, True), ids.shape[1]
        self.step(self._choose(self._decoder.prefill(ids.tolist())))  # which is recorded
        return self._decoder

    def rewind(self) -> None:
        self._decoder.positions.fill_(self._length)

    def step(self, tokens: list[int]) -> None:
        self._choose(self._decoder.step(tokens))

    def _choose(self, candidates: Tensor) -> list[int]:
        self._model.comm.synchronize(messages=False)  # unlike tolist, it has a deadline
        return self._sampler.tokens(candidates.tolist())

    def drop_context(self) -> None:
        self._decoder.close()
        self._model.release_decoder()
        del self._decoder


@contextlib.contextmanager
def over_torch_distributed(model: Llama) -> Iterator[Engine]:
    """Collective. The same weights and local kernels, with torch's default group between them."""
    comm = model.comm
    group = comm.group.subgroup(range(comm.size))
    assert group is not None
    transport = _TorchDistributed(group)
    transport.capabilities = Capabilities(capturable=comm.device.type == "cuda")
    with Communicator(comm.device, transport, transport) as other:
        kept: dict[int, Any] = {id(each): each for each in model.parameters()}
        yield Own(copy.deepcopy(model, {**kept, id(comm): other}))


class _TorchDistributed(Transport):
    """What a Llama uses in inference: sums, and gathers of equal parts."""

    name = "torch.distributed"

    def all_reduce(self, src: Tensor, dst: Tensor, op: str) -> None:
        dist.all_reduce(dst.copy_(src))

    def all_gather(self, src: Tensor, dst: Tensor, parts: Parts) -> None:
        baselines.all_gather(dst.view(-1), src.view(-1))

    def close(self) -> None:
        """The group belongs to the caller."""

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("inference makes no such call")

    broadcast = reduce_scatter = all_to_all = send = recv = barrier = split = fail = _refuse


class Transformers(Engine):
    """A transformers model's greedy `generate`, with its default attention and cache."""

    times_its_steps = True

    def __init__(self, model: Any, device: torch.device) -> None:
        from transformers import GenerationConfig

        never = model.config.vocab_size  # looked for at each step, as an end token is
        model.generation_config = GenerationConfig(eos_token_id=never, pad_token_id=0)
        self._model, self._device = model, device

    def _generate(self, ids: Tensor, tokens: int, **options: Any) -> Any:
        ids = ids.to(self._device)
        options |= {"attention_mask": torch.ones_like(ids), "return_dict_in_generate": True}
        return self._model.generate(ids, max_new_tokens=tokens, **options)

    def logits(self, ids: Tensor) -> Tensor:
        def given(row: int, _: Tensor) -> list[int]:
            return [int(ids[row, -1])]

        out = self._generate(ids[:, :-1], 2, output_logits=True, prefix_allowed_tokens_fn=given)
        return torch.stack(out.logits, dim=1)

    def prefill(self, ids: Tensor) -> None:
        self._generate(ids, 1).sequences[:, -1].tolist()

    def invent_context(self, batch: int, length: int) -> None:
        from transformers import Cache

        out = self._generate(torch.zeros(batch, 1, dtype=torch.int64), 1)
        # The cache's name differs between versions.
        self._cache = {name: each for name, each in out.items() if isinstance(each, Cache)}
        (self._layers,) = (each.layers for each in self._cache.values())
        like = self._layers[0].keys
        # One tensor serves all layers, since the first token gives each a copy of its own.
        self._context = like.new_empty(*like.shape[:2], length, like.shape[3]).normal_()

    def rewind(self) -> None:
        for layer in self._layers:
            layer.keys = layer.values = self._context

    def step(self, tokens: list[int]) -> float:
        batch, _, length, _ = self._context.shape
        clock, ids = _Clock(), torch.tensor(tokens)[:, None].repeat(1, length + 1)
        self._generate(ids, 9 if batch * length <= 4096 else 3, streamer=clock, **self._cache)
        self.rewind()  # frees the copies
        return statistics.median(b - a for a, b in itertools.pairwise(clock.times[1:]))

    def drop_context(self) -> None:
        del self._cache, self._layers, self._context


class _Clock:
    """A streamer. It notes when the prompt, and then each token, reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class _Idle(Engine):
    """A rank that waits while rank 0 runs a one-process baseline."""

    def _nothing(self, *args: Any, **options: Any) -> None:
        pass

    logits = prefill = invent_context = rewind = step = drop_context = _nothing


def transformers_alone(
    comm: Communicator, folder: Path, dtype: torch.dtype, cpus: list[int]
) -> Engine:
    """On rank 0, which is lent `cpus`."""
    if comm.rank != 0:
        return _Idle()
    engine = Transformers(_load(folder, dtype).to(comm.device), comm.device)
    engine.setting = lambda: machine.on_cpus(cpus)
    return engine


def transformers_with_weights_of(model: Llama) -> Engine:
    return Transformers(transformers_copy(model), model.device)


def transformers_copy(model: Llama) -> Any:
    """For a Llama on one rank that has no checkpoint, and default options but for its sizes."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
    others = "num_key_value_heads head_dim max_position_embeddings rms_norm_eps"
    names = *sizes.split(), *others.split()
    config = LlamaConfig(**{name: getattr(model.config, name) for name in names})
    theirs = LlamaForCausalLM.from_pretrained(
        None, config=config, state_dict=full_state_dict(model), dtype=model.dtype
    )
    return theirs.to(model.device)


def transformers_parallelized(
    comm: Communicator, folder: Path, dtype: torch.dtype, format: str
) -> Engine:
    """Collective. transformers' model from `tpcomm.from_pretrained`, with weights in `format`."""
    from tpcomm.integrations import from_pretrained

    quantize = None if format == "dense" else format
    model = from_pretrained(folder, dtype=dtype, quantize=quantize, comm=comm)
    return Transformers(model, comm.device)


def transformers_parallel(comm: Communicator, folder: Path, dtype: torch.dtype) -> Engine:
    """Collective. transformers' own tensor parallelism, on torch's default group."""
    from transformers.distributed import DistributedConfig

    split = DistributedConfig(tp_size=comm.size)
    return Transformers(_load(folder, dtype, distributed_config=split), comm.device)


def _load(folder: Path, dtype: torch.dtype, **options: Any) -> Any:
    from transformers import AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, trust_remote_code=False, **options
    )
