"""Gives every rank the values that rank 0 holds."""

import itertools

import torch
from torch import nn

from tpcomm.communicator import Communicator
from tpcomm.nn.layout import layouts
from tpcomm.transports.operands import check_tensor


@torch.no_grad()
def share_state(model: nn.Module, comm: Communicator) -> None:
    """Collective. Rank 0's buffers and unsplit parameters, so that any seeds will do."""
    records = layouts(model)
    tensors = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
    tensors = {n: t for n, t in tensors.items() if n not in records or records[n].split is None}
    for name, tensor in tensors.items():
        try:
            check_tensor(tensor)
        except TypeError as error:
            raise TypeError(f"cannot shard a model with {name}: {error}") from None
    for tensor in tensors.values():
        if comm.size > 1 and not tensor.is_meta:
            first = comm.broadcast_(tensor.clone(memory_format=torch.contiguous_format))
            if not torch.equal(first, tensor):  # a write would copy pages mapped from a checkpoint
                tensor.data = first


def share_rng(comm: Communicator) -> None:
    """Collective. Rank 0's random state, on the CPU and on the communicator's GPU."""
    torch.set_rng_state(comm.broadcast_(torch.get_rng_state()))
    if comm.device.type == "cuda":
        state = comm.broadcast_(torch.cuda.get_rng_state(comm.device))
        torch.cuda.set_rng_state(state, comm.device)
