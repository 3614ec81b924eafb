"""NVFP4 times NVFP4 on `linear`'s kernels: one operand dequantises exactly to bfloat16."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .._native import ops
from ..core.epilogue import Epilogue
from ..core.operands import Layer, Matrix, Product
from ..core.problems import Gemm, Linear
from .cost import WEIGHT_BYTES, Step, pass_over
from .kernel import Config, Delegate
from .target import Target


def tokens_first(product: Product) -> Product:
    """With the operand to dequantise as `a`, as in `Gemm.as_linear`.

    A layer's operands keep their order. It is known by scales that have a dimension for the tokens.
    """
    a, b, epilogue = product = product.with_2d_out()
    is_layer = epilogue.token_scales is not None and epilogue.token_scales.dim() > 0
    if a.info.rows <= b.info.rows or is_layer:
        return product
    return Product(b, a, epilogue._replace(out=epilogue.out.transpose(0, 1)))


def _with_joint_scale(epilogue: Epilogue) -> tuple[Epilogue, tuple[torch.Tensor, ...]]:
    """With one scale in place of two single ones, and what the launch that joins them takes."""
    first, second = epilogue.row_scales, epilogue.token_scales
    if first is None or second is None or first.dim() + second.dim() > 0:
        return epilogue, ()
    product = torch.empty_like(first)
    return epilogue._replace(row_scales=product, token_scales=None), (first, second, product)


def scratch_for(matrices: Sequence[Matrix]) -> list[torch.Tensor]:
    """Room for each matrix's values, as [L, rows, K], in one allocation."""
    shapes = [(matrix.info.batches, matrix.info.rows, matrix.info.k) for matrix in matrices]
    sizes = [batches * rows * k for batches, rows, k in shapes]
    memory = matrices[0].codes.new_empty(sum(sizes), dtype=torch.bfloat16)
    return [part.view(shape) for part, shape in zip(memory.split(sizes), shapes, strict=True)]


def dequantize_groups(products: Sequence[Product], shuffled: bool = False) -> list[Layer]:
    """In one launch. csrc/common/format/shuffled_tokens.cuh has that order."""
    tokens, weights, epilogues = zip(*map(tokens_first, products), strict=True)
    values = scratch_for(tokens)
    first, joining = _with_joint_scale(epilogues[0])  # only a lone product has two
    epilogues = first, *epilogues[1:]
    ops.dequantize_groups.default(
        [x.codes for x in tokens], [x.scales for x in tokens], values, shuffled, *joining
    )
    return list(map(Layer, (part.permute(1, 2, 0) for part in values), weights, epilogues))


def dequantizing_step(layers: Sequence[Linear]) -> Step:
    return pass_over(
        "dequantize", sum((2 + WEIGHT_BYTES) * x.batches * x.tokens * x.k for x in layers)
    )


class DequantizingGemm(Delegate[Gemm, Product, Config]):
    """A kernel of `linear`, as one of `gemm`."""

    op = Gemm.op

    def inner_problem(self, problem: Gemm) -> Linear:
        return problem.as_linear()

    def steps(self, problem: Gemm, config: Config, target: Target) -> list[Step]:
        return [dequantizing_step([problem.as_linear()]), *super().steps(problem, config, target)]

    def dequantize(self, matrix: Matrix, values: torch.Tensor, epilogue: Epilogue) -> Epilogue:
        """Returns the epilogue for the product."""
        epilogue, joining = _with_joint_scale(epilogue)
        ops.dequantize_rows.default(matrix.codes, matrix.scales, None, values, *joining)
        return epilogue

    def launch(self, operands: Product, config: Config) -> None:
        tokens, weight, epilogue = tokens_first(operands)
        (values,) = scratch_for([tokens])
        epilogue = self.dequantize(tokens, values, epilogue)
        self.inner.launch(Layer(values.permute(1, 2, 0), weight, epilogue), config)
