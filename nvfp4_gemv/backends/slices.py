"""For very many tokens: decodes slices of the weight, and leaves the product to torch.

Codes times block scales are exact in 16 bits. The sums come back in float32, and the epilogue
applies the global scale to those, so the accuracy is that of the kernels.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from .._native import ops, relaxed_capture
from ..core.formats import BLOCK, ceil_div
from ..core.layouts import BAND_ROWS, batch_first, blocked_tiles
from ..core.operands import Layer, Matrix
from ..core.problems import Linear
from .native import launch_layer

SCRATCH_BYTES = 64 << 20  # for the decoded slice, and as much again for its sums
LEAST_ROWS = 512  # or the product would leave most SMs idle
MOST_ROWS = 4096


class SlicesConfig(NamedTuple):
    slice_rows: int
    slice_tokens: int


def configs(problem: Linear) -> list[SlicesConfig]:
    fitting = SCRATCH_BYTES // (2 * max(problem.k, 1))
    if problem.batches > 1 or min(fitting, problem.n) < LEAST_ROWS:
        return []
    rows = min(1 << fitting.bit_length() - 1, MOST_ROWS)
    return [SlicesConfig(x, SCRATCH_BYTES // (4 * x)) for x in (rows, rows // 2)]


def takes(layer: Layer) -> bool:
    """Not a transposed output, nor float16 when torch is told to add it up in float16."""
    narrows = layer.x.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    return layer.epilogue.out.stride(1) == 1 and not narrows


def _some_rows(weight: Matrix, rows: slice) -> Matrix:
    info, codes, scales = weight
    if info.blocked:
        bands = blocked_tiles(scales, info.rows, info.k // BLOCK, 1)[0]
        scales = bands[rows.start // BAND_ROWS : ceil_div(rows.stop, BAND_ROWS)].view(-1)
    else:
        scales = scales[rows]
    return Matrix(info._replace(rows=rows.stop - rows.start), codes[rows], scales)


def _cuts(size: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, size)) for first in range(0, size, step)]


def new_scratch(beside: torch.Tensor, *shape: int, dtype: torch.dtype) -> torch.Tensor:
    return beside.new_empty(shape, dtype=dtype)


def launch(layer: Layer, config: SlicesConfig) -> None:
    x = batch_first(layer.x.detach())[0]
    (tokens, k), n = x.shape, layer.weight.info.rows
    token_step = ceil_div(tokens, ceil_div(tokens, config.slice_tokens))
    # cuBLAS is slow unless rows of sums are aligned. The padding's sums are never read.
    widest = ceil_div(min(n, config.slice_rows), 8) * 8
    decoded = new_scratch(x, widest, k, dtype=x.dtype)
    scratch = new_scratch(x, token_step * widest, dtype=torch.float32)
    for rows in _cuts(n, config.slice_rows):
        weight = _some_rows(layer.weight, rows)
        ops.dequantize_rows.default(weight.codes, weight.scales, None, decoded[: weight.info.rows])
        padded = decoded[: ceil_div(weight.info.rows, 8) * 8]
        for some in _cuts(tokens, token_step):
            sums = scratch[: len(x[some]) * len(padded)].view(-1, len(padded))
            # A thread's first product makes cuBLAS's handle, which a graph's capture would forbid.
            with relaxed_capture():
                torch.mm(x[some], padded.T, out_dtype=torch.float32, out=sums)
            part = Layer(x[some], weight, layer.epilogue.part(some, rows))
            launch_layer("finish_sums", part, (), sums)
