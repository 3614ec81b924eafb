"""Quantising to NVFP4."""

from __future__ import annotations

import torch

from ..core.arguments import require_dtype, require_tensor, require_whole_blocks
from ..core.conversions import fitted_global_scale, quantize_op
from ..core.formats import FLOAT_DTYPES
from ..core.tensor import NVFP4Tensor, checked_global_scale


def quantize(
    x: torch.Tensor, global_scale: torch.Tensor | float | None = None, *, search: bool = False
) -> NVFP4Tensor:
    """Quantises `x` [..., K] along its last dimension.

    `global_scale` defaults to the one that puts the largest magnitude at the top of the range.
    Values beyond a given one's range saturate.

    With `search`, each block takes the best of nine scales, by squared error, and not the nearest.
    The default global scale then leaves room for the larger ones.
    """
    require_tensor("x", x)
    require_dtype("x", x.dtype, FLOAT_DTYPES)
    if x.dim() == 0:
        raise ValueError("x has shape []; expected [..., K]")
    require_whole_blocks("x", x.shape[-1])
    x = x.detach()
    if global_scale is None:
        global_scale = fitted_global_scale(x, search)
    global_scale = checked_global_scale(global_scale, "x", x).detach()
    data, scales = quantize_op(x, global_scale, bool(search))
    return NVFP4Tensor(data, scales.view(torch.float8_e4m3fn), global_scale, scale_layout="linear")
