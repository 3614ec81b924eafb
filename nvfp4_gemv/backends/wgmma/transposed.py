"""The gradient of a dense layer's input (csrc/sm90a/gradient)."""

from __future__ import annotations

from ...core.operands import Layer
from ...core.problems import Linear, TransposedLinear
from ..cost import Step
from ..native import bound
from ..target import Target
from .dense import layer_step, wide_configs
from .tiles import WgmmaConfig, Wide

TILES = (64, 128, 192, 256)


class WideTransposed(Wide):
    op = TransposedLinear.op
    k_multiple = 8

    def refusal(self, problem: Linear, target: Target) -> str | None:
        if problem.n % 64:
            return f"the weight has {problem.n} columns; expected a multiple of 64"
        return super().refusal(problem, target)

    def configs(self, problem: Linear, target: Target) -> list[WgmmaConfig]:
        return wide_configs(problem, target, TILES)

    def steps(self, problem: Linear, config: WgmmaConfig, target: Target) -> list[Step]:
        """It divides the work as the forward kernel does, and so shares its coefficients."""
        return [layer_step("wgmma", problem, config, target)]

    def launch(self, operands: Layer, config: WgmmaConfig) -> None:
        x, (_, codes, scales), epilogue, _, _ = operands
        bound("transposed", self.name, config)(x, codes, scales, epilogue.row_scales, epilogue.out)
