"""The public class: the network, with loading and generation."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tpcomm.agreement import require_same
from tpcomm.llama import generation, loading
from tpcomm.llama.config import LlamaConfig
from tpcomm.llama.model import Network
from tpcomm.llama.sampling import Sampler
from tpcomm.resolve import CommLike, resolve
from tpcomm.sharding import split_sizes


class Llama(Network):
    """A Llama split over a communicator's ranks. Use `from_pretrained` or `from_config`."""

    @classmethod
    def from_pretrained(
        cls,
        name_or_dir: str | os.PathLike[str],
        dtype: torch.dtype | None = None,
        *,
        revision: str | None = None,
        progress: loading.Progress | None = None,
        comm: CommLike = None,
    ) -> "Llama":
        """Reads this rank's shard of a transformers checkpoint onto the communicator's device.

        `dtype` defaults to that of the stored weights. `progress` gets the bytes done and in all.
        """
        from tpcomm.llama import files  # needs the llama extra, which from_config does not

        comm = resolve(comm)
        folder = files.find_folder(name_or_dir, revision)
        config, weights = files.read_config(folder), files.Weights(folder)
        model = cls(loading.settle_tying(config, weights), comm)
        loading.load_weights(model, weights, dtype, progress)
        return model.eval()

    @classmethod
    def from_config(
        cls,
        config: LlamaConfig,
        dtype: torch.dtype = torch.float32,
        *,
        seed: int = 0,
        comm: CommLike = None,
    ) -> "Llama":
        """A model of random weights, which depend on `seed` but not on the rank count."""
        model = cls(config, resolve(comm))
        loading.draw_weights(model, dtype, seed)
        return model.eval()

    def generate(
        self,
        ids: Tensor | Sequence[int] | Sequence[Sequence[int]],
        max_new_tokens: int,
        temperature: float = 0.0,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        ignore_eos: bool = False,
        *,
        on_tokens: generation.OnTokens | None = None,
    ) -> Any:
        """Collective. The prompts and their new tokens, the same on every rank.

        A tensor gives a tensor, padded after a stop; lists, which may differ in length, give
        lists. Temperature 0 is greedy. `on_tokens` gets each step's tokens as they are chosen.
        """
        config = self.config
        given: Any = ids.tolist() if isinstance(ids, Tensor) else ids
        single = isinstance(given, Sequence) and len(given) > 0 and isinstance(given[0], int)
        prompts = generation.checked_prompts([given] if single else given, max_new_tokens, config)
        sizes = split_sizes(config.vocab_size, self.comm.size)
        sampler = Sampler(self.comm, sizes, temperature, top_p, top_k, seed)
        stop_ids = () if ignore_eos else config.stop_ids
        arguments = {
            "prompts": prompts,
            "max_new_tokens": int(max_new_tokens),
            "temperature": float(temperature),
            "stop_ids": stop_ids,
        }
        # Different prompts of one length would otherwise give nonsense, and no error.
        require_same(self.comm, arguments, "give `generate` the same arguments on every rank")
        texts = generation.continue_prompts(
            self, prompts, max_new_tokens, sampler, stop_ids, on_tokens
        )
        if not isinstance(ids, Tensor):
            return texts[0] if single else texts
        # Only a stop leaves a row short, so there is a stop id whenever padding is needed.
        pad = list(stop_ids[:1]) if config.pad_token_id is None else [config.pad_token_id]
        longest = max(map(len, texts), default=ids.shape[-1])
        padded = [text + pad * (longest - len(text)) for text in texts]
        result = torch.tensor(padded, dtype=torch.int64, device=ids.device)
        return result.view(*ids.shape[:-1], longest)

    def original_state(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Whole tensors under transformers' names: views of the merged ones that `state` has."""
        original: dict[str, Tensor] = {}
        for name, tensor in state.items():
            if parts := self.config.merged_parts(name):
                original.update(zip(parts, tensor.split(list(parts.values())), strict=True))
            else:
                original[name] = tensor
        return original
