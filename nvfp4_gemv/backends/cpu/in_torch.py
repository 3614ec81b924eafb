"""The products in plain torch, a bounded chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...core.epilogue import Epilogue
from ...core.formats import BLOCK, CHUNK_VALUES, as_bytes, ceil_div, dequantize_blocks
from ...core.layouts import BAND_ROWS, batch_first, blocked_tiles, tiles_to_rows
from ...core.operands import Layer, Matrix, Operand, Product
from ...core.problems import Experts, Gemv, GroupedGemm, Linear, Problem
from ..dequantizing import DequantizingGemm
from ..kernel import Kernel, NoConfig
from ..target import Target


def _parts(matrix: Operand, row_values: int) -> Iterator[tuple[slice, slice]]:
    """Batches and rows to take at a time, if each row needs `row_values` floats."""
    row_step = max(1, CHUNK_VALUES // (row_values * BAND_ROWS)) * BAND_ROWS
    batch_step = max(1, row_step // matrix.rows)
    for batch in range(0, matrix.batches, batch_step):
        for row in range(0, matrix.rows, row_step):
            yield slice(batch, batch + batch_step), slice(row, row + row_step)


def _dequantized_part(matrix: Matrix, batches: slice, rows: slice) -> torch.Tensor:
    """Some rows of some batches, as float32 [batch, row, K]. `rows` starts a band."""
    operand, codes, scales = matrix
    part = batch_first(as_bytes(codes))[batches, rows]
    if not operand.blocked:
        return dequantize_blocks(part, batch_first(scales)[batches, rows])
    cols = operand.k // BLOCK
    bands = slice(rows.start // BAND_ROWS, ceil_div(rows.stop, BAND_ROWS))
    tiles = blocked_tiles(scales, operand.rows, cols, operand.batches)[batches, bands]
    return dequantize_blocks(part, tiles_to_rows(tiles)[:, : part.shape[1], :cols])


def _exact_matmul_dtype() -> torch.dtype:
    """float32, unless torch has been told that it may narrow float32 products."""
    backend: Any = torch.backends.mkldnn
    return torch.float32 if backend.matmul.fp32_precision in ("none", "ieee") else torch.float64


class Cpu(Kernel[Any, Any, NoConfig]):
    name = "cpu"
    is_reference = True

    def runs_on(self, target: Target) -> bool:
        return not target.is_gpu

    def configs(self, problem: Problem, target: Target) -> list[NoConfig]:
        return [NoConfig()]


class CpuGemv(Cpu):
    op = Gemv.op

    def launch(self, operands: Product, config: NoConfig) -> None:
        a, b, epilogue = operands.with_2d_out()
        for batches, rows in _parts(a.info, a.info.k):
            terms = _dequantized_part(a, batches, rows).mul_(
                _dequantized_part(b, batches, slice(0, 1))
            )
            epilogue.part(rows, slice(0, 1)).store(terms.sum(-1, keepdim=True), batches)


class CpuLinear(Cpu):
    op = Linear.op

    def launch(self, operands: Layer, config: NoConfig) -> None:
        x, weight = batch_first(operands.x.detach()), operands.weight
        tokens, k = x.shape[1:]
        token_step = max(1, CHUNK_VALUES // max(k, 4096))
        dtype = _exact_matmul_dtype()
        with torch.autocast("cpu", enabled=False):
            for batches, rows in _parts(weight.info, max(k, min(tokens, token_step))):
                values = _dequantized_part(weight, batches, rows).to(dtype)
                for first in range(0, tokens, token_step):
                    some = slice(first, first + token_step)
                    sums = x[batches, some].to(dtype) @ values.mT
                    operands.epilogue.part(some, rows).store(sums, batches)


class CpuGemm(DequantizingGemm[NoConfig]):
    def dequantize(self, matrix: Matrix, values: torch.Tensor, epilogue: Epilogue) -> Epilogue:
        for batches, rows in _parts(matrix.info, matrix.info.k):
            values[batches, rows] = _dequantized_part(matrix, batches, rows)
        return epilogue


class CpuGroups(Cpu):
    op = GroupedGemm.op

    def __init__(self, gemm: DequantizingGemm[NoConfig]) -> None:
        self.gemm, self.name, self.is_reference = gemm, gemm.name, gemm.is_reference

    def launch(self, operands: Sequence[Product], config: NoConfig) -> None:
        for product in operands:
            self.gemm.launch(product, config)


class CpuExperts(Cpu):
    op = Experts.op

    def launch(self, operands: Layer, config: NoConfig) -> None:
        x, (info, codes, scales), epilogue, _, offsets = operands
        assert offsets is not None
        each_scales = scales.view(info.batches, -1) if info.blocked else batch_first(scales)
        begin = 0
        for expert, end in enumerate(offsets.clamp(max=len(x)).tolist()):
            if end > begin:
                weight = Matrix(info._replace(batches=1), codes[:, :, expert], each_scales[expert])
                part = epilogue.of_expert(expert, slice(begin, end))
                CpuLinear().launch(Layer(x[begin:end], weight, part), config)
                begin = end
        epilogue.out[begin:] = 0


def transposed_experts(
    x: torch.Tensor,
    weight: Matrix,
    row_scales: torch.Tensor,
    offsets: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """[T, N] times each expert's [N, K], whose `row_scales` are [E, N, 1]."""
    info, dtype = weight.info, _exact_matmul_dtype()
    step = max(1, CHUNK_VALUES // max(info.rows, info.k))
    begin = 0
    for expert, end in enumerate(offsets.clamp(max=len(x)).tolist()):
        for first in range(begin, end, step):
            tokens = slice(first, min(first + step, end))
            sums = torch.zeros_like(out[tokens], dtype=dtype)
            for _, rows in _parts(info._replace(batches=1), info.k):
                values = _dequantized_part(weight, slice(expert, expert + 1), rows)[0]
                values *= row_scales[expert, rows]
                sums.addmm_(x[tokens, rows].to(dtype), values.to(dtype))
            out[tokens] = sums
        begin = max(begin, end)
    out[begin:] = 0


_GEMM = CpuGemm(CpuLinear())
KERNELS = (CpuGemv(), CpuLinear(), _GEMM, CpuGroups(_GEMM), CpuExperts())
