"""What a kernel is handed: checked tensors, batch last, that it can read in place."""

from __future__ import annotations

from typing import NamedTuple

import torch

from .epilogue import Epilogue
from .formats import BLOCK, as_bytes
from .layouts import batch_first, blocked_tiles

# A named tuple from all its fields, in a third of the time. An eager GEMV notices.
make_tuple = tuple.__new__


def _compact_copy(tensor: torch.Tensor) -> torch.Tensor:
    return as_bytes(tensor).clone(memory_format=torch.contiguous_format)


def copy_with_k_contiguous(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() < 3:
        return _compact_copy(tensor)
    return _compact_copy(batch_first(tensor)).permute(1, 2, 0)


class Operand(NamedTuple):
    """A batch of NVFP4 matrices, and which of its tensors the kernels cannot read in place."""

    rows: int
    k: int
    batches: int
    blocked: bool
    copy_codes: bool
    copy_scales: bool
    # Kernels tell the layout by the scales' rank. This is their shape, if they come in another.
    scales_shape: tuple[int, ...] | None = None

    def matrix(self, codes: torch.Tensor, scales: torch.Tensor) -> Matrix:
        """With a compact copy in place of any tensor that kernels cannot read."""
        if self.copy_codes:
            codes = copy_with_k_contiguous(codes)
        if self.scales_shape:
            scales = scales.reshape(self.scales_shape)
        if self.copy_scales:
            scales = self._compact_scales(scales)
        return make_tuple(Matrix, (self, codes, scales))

    def _compact_scales(self, scales: torch.Tensor) -> torch.Tensor:
        if not self.blocked:
            return copy_with_k_contiguous(scales)
        tiles = blocked_tiles(scales, self.rows, self.k // BLOCK, self.batches)
        return _compact_copy(tiles).view(-1)


class Matrix(NamedTuple):
    info: Operand
    codes: torch.Tensor
    scales: torch.Tensor


class Product(NamedTuple):
    """For `gemv` and `gemm`; `grouped_gemm` has a list. `out` is [M], [M, N] or [M, N, L]."""

    a: Matrix
    b: Matrix
    epilogue: Epilogue

    def with_2d_out(self) -> Product:
        out = self.epilogue.out
        return self if out.dim() > 1 else self.with_epilogue(out=out.unsqueeze(1))

    def with_epilogue(self, **changes: object) -> Product:
        return self._replace(epilogue=self.epilogue._replace(**changes))  # type: ignore[arg-type]


class Layer(NamedTuple):
    """For `linear`; and with `offsets`, for `grouped_linear`. Rows of `x` align to 16 bytes."""

    x: torch.Tensor
    weight: Matrix
    epilogue: Epilogue
    static_weight: bool = False
    offsets: torch.Tensor | None = None


class LayerInMoe(Layer):
    """Nothing uses its rows past the last offset, so a kernel need not zero them.

    With expert parallelism those are most of the rows.
    """


class Fp8WeightLayer(NamedTuple):
    """`weight` has the fields of backends/fp8_weights.py's `Fp8Weight`."""

    x: torch.Tensor
    weight: tuple[torch.Tensor, torch.Tensor, int, int]
    bias: torch.Tensor | None
    out: torch.Tensor


class Routed(NamedTuple):
    """For `moe`'s first product. It writes `places` and the layer's offsets (core/routing.py)."""

    layer: Layer
    ids: torch.Tensor
    places: torch.Tensor


class MoeOperands(NamedTuple):
    """For all of `moe`. Both products' epilogues have the layer's result as their `out`."""

    x: torch.Tensor
    up: Matrix
    down: Matrix
    up_epilogue: Epilogue
    down_epilogue: Epilogue
    ids: torch.Tensor
    weights: torch.Tensor
