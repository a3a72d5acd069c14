"""The unsharded model's `state_dict`, from the shards."""

import torch
from torch import Tensor, nn

from tpcomm.nn.layout import Layout, layouts, model_comm
from tpcomm.resolve import CommLike


def full_state_dict(
    model: nn.Module, *, device: torch.types.Device = None, comm: CommLike = None
) -> dict[str, Tensor]:
    """Collective. The unsharded model's `state_dict`, on every rank. Tied weights stay one tensor.

    With `device`, each tensor moves there once it is gathered, so a GPU holds one at a time.
    A model that merged its checkpoint's weights cuts them apart again in `original_state`.
    """
    records = layouts(model)
    comm = model_comm(model, comm)
    by_parameter: dict[Tensor, Layout] = {p: records[name] for name, p in model.named_parameters()}
    state, wholes = model.state_dict(keep_vars=True), {}
    for name, local in state.items():
        if not isinstance(local, Tensor):  # a module's extra state
            continue
        if local not in wholes:
            layout = by_parameter.get(local)
            whole = local.detach() if layout is None else layout.gather(local, comm)
            wholes[local] = whole.to(device=device)
        state[name] = wholes[local]
    return getattr(model, "original_state", lambda unchanged: unchanged)(state)
