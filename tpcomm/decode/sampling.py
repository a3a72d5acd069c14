"""Choosing the next token from logits that are split over the ranks."""

import math
import operator
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tpcomm.communicator import Communicator

_LIKELY_NUCLEUS = 256  # sorting this many candidates is usually enough for top_p
_NOT_FINITE = -1


def check_sampling(temperature: float, top_p: float | None, top_k: int | None) -> None:
    """Raise `ValueError` for a sampling option that is out of its range."""
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be 0 or more, not {temperature}")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")
    if top_k is not None and operator.index(top_k) < 1:
        raise ValueError(f"top_k must be 1 or more, not {top_k}")


class Sampler:
    """Gives every rank the same tokens. Only rank 0's seed or random state decides them.

    Args:
        comm: The ranks.
        vocab_sizes: The length of each rank's run of the vocabulary.
        temperature, top_p, top_k, seed: As in `Llama.generate`.
    """

    def __init__(
        self,
        comm: Communicator,
        vocab_sizes: Sequence[int],
        temperature: float,
        top_p: float | None,
        top_k: int | None,
        seed: int | None,
    ) -> None:
        check_sampling(temperature, top_p, top_k)
        self._comm = comm
        self._sizes = vocab_sizes
        self._temperature, self._top_p, self._top_k = temperature, top_p, top_k
        self._generator = None
        if seed is not None:
            self._generator = torch.Generator().manual_seed(operator.index(seed) % 2**64)

    @property
    def greedy(self) -> bool:
        """Whether `best_candidates` are all that it needs of the logits."""
        return not self._temperature

    def choose(self, out: Tensor) -> Tensor:
        """Collective. What `tokens` needs, on the device of `out`, which it does not wait for.

        Args:
            out: If `greedy`, the `best_candidates`, which are that already. Else this rank's
                logits, [batch, its vocabulary], and the result is a token for each row.
        """
        if self.greedy:
            return out
        whole = self._comm.all_gather(out, dim=1, sizes=self._sizes)
        # Every rank draws, so that random states which are equal stay so.
        uniform = torch.rand(
            len(whole), 1, dtype=torch.float64, device="cpu", generator=self._generator
        )
        if self._comm.rank == 0:
            if not whole.is_cpu:  # a copy from pageable memory would wait for the stream
                uniform = uniform.pin_memory().to(whole.device, non_blocking=True)
            tokens = self._draw(whole.double(), uniform)
        else:
            tokens = torch.empty(len(whole), dtype=torch.int64, device=whole.device)
        return self._comm.broadcast_(tokens)

    def tokens(self, choice: list) -> list[int]:
        """Each row's token, from the values of `choose`. A greedy tie goes to the lowest id.

        Raises:
            ValueError: A row's best logit is infinite, or it has a NaN.
        """
        if not self.greedy:
            return _checked(choice)
        tokens, batch = [], len(choice) // self._comm.size
        for offers in (choice[row::batch] for row in range(batch)):
            best, token = max(offers, key=operator.itemgetter(0))
            finite = math.isfinite(best) and not any(math.isnan(each) for each, _ in offers)
            tokens.append(int(token) if finite else _NOT_FINITE)
        return _checked(tokens)

    def _draw(self, logits: Tensor, uniform: Tensor) -> Tensor:
        best = logits.amax(dim=1, keepdim=True)
        weights = ((logits - best) / self._temperature).exp()
        ids = None
        if self._top_k is not None:
            weights, ids = weights.topk(min(self._top_k, weights.shape[1]))
        if self._top_p is not None and self._top_p < 1:
            weights, order = _nucleus(weights, self._top_p)
            ids = order if ids is None else ids.gather(1, order)
        bounds = weights.cumsum(dim=1)
        # The first bound above the draw; a token of weight zero is never the first.
        chosen = torch.searchsorted(bounds, uniform * bounds[:, -1:], right=True)
        chosen = chosen.clamp(max=bounds.shape[1] - 1)
        tokens = chosen if ids is None else ids.gather(1, chosen)
        return tokens.where(best.isfinite(), _NOT_FINITE).flatten()


def best_candidates(logits: Tensor, comm: Communicator, vocab_sizes: Sequence[int]) -> Tensor:
    """Collective. Each rank's best logit of each row, and its id: [ranks * batch, 2] in fp64.

    On a GPU nothing in it waits for the host, so a CUDA graph can hold it.
    """
    return comm.all_gather(_best_of_rows(logits, sum(vocab_sizes[: comm.rank])))


def winners(candidates: Tensor, ranks: int) -> Tensor:
    """What `Sampler.tokens` makes of `best_candidates`, on their device: [batch, 1] in fp64."""
    values, ids = candidates.unflatten(0, (ranks, -1)).unbind(2)
    return ids.gather(0, values.argmax(0, keepdim=True)).T


def _checked(tokens: list[int]) -> list[int]:
    if _NOT_FINITE in tokens:
        raise ValueError(
            "the model's logits are not finite: its weights are damaged, "
            "or it needs a dtype of wider range"
        )
    return tokens


def _best_of_rows(logits: Tensor, first_id: int) -> Tensor:
    """[batch, 2] in fp64: each row's first largest value, or NaN if it has one, and its id."""
    if not logits.is_cpu:
        value, index = logits.max(dim=1)
        return torch.stack([value.double(), (index + first_id).double()], dim=1)
    # NumPy's argmax is vectorised, and torch's is not.
    rows = (logits.float() if logits.itemsize < 4 else logits).numpy()
    pairs = [(row[best := row.argmax()], best + first_id) for row in rows]
    return torch.from_numpy(np.array(pairs, dtype=np.float64))


def _nucleus(weights: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """The largest weights and their indices; zero past the fewest that reach `top_p` of a row."""
    needed = top_p * weights.sum(dim=1, keepdim=True)
    largest, order = weights.topk(min(_LIKELY_NUCLEUS, weights.shape[1]))
    too_few = (largest.sum(dim=1, keepdim=True) < needed).any()
    if largest.shape != weights.shape and (not weights.is_cpu or too_few):  # a GPU is not asked
        likely = order
        largest, order = weights.sort(descending=True)
        first = order[:, :_LIKELY_NUCLEUS]  # `topk` may order equal weights otherwise
        first.copy_(first.where(too_few, likely))
    return largest * (largest.cumsum(dim=1) - largest < needed), order
