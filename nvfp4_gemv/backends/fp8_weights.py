"""Products with a weight that is stored in FP8. None keeps a 16-bit copy of more than a slice."""

from __future__ import annotations

from typing import NamedTuple

import torch

from .._native import INSTRUCTION_SETS, has_kernels, is_real, launches_directly, ops
from ..core.epilogue import Epilogue
from ..core.formats import CHUNK_VALUES, HALF_DTYPES, ceil_div
from ..core.operands import Layer, Matrix, Operand
from . import cublas
from .cpu.in_torch import _exact_matmul_dtype
from .native import launch_layer
from .portable import slices
from .portable.slices import _cuts, _padded

PASS_TOKENS = 16  # the streaming kernel reads the weight again for every so many
KERNEL_TOKENS = 64  # it serves up to here, since slices move five times the weight's bytes
_LEAST_COLUMNS = 32  # as in csrc/sm80/fp8/weight.h and csrc/cpu/instruction_set.h
_INSTRUCTION_SET = 0  # the CPU's fastest


def _widened(codes: torch.Tensor) -> torch.Tensor:
    """As `codes.float()`, which takes a CPU several times as long. weight.cuh does the same."""
    bits = codes.view(torch.int8).short().mul_(1 << 7).bitwise_and_(~0x4000)
    bits |= (bits + 0x80).bitwise_and_(0x4000)  # only a NaN carries into that bit
    return bits.view(torch.float16).float().mul_(1 << 8)


