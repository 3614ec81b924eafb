"""Wide kernels that read another kind of weight (csrc/sm90a/schedule/other_weights.cuh)."""

from __future__ import annotations

from ...core.operands import Fp8WeightLayer, Layer
from ...core.problems import Fp8WeightLinear, Linear, TransposedLinear
from ..cost import WEIGHT_BYTES, Step
from ..native import launch_fp8_weight, launch_transposed
from ..target import Target
from .dense import layer_step, wide_configs
from .tiles import WgmmaConfig, Wide

TILES = (64, 128, 192, 256)


class WideOfOtherWeight(Wide):
    def configs(self, problem: Linear, target: Target) -> list[WgmmaConfig]:
        return wide_configs(problem, target, TILES)


class WideTransposed(WideOfOtherWeight):
    op = TransposedLinear.op
    k_multiple = 8

    def refusal(self, problem: Linear, target: Target) -> str | None:
        if problem.n % 64:
            return f"the weight has {problem.n} columns; expected a multiple of 64"
        return super().refusal(problem, target)

    def steps(self, problem: Linear, config: WgmmaConfig, target: Target) -> list[Step]:
        return [layer_step("wgmma.transposed", problem, config, target)]

    def launch(self, operands: Layer, config: WgmmaConfig) -> None:
        launch_transposed(self.name, operands, config)


class WideFp8Weight(WideOfOtherWeight):
    op = Fp8WeightLinear.op

    def steps(self, problem: Linear, config: WgmmaConfig, target: Target) -> list[Step]:
        step = layer_step("wgmma.fp8_weight", problem, config, target)
        wider = (1 - WEIGHT_BYTES) * problem.n * problem.k
        return [step._replace(memory_bytes=step.memory_bytes + wider)]

    def launch(self, operands: Fp8WeightLayer, config: WgmmaConfig) -> None:
        launch_fp8_weight(self.name, operands, config)
