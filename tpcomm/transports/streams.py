"""Selecting a CUDA stream from any thread."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def using_stream(stream: "torch.cuda.Stream | torch.cpu.Stream") -> Iterator[None]:
    """Put torch's work inside the block on `stream`. A CPU stream changes nothing.

    `torch.cuda.stream` alone ends by selecting the thread's earlier device. For a new thread that
    is GPU 0, where it would make a context.
    """
    if isinstance(stream, torch.cpu.Stream):
        yield
        return
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield
