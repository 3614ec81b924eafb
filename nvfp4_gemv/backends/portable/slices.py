"""For very many tokens: dequantises slices of the weight, and leaves the product to torch.

Codes times block scales are exact in 16 bits. The sums come back in float32, and the epilogue
applies the global scale to those, so the accuracy is that of the kernels. With FP8 activations,
both operands are rounded to e4m3 instead.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._native import has_kernels, ops, relaxed_capture
from ...core.epilogue import Epilogue
from ...core.formats import BLOCK, ceil_div
from ...core.layouts import BAND_ROWS, batch_first, blocked_tiles
from ...core.operands import Layer, Matrix
from ...core.problems import Fp8Linear, Linear
from ..cost import Step
from ..kernel import Kernel
from ..native import launch_layer
from ..target import Target
from .base import Portable

SCRATCH_BYTES = 64 << 20  # for the dequantised slice, and as much again for its sums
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


def step(model: str, problem: Linear, config: SlicesConfig, target: Target) -> Step:
    """All its launches as one. The weight and the sums each make a round trip through memory."""
    tokens, n, k = problem.tokens, problem.n, problem.k
    row_slices = ceil_div(n, config.slice_rows)
    serial = {
        "slice": row_slices,
        "product": row_slices * ceil_div(tokens, config.slice_tokens),
        "thousand_k_of_product": row_slices * k / 1000,
        "billion_products": 1e-9 * tokens * n * k / target.sm_count,
    }
    return Step(model, 2.5 * n * k + 10 * tokens * n + 2 * tokens * k, {}, serial)


def sums_in_float16(x: torch.Tensor) -> bool:
    return x.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation


def takes(layer: Layer) -> bool:
    """Not a transposed output, nor float16 when torch is told to add it up in float16."""
    return layer.epilogue.out.stride(1) == 1 and not sums_in_float16(layer.x)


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


def _padded(rows: int) -> int:
    """cuBLAS wants aligned rows of sums. The padding's sums are never read."""
    return ceil_div(rows, 16) * 16


def multiply(
    x: torch.Tensor,
    values: torch.Tensor,
    out: torch.Tensor,
    product: Callable[..., object] | None = None,
) -> None:
    """`x @ values`, by `torch.mm` or another `product`. `out` may have a wider dtype."""
    widening: Any = {} if out.dtype == x.dtype else {"out_dtype": out.dtype}
    # A thread's first product makes cuBLAS's handle, which a graph's capture would forbid.
    with relaxed_capture() if has_kernels(x) else contextlib.nullcontext():
        (product or torch.mm)(x, values, out=out, **widening)


def _in_slices(
    layer: Layer,
    x: torch.Tensor,
    config: SlicesConfig,
    dequantize: Callable[[Layer], tuple[torch.Tensor, Epilogue]],
    product: Callable[..., object],
) -> None:
    """`dequantize` gives a slice's padded values, and the epilogue for their sums with `x`."""
    tokens, n = len(x), layer.weight.info.rows
    token_step = ceil_div(tokens, ceil_div(tokens, config.slice_tokens))
    scratch = new_scratch(x, token_step * _padded(min(n, config.slice_rows)), dtype=torch.float32)
    for rows in _cuts(n, config.slice_rows):
        weight = _some_rows(layer.weight, rows)
        values, epilogue = dequantize(
            Layer(layer.x, weight, layer.epilogue.part(slice(tokens), rows))
        )
        for some in _cuts(tokens, token_step):
            sums = scratch[: len(x[some]) * len(values)].view(-1, len(values))
            multiply(x[some], values.T, sums, product)
            part = Layer(layer.x[some], weight, epilogue.part(some, slice(0, weight.info.rows)))
            launch_layer("finish_sums", part, (), sums)


def launch(layer: Layer, config: SlicesConfig) -> None:
    x = batch_first(layer.x.detach())[0]
    widest = _padded(min(layer.weight.info.rows, config.slice_rows))
    room = new_scratch(x, widest, x.shape[1], dtype=x.dtype)

    def dequantize(part: Layer) -> tuple[torch.Tensor, Epilogue]:
        info, codes, scales = part.weight
        ops.dequantize_rows.default(codes, scales, None, room[: info.rows])
        return room[: _padded(info.rows)], part.epilogue

    _in_slices(layer._replace(x=x), x, config, dequantize, torch.mm)


def _fp8_rows(room: torch.Tensor, rows: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows of e4m3 that csrc/sm80/convert/fp8_operands.cu has left, and the floats after."""
    values, floats = room[: rows * k], room[rows * k :]
    return values.view(torch.float8_e4m3fn).view(rows, k), floats.view(torch.float32)


def launch_fp8(layer: Layer, config: SlicesConfig) -> None:
    x = layer.x.detach()
    tokens, k = x.shape
    room = new_scratch(x, tokens * (k + 4), dtype=torch.uint8)
    launch_layer("fp8_tokens", layer, (), room)
    rounded, token_scales = _fp8_rows(room, tokens, k)
    widest = _padded(min(layer.weight.info.rows, config.slice_rows))
    slice_room = new_scratch(x, widest * (k + 8), dtype=torch.uint8)

    def dequantize(part: Layer) -> tuple[torch.Tensor, Epilogue]:
        launch_layer("fp8_weight", part, (), slice_room)
        rows = part.weight.info.rows
        values, floats = _fp8_rows(slice_room, _padded(rows), k)
        scales = {"row_scales": floats[rows : 2 * rows], "token_scales": token_scales}
        return values, part.epilogue._replace(**scales)  # type: ignore[arg-type]

    one = token_scales.new_ones(())
    product = functools.partial(torch._scaled_mm, scale_a=one, scale_b=one)
    _in_slices(layer._replace(x=x), rounded, config, dequantize, product)


class SlicedFp8Linear(Kernel[Linear, Layer, SlicesConfig]):
    name = Portable.name
    op = Fp8Linear.op

    def runs_on(self, target: Target) -> bool:
        return target.fp8_tensor_cores

    def refusal(self, problem: Linear, target: Target) -> str | None:
        return None if configs(problem) else f"{problem} cannot be cut into slices"

    def configs(self, problem: Linear, target: Target) -> list[SlicesConfig]:
        return configs(problem)

    def steps(self, problem: Linear, config: SlicesConfig, target: Target) -> list[Step]:
        return [step("portable.fp8", problem, config, target)]

    def launch(self, operands: Layer, config: SlicesConfig) -> None:
        launch_fp8(operands, config)
