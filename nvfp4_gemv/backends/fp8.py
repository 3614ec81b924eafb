"""`activations="fp8"`. Where none of these suits, the exact product is faster, and runs instead."""

from __future__ import annotations

import torch

from ..core.formats import ceil_div
from ..core.operands import Layer
from ..core.problems import Experts, Fp8Experts, Fp8Linear, Linear
from . import slices
from . import wgmma_costs as costs
from .kernel import Kernel
from .native import launch_layer
from .portable import PortableLinear, sliced_tokens
from .target import Target
from .wgmma import TileConfig, WgmmaExperts, WgmmaLinear

# Below these the product is bound by decoding or by memory, and rounding the tokens is pure cost.
LEAST_TOKENS = 192
LEAST_EXPERT_TOKENS = 256
LEAST_PRODUCTS = 4e9  # fewer do not save the time of the launch that rounds


def _launch_wgmma(layer: Layer, config: tuple[int, ...]) -> None:
    """The workspace is as csrc/sm80/fp8_operands.h lays it out."""
    tokens, (rows, k, batches, *_) = len(layer.x), layer.weight.info
    size = tokens * (ceil_div(k, costs.STAGE_K) * costs.STAGE_K + 4) + 8 * batches * rows
    launch_layer("wgmma_fp8", layer, config, layer.x.new_empty(size, dtype=torch.uint8))


class WgmmaFp8Linear(WgmmaLinear):
    op = Fp8Linear.op

    def suits(self, problem: Linear, target: Target) -> bool:
        tokens, n, k = problem.tokens, problem.n, problem.k
        return (
            tokens >= LEAST_TOKENS and n >= 1024 and k >= 512 and tokens * n * k >= LEAST_PRODUCTS
        )

    def launch(self, operands: Layer, config: costs.WgmmaConfig) -> None:
        _launch_wgmma(operands, config)


class WgmmaFp8Experts(WgmmaExperts):
    op = Fp8Experts.op

    def suits(self, problem: Experts, target: Target) -> bool:
        return problem.tokens >= LEAST_EXPERT_TOKENS * problem.experts and problem.k >= 512

    def launch(self, operands: Layer, config: TileConfig) -> None:
        _launch_wgmma(operands, config)


class SlicedFp8Linear(Kernel[Linear, Layer, slices.SlicesConfig]):
    name = PortableLinear.name
    op = Fp8Linear.op

    def runs_on(self, target: Target) -> bool:
        return target.fp8_tensor_cores

    def refusal(self, problem: Linear, target: Target) -> str | None:
        return None if slices.configs(problem) else f"{problem} cannot be cut into slices"

    def suits(self, problem: Linear, target: Target) -> bool:
        # The sums make a round trip in float32, which only a long K pays for.
        is_large = problem.tokens >= sliced_tokens(target) and problem.k >= 2048
        return is_large and not target.wgmma

    def configs(self, problem: Linear, target: Target) -> list[slices.SlicesConfig]:
        return slices.configs(problem)

    def launch(self, operands: Layer, config: slices.SlicesConfig) -> None:
        slices.launch_fp8(operands, config)


KERNELS = (WgmmaFp8Linear(), WgmmaFp8Experts(), SlicedFp8Linear())
