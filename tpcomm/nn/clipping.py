"""`clip_grad_norm_`: the unsharded model's gradient norm, from the shards."""

import math

import torch
from torch import Tensor, nn

from tpcomm.nn.layout import layouts, model_comm
from tpcomm.resolve import CommLike


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module,
    max_norm: float,
    norm_type: float = 2.0,
    *,
    error_if_nonfinite: bool = False,
    comm: CommLike = None,
) -> Tensor:
    """Collective. Clips as torch does for the unsharded model, and returns that model's norm."""
    records, norm_type = layouts(model), float(norm_type)
    comm = model_comm(model, comm)
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive, not {norm_type}")
    parameters = dict(model.named_parameters())
    norms = [torch.zeros((), dtype=torch.float64, device=comm.device)]
    for name, parameter in parameters.items():
        if parameter.grad is not None and parameter.numel():
            for part in records[name].owned(parameter.grad, comm.rank):
                norms.append(_norm(part, norm_type).to(comm.device))
    # Every rank takes the norm of the same values, so replicas are scaled by the same bits.
    each = comm.all_gather(torch.linalg.vector_norm(torch.stack(norms), norm_type))
    total = torch.linalg.vector_norm(each, norm_type)
    if not any(parameter.dtype == torch.float64 for parameter in parameters.values()):
        total = total.float()
    if error_if_nonfinite and not math.isfinite(total):
        raise RuntimeError(f"the gradients' norm is {float(total)}, so they cannot be clipped")
    torch.nn.utils.clip_grads_with_norm_(list(parameters.values()), max_norm, total)
    return total


def _norm(x: Tensor, norm_type: float) -> Tensor:
    """Row by row first: over millions of elements, one fp32 sum loses the fourth digit."""
    wide = torch.promote_types(x.dtype, torch.float32)
    rows = torch.linalg.vector_norm(x, norm_type, dim=-1, dtype=wide)
    return torch.linalg.vector_norm(rows, norm_type, dtype=torch.float64)
