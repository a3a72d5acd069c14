"""Loads aten.cpp, and composes the few CUDA ops that have no CPU kernel from ops that have one."""

import ctypes
import functools
import warnings

import torch

_LIBRARY = torch.library.Library("aten", "IMPL")


def _last_dims(shape):
    return list(range(-len(shape), 0))


def _one_launch(op):
    """For an op that is one kernel on a GPU."""
    name, log_as_one = f"aten::{op.__name__}".encode(), ctypes.CDLL("libcuda.so.1").sim_log_as_one

    @functools.wraps(op)
    def logged(*operands):
        log_as_one(name)
        try:
            return op(*operands)
        finally:
            log_as_one(None)

    return logged


@_one_launch
def _fused_rms_norm(x, shape, weight=None, eps=None):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    inverse_rms = (wide.square().mean(_last_dims(shape), keepdim=True) + eps).rsqrt()
    normed = wide * inverse_rms
    return (normed if weight is None else normed * weight).to(x.dtype), inverse_rms


def _fused_rms_norm_backward(grad, x, shape, inverse_rms, weight, wanted):
    normed, grad = x * inverse_rms, grad.to(inverse_rms.dtype)
    scaled = grad if weight is None else grad * weight
    along_x = (scaled * normed).mean(_last_dims(shape), keepdim=True)
    grad_x = (inverse_rms * (scaled - normed * along_x)).to(x.dtype)
    if not wanted[1]:
        return grad_x, None
    return grad_x, (grad * normed).reshape(-1, *shape).sum(0).to(weight.dtype)


@_one_launch
def mm(x, matrix, out_dtype):
    return x.to(out_dtype) @ matrix.to(out_dtype)


def native_dropout(x, p, train):
    """The CPU has this op, but it takes no generator, and would ignore the GPU's seed."""
    kept = 1 if train is False else 1 - p
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(kept)
    return x * mask * (1 / kept if kept else 0), mask


def install(aten_library):
    ctypes.CDLL(aten_library).simulate_aten_ops()
    with warnings.catch_warnings(action="ignore"):  # about overriding a kernel
        for op in (_fused_rms_norm, _fused_rms_norm_backward, native_dropout):
            _LIBRARY.impl(op.__name__, op, "CUDA")
        _LIBRARY.impl("mm.dtype", mm, "CUDA")
    # Attention then takes its "math" form, which is made of simpler ops.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
