"""cuBLAS's product with a factor in device memory, which torch could pass only after a sync."""

from __future__ import annotations

import ctypes
import functools
import os

import torch

from .._native import relaxed_capture
from ..core.repeat import do_not_repeat

# From cublas_api.h and library_types.h.
_TYPES = {torch.float16: 2, torch.bfloat16: 14}
_PLAIN, _TRANSPOSED = 0, 1
_COMPUTE_32F = 68
_ANY_ALGORITHM = -1
_ON_DEVICE = 1
_NO_NARROW_REDUCTIONS = 16


@functools.cache
def _library() -> ctypes.CDLL:
    major = str(torch.version.cuda).partition(".")[0]
    return ctypes.CDLL(f"libcublas.so.{major}", os.RTLD_NOLOAD)


def is_loaded() -> bool:
    """It is not, if torch has linked it statically."""
    try:
        _library()
    except OSError:
        return False
    return True


def _call(name: str, *arguments: object) -> None:
    do_not_repeat()
    plain = (ctypes.c_void_p(x.data_ptr()) if isinstance(x, torch.Tensor) else x for x in arguments)
    if status := getattr(_library(), name)(*plain):
        raise RuntimeError(f"{name} failed with status {status}")


def scaled_product(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, out: torch.Tensor
) -> None:
    """`out = scale * x @ weight.T`, rounded once, for one float32. Rows of `out` may have gaps."""
    (tokens, k), kind = x.shape, _TYPES[x.dtype]
    alpha, beta = scale.clone() if scale.data_ptr() % 16 else scale, scale.new_zeros(())
    with torch.cuda.device(x.device), relaxed_capture():
        # It is this thread's own, and torch has set its stream and its workspace.
        handle = ctypes.c_void_p(torch.cuda.current_blas_handle())
        pointer_mode, math_mode = ctypes.c_int(), ctypes.c_int()
        _call("cublasGetPointerMode_v2", handle, ctypes.byref(pointer_mode))
        _call("cublasGetMathMode", handle, ctypes.byref(math_mode))
        try:
            _call("cublasSetPointerMode_v2", handle, _ON_DEVICE)
            _call("cublasSetMathMode", handle, _NO_NARROW_REDUCTIONS)
            _call(
                "cublasGemmEx", handle, _TRANSPOSED, _PLAIN, len(weight), tokens, k,
                alpha, weight.contiguous(), kind, k, x.contiguous(), kind, k,
                beta, out, kind, out.stride(0), _COMPUTE_32F, _ANY_ALGORITHM,
            )  # fmt: skip
        finally:
            _call("cublasSetPointerMode_v2", handle, pointer_mode)
            _call("cublasSetMathMode", handle, math_mode)
