"""Running a network over a KV cache: the prompts at once, then a token at a time."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tpcomm.kernels.definitions import causal_attention
from tpcomm.llama import fusion, memory
from tpcomm.llama.model import Attend, Network
from tpcomm.ops.local import cached_attention

_PREFILL_TOKENS = 1024  # short prompts are padded and run together, up to this many positions


class Decoder:
    """`batch` sequences of up to `capacity` tokens. Use it under `no_grad`, and close it.

    `prefill` and `step` are collective, and give this rank's logits for each sequence's next token.
    """

    def __init__(self, network: Network, batch: int, capacity: int) -> None:
        heads, device = network.heads, network.device
        self._network = network
        self._rotary = network.rotary_table(capacity)
        shapes = [(batch, 2, heads.kv, capacity, heads.dim)] * len(network.model.layers)
        self.caches = memory.zeros(shapes, network.dtype, device)
        self._tokens, self.positions = torch.zeros(2, batch, dtype=torch.int64, device=device)
        self._embed = network.model.embed_tokens
        self._layers = [fusion.layer(layer) for layer in network.model.layers]
        self._head = fusion.head(network.model.norm, network.lm_head)
        self._attends = [self._attend_to(cache) for cache in self.caches]
        self._native = fusion.native_step(
            network, self._layers, self.caches, self._rotary, self.positions
        )
        self._graph: torch.cuda.CUDAGraph | None = None

    def prefill(self, prompts: Sequence[list[int]]) -> Tensor:
        lengths = [len(prompt) for prompt in prompts]
        self.positions.copy_(torch.tensor(lengths, device="cpu"))
        together, last_states = max(1, _PREFILL_TOKENS // max(lengths)), []
        for first in range(0, len(prompts), together):
            rows = slice(first, first + together)
            # Padding follows a prompt, so it is never attended to, and later tokens overwrite it.
            longest = max(lengths[rows])
            ids = [prompt + prompt[-1:] * (longest - len(prompt)) for prompt in prompts[rows]]
            x = self._embed(torch.tensor(ids, device=self.positions.device))
            attend = partial(causal_attention, rotary=self._rotary, heads=self._network.heads)
            for layer, cache in zip(self._layers, self.caches, strict=True):
                x = layer(x, partial(attend, cache=cache[rows]))
            last_states.append(x[torch.arange(len(x), device=x.device), self.positions[rows] - 1])
        return self._head(torch.cat(last_states))

    def step(self, tokens: list[int]) -> Tensor:
        """On a GPU, the next call overwrites the result."""
        if (hidden := self._native(tokens)) is not None:
            logits = self._head(hidden)
        else:
            self._tokens.copy_(torch.tensor(tokens, device="cpu"))
            logits = self._replay() if self._tokens.is_cuda else self._forward()
        self.positions += 1
        return logits

    def close(self) -> None:
        """NCCL cannot close a communicator while a graph holds its collectives."""
        if self._graph is not None:
            self._graph.reset()
            self._graph = None

    def _forward(self) -> Tensor:
        """Reads only tensors that stay in place, and gives the same result when repeated."""
        x = self._embed(self._tokens)
        for layer, attend in zip(self._layers, self._attends, strict=True):
            x = layer(x, attend)
        return self._head(x)

    def _replay(self) -> Tensor:
        with torch.cuda.device(self._tokens.device):
            if self._graph is None:
                self._capture()
            assert self._graph is not None
            self._graph.replay()
        return self._replayed_logits

    def _capture(self) -> None:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._forward()  # cuBLAS and NCCL set themselves up on first use, which a graph forbids
            self._network.comm.synchronize(messages=False)
        self._graph = torch.cuda.CUDAGraph()
        # thread_local: NCCL's threads and the watchdog go on calling CUDA meanwhile.
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._replayed_logits = self._forward()

    def _attend_to(self, cache: Tensor) -> Attend:
        rotary, heads, positions = self._rotary, self._network.heads, self.positions
        return lambda qkv: cached_attention(qkv, rotary, heads, cache, positions)
