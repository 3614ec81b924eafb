"""Launches the kernels that csrc registers by name (csrc/common/host/registry.h)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from .._native import ARCHITECTURES, ops
from ..core.epilogue import Epilogue
from ..core.layouts import batch_first
from ..core.operands import Fp8WeightLayer, Layer, MoeOperands, Product, Routed
from ..core.problems import MAX_ROUTED_PAIRS, Experts, Gemv, Linear, Moe, RoutedExperts
from .kernel import Config, Kernel
from .target import Target

# The operator that launches each kind of problem.
_OPERATORS = {
    "gemv": "launch_gemv",
    "linear": "launch_linear",
    "transposed": "launch_transposed",
    "fp8_weight": "launch_fp8_weight",
    "experts": "launch_linear",
    "routed": "launch_routed",
    "moe": "launch_moe",
    "groups": "launch_groups",
    "packed": "launch_packed",
    "packed_experts": "launch_packed",
    "packed_groups": "launch_packed_groups",
}

# Autograd has nothing to do for a launch, but finding that out takes it most of a microsecond.
_library = torch.library.Library("nvfp4_gemv", "IMPL")
for _operator in set(_OPERATORS.values()) if ARCHITECTURES else ():
    _library.impl(_operator, torch.library.fallthrough_kernel, "Autograd")


@functools.cache
def bound(problem: str, name: str, config: tuple[int, ...]) -> Callable[..., None]:
    """The operator, with the kernel and its configuration filled in."""
    operator = getattr(ops, _OPERATORS[problem])
    return functools.partial(operator.default.op, ops.bind_kernel(problem, name, config))


class GemvKernel(Kernel[Gemv, Product, Config]):
    op = Gemv.op

    def launch(self, operands: Product, config: Config) -> None:
        (_, a, sfa), (_, b, sfb), epilogue = operands
        out, scale, alpha = epilogue.as_product()
        bound("gemv", self.name, config)(a, b, sfa, sfb, out, scale, alpha)


def launch_layer(
    name: str, layer: Layer, config: tuple[int, ...], workspace: torch.Tensor | None = None
) -> None:
    """Without a `workspace`, the kernel is given a new one if it asks."""
    x, (_, codes, scales), epilogue, static_weight, offsets = layer
    bound("linear" if offsets is None else "experts", name, config)(
        x, codes, scales, static_weight, offsets, workspace, *epilogue
    )


def launch_transposed(name: str, layer: Layer, config: tuple[int, ...]) -> None:
    x, (_, codes, scales), epilogue, _, _ = layer
    bound("transposed", name, config)(x, codes, scales, *epilogue.only("row_scales"), epilogue.out)


def launch_fp8_weight(name: str, layer: Fp8WeightLayer, config: tuple[int, ...]) -> None:
    bound("fp8_weight", name, config)(layer.x, *layer.weight, layer.bias, layer.out)


class LinearKernel(Kernel[Linear, Layer, Config]):
    op = Linear.op

    def launch(self, operands: Layer, config: Config) -> None:
        launch_layer(self.name, operands, config)


class ExpertsKernel(Kernel[Experts, Layer, Config]):
    op = Experts.op

    def launch(self, operands: Layer, config: Config) -> None:
        launch_layer(self.name, operands, config)


class RoutedKernel(Kernel[Experts, Routed, Config]):
    op = RoutedExperts.op

    def refusal(self, problem: Experts, target: Target) -> str | None:
        if problem.tokens > MAX_ROUTED_PAIRS:
            return f"there are {problem.tokens} ids; a CTA sorts at most {MAX_ROUTED_PAIRS}"
        return super().refusal(problem, target)

    def launch(self, operands: Routed, config: Config) -> None:
        (x, (_, codes, scales), epilogue, _, offsets), ids, places = operands
        bound("routed", self.name, config)(x, codes, scales, ids, offsets, places, *epilogue)


def launch_moe(name: str, operands: MoeOperands, config: tuple[int, ...]) -> None:
    x, up, down, first, second, ids, weights = operands
    packed = up.codes, up.scales, down.codes, down.scales
    stored = (batch_first(part) if part.dim() == 3 else part for part in packed)
    bound("moe", name, config)(x, ids, weights, *stored, *second.only("row_scales", "bias"), *first)


class MoeKernel(Kernel[Moe, MoeOperands, Config]):
    op = Moe.op

    def launch(self, operands: MoeOperands, config: Config) -> None:
        launch_moe(self.name, operands, config)


def alpha_lists(
    factors: Sequence[tuple[torch.Tensor | None, float]],
) -> tuple[list[torch.Tensor], list[int], list[float]]:
    """Groups' factors as operators take them: tensors, each group's index or -1, and numbers."""
    tensors: list[torch.Tensor] = []
    slots = []
    for tensor, _ in factors:
        slots.append(-1 if tensor is None else len(tensors))
        tensors += [] if tensor is None else [tensor]
    return tensors, slots, [number for _, number in factors]


def factors_of(epilogues: Sequence[Epilogue]) -> tuple[list[torch.Tensor], list[int], list[float]]:
    return alpha_lists([epilogue.as_product()[1:] for epilogue in epilogues])


def launch_groups(name: str, layers: Sequence[Layer], config: tuple[int, ...]) -> None:
    bound("groups", name, config)(
        [layer.x for layer in layers],
        [layer.weight.codes for layer in layers],
        [layer.weight.scales for layer in layers],
        [layer.epilogue.out for layer in layers],
        *factors_of([layer.epilogue for layer in layers]),
    )
