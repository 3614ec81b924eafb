"""The products of csrc/cpu, with a kernel for each instruction set that this CPU has."""

from __future__ import annotations

import torch

from ..._native import INSTRUCTION_SETS, ops
from ...core.epilogue import Epilogue
from ...core.operands import Layer, Matrix, Product
from ...core.problems import Experts, Gemv, Linear
from ..dequantizing import DequantizingGemm
from ..kernel import NoConfig
from .in_torch import Cpu, CpuGroups


class Compiled(Cpu):
    is_reference = False

    def __init__(self, name: str) -> None:
        self.name, self.index = name, INSTRUCTION_SETS.index(name)


class CompiledLinear(Compiled):
    op = Linear.op

    def launch(self, operands: Layer, config: NoConfig) -> None:
        x, (_, codes, scales), epilogue, _, offsets = operands
        ops.cpu_linear.default(self.index, x, codes, scales, offsets, *epilogue)


class CompiledExperts(CompiledLinear):
    op = Experts.op


class CompiledGemm(DequantizingGemm[NoConfig]):
    def dequantize(self, matrix: Matrix, values: torch.Tensor, epilogue: Epilogue) -> Epilogue:
        ops.cpu_dequantize_rows.default(matrix.codes, matrix.scales, None, values)
        return epilogue


class CompiledGemv(Compiled):
    op = Gemv.op

    def launch(self, operands: Product, config: NoConfig) -> None:
        a, b, epilogue = operands
        tensors = a.codes, b.codes, a.scales, b.scales
        ops.cpu_gemv.default(self.index, *tensors, *epilogue.as_product())


KERNELS = [
    kernel
    for name in INSTRUCTION_SETS
    for kernel in (
        CompiledGemv(name),
        CompiledLinear(name),
        CompiledGemm(CompiledLinear(name)),
        CpuGroups(CompiledGemm(CompiledLinear(name))),
        CompiledExperts(name),
    )
]