class Fp8Weight(NamedTuple):
    """Checked and not empty, with a block that lies within it."""

    codes: torch.Tensor
    scales: torch.Tensor
    block_rows: int
    block_columns: int

    def _is_regular(self) -> bool:
        codes, scales, _, columns = self
        is_compact = codes.is_contiguous() and scales.is_contiguous()
        return is_compact and (codes.shape[1] | columns) % _LEAST_COLUMNS == 0

    def suits_kernels(self) -> bool:
        return has_kernels(self.codes) and self._is_regular() and self.codes.data_ptr() % 16 == 0

    def suits_cpu_library(self) -> bool:
        return self.codes.is_cpu and bool(INSTRUCTION_SETS) and self._is_regular()

    def scales_at(self, rows: slice, columns: slice) -> torch.Tensor:
        """In float32, one for each of those rows; and of those columns, unless they share one."""

        def blocks(part: slice, size: int) -> torch.Tensor:
            return torch.arange(part.start, part.stop, device=self.scales.device) // size

        first = rows.start // self.block_rows
        scales = self.scales.detach()[first : ceil_div(rows.stop, self.block_rows)].float()
        if scales.shape[1] > 1:
            scales = scales.index_select(1, blocks(columns, self.block_columns))
        return scales.index_select(0, blocks(rows, self.block_rows) - first)

    def dequantize(self, out: torch.Tensor, first_row: int = 0, first_column: int = 0) -> None:
        """Fills `out` with the values from there on, which are worked out in float32."""
        if out.dtype in HALF_DTYPES and launches_directly(out) and self.suits_kernels():
            ops.dequantize_fp8_slice.default(*self, first_row, first_column, True, out)
            return
        columns = slice(first_column, first_column + out.shape[1])
        chunk = CHUNK_VALUES if out.is_cuda else CHUNK_VALUES // 16  # it stays in a CPU's cache
        for part in _cuts(len(out), max(1, chunk // out.shape[1])):
            rows = slice(first_row + part.start, first_row + part.stop)
            out[part] = self._values_at(rows, columns)

    def _values_at(self, rows: slice, columns: slice) -> torch.Tensor:
        codes = self.codes[rows, columns]
        if not (is_real(codes) and self.suits_cpu_library()):
            return _widened(codes).mul_(self.scales_at(rows, columns))
        values = codes.new_empty(codes.shape, dtype=torch.float32)
        ops.cpu_dequantize_fp8.default(*self, rows.start, columns.start, values)
        return values


def multiply(
    x: torch.Tensor, weight: Fp8Weight, bias: torch.Tensor | None, out: torch.Tensor
) -> None:
    """[tokens, K], with rows aligned to 16 bytes, into a compact [tokens, N]."""
    if weight.suits_cpu_library():
        ops.cpu_fp8_linear.default(_INSTRUCTION_SET, x, *weight, bias, out)
    elif not weight.suits_kernels():
        _multiply_in_floats(x, weight, Epilogue(out, bias=bias))
    elif len(x) <= KERNEL_TOKENS or slices.sums_in_float16(x):
        ops.launch_fp8_linear.default.op(x, *weight, bias, out)
    else:
        _multiply_slices(x.detach(), weight, Epilogue(out, bias=bias))


def multiply_transposed(x: torch.Tensor, weight: Fp8Weight, out: torch.Tensor) -> None:
    """[tokens, N] into [tokens, K], by the values in the dtype of `x`."""
    n, k = weight.codes.shape
    step = _slice_size(k, n)
    room = slices.new_scratch(x, n * step, dtype=x.dtype)
    for columns in _cuts(k, step):
        values = room[: n * (columns.stop - columns.start)].view(n, -1)
        weight.dequantize(values, first_column=columns.start)
        slices.multiply(x, values, out[:, columns])


def _slice_size(size: int, depth: int) -> int:
    """Of equal slices in whole tiles of cuBLAS's, if each row or column has `depth` values."""
    fitting = max(slices.SCRATCH_BYTES // (2 * depth * 256), 1) * 256
    return min(ceil_div(size, ceil_div(size, fitting) * 256) * 256, size)


def _multiply_in_floats(x: torch.Tensor, weight: Fp8Weight, epilogue: Epilogue) -> None:
    n, k = weight.codes.shape
    narrows = x.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    dtype = torch.float64 if narrows else _exact_matmul_dtype()
    room = x.new_empty((min(max(1, CHUNK_VALUES // k), n), k), dtype=dtype)
    for rows in _cuts(n, len(room)):
        values = room[: rows.stop - rows.start]
        weight.dequantize(values, rows.start)
        for tokens in _cuts(len(x), max(1, CHUNK_VALUES // max(values.shape))):
            sums = values.new_empty(tokens.stop - tokens.start, len(values))
            slices.multiply(x.detach()[tokens].to(dtype), values.T, sums)
            epilogue.part(tokens, rows).store(sums[None], slice(1))


def _multiply_slices(x: torch.Tensor, weight: Fp8Weight, epilogue: Epilogue) -> None:
    """A scale that spans its rows multiplies float32 sums. Others have to go into the values."""
    n, k = weight.codes.shape
    scaled = weight.block_columns < k
    if not scaled:
        one_each = weight.block_rows in (1, n)
        scales = weight.scales.float() if one_each else weight.scales_at(slice(0, n), slice(0, k))
        epilogue = epilogue._replace(row_scales=scales)
    step = _slice_size(n, k)
    room = slices.new_scratch(x, _padded(step), k, dtype=x.dtype)
    for rows in _cuts(n, step):
        values = room[: rows.stop - rows.start]
        ops.dequantize_fp8_slice.default(*weight, rows.start, 0, scaled, values)
        part = epilogue.part(slice(len(x)), rows)
        if scaled and epilogue.bias is None:
            slices.multiply(x, values.T, part.out)
        elif weight.scales.numel() == 1 and epilogue.bias is None and cublas.is_loaded():
            cublas.scaled_product(x, values, scales, part.out)
        else:
            _finish_products(x, room[: _padded(len(values))], part)


def _finish_products(x: torch.Tensor, padded_values: torch.Tensor, epilogue: Epilogue) -> None:
    (tokens, n), pitch = epilogue.out.shape, len(padded_values)
    step = _slice_size(tokens, 2 * pitch)
    room = slices.new_scratch(x, step, pitch, dtype=torch.float32)
    # That kernel is the epilogue alone, so an NVFP4 layer with a K of 0 describes it.
    nothing = x.new_empty((n, 0), dtype=torch.uint8)
    weight = Matrix(Operand(n, 0, 1, False, False, False), nothing, nothing)
    for some in _cuts(tokens, step):
        sums = room[: some.stop - some.start]
        slices.multiply(x[some], padded_values.T, sums)
        layer = Layer(x[some, :0], weight, epilogue.part(some, slice(0, n)))
        launch_layer("finish_sums", layer, (), sums)
