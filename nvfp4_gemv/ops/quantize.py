"""Quantising to NVFP4."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from ..core.arguments import require_dtype, require_tensor, require_whole_blocks
from ..core.conversions import fitted_global_scale, quantize_op, quantize_rows
from ..core.formats import FLOAT_DTYPES
from ..core.repeat import is_traced, repeated
from ..core.tangents import refuse_tangents
from ..core.tensor import NVFP4Tensor, checked_global_scale


def quantize(
    x: torch.Tensor, global_scale: torch.Tensor | float | None = None, *, search: bool = False
) -> NVFP4Tensor:
    """Quantises `x` [..., K] along its last dimension.

    `global_scale` defaults to the one that puts the largest magnitude at the top of the range.
    Values beyond a given one's range saturate.

    With `search`, each block takes the best of nine scales, by squared error, and not the nearest.
    The default global scale then leaves room for the larger ones.

    Example:
        >>> import torch, nvfp4_gemv as nv
        >>> x = torch.tensor([6.0, 2.9, -1.4, 0.2] * 4)  # one block
        >>> nv.quantize(x).dequantize()[:4]
        tensor([ 6.0000,  3.0000, -1.5000,  0.0000])
    """
    if forward_ad._current_level >= 0:
        refuse_tangents(locals())
    require_tensor("x", x)
    require_dtype("x", x.dtype, FLOAT_DTYPES)
    if x.dim() == 0:
        raise ValueError("x has shape []; expected [..., K]")
    require_whole_blocks("x", x.shape[-1])
    if global_scale is not None:
        global_scale = checked_global_scale(global_scale, "x", x).detach()
    if is_traced(x) or x.is_meta:
        data, scales, *fitted = _parts(x, global_scale, bool(search), quantize_op)
    else:
        data, scales, *fitted = repeated(_parts, (x, global_scale), bool(search), quantize_rows)
    scales, global_scale = scales.view(torch.float8_e4m3fn), fitted[0] if fitted else global_scale
    return NVFP4Tensor.unchecked(data, scales, global_scale, scale_layout="linear")


def _parts(
    x: torch.Tensor, global_scale: torch.Tensor | None, search: bool, run: Any
) -> tuple[torch.Tensor, ...]:
    """The codes, the scales, and the global scale if none was given."""
    x = x.detach()
    fitted = [fitted_global_scale(x, search)] if global_scale is None else []
    return *run(x, fitted[0] if fitted else global_scale, search), *fitted
