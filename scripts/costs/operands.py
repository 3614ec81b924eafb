"""Random operands for any problem. They are views of a few large buffers, so they cost no time."""

from __future__ import annotations

import math
from typing import Any

import torch

from nvfp4_gemv.core.epilogue import Epilogue
from nvfp4_gemv.core.formats import BLOCK
from nvfp4_gemv.core.layouts import blocked_strides
from nvfp4_gemv.core.operands import (
    Fp8WeightLayer,
    Layer,
    Matrix,
    MoeOperands,
    Operand,
    Product,
    Routed,
)
from nvfp4_gemv.core.problems import (
    Experts,
    Fp8WeightLinear,
    Gemm,
    Gemv,
    GroupedGemm,
    Linear,
    Moe,
    Problem,
    RoutedExperts,
    TransposedLinear,
)

from .sampling import MOST_VALUES


class Pool:
    """Hands out the next part of a buffer, and goes round."""

    def __init__(self, buffer: torch.Tensor) -> None:
        self.buffer, self.start = buffer, 0

    def take(self, *shape: int) -> torch.Tensor:
        size = math.prod(shape)
        start = self.start if self.start + size <= len(self.buffer) else 0
        self.start = start + size + -size % 512
        return self.buffer[start : start + size].view(shape)


class Operands:
    def __init__(self) -> None:
        size, as_bytes = int(MOST_VALUES), {"dtype": torch.uint8, "device": "cuda"}
        self.codes = Pool(torch.randint(256, (size,), **as_bytes))  # type: ignore[call-overload]
        self.fp8_codes = Pool(self.codes.buffer & 0xFE)  # with no NaN
        self.scales = Pool(torch.randint(0x28, 0x48, (size // 4,), **as_bytes))  # type: ignore[call-overload]
        self.tokens = torch.randn(size // 8, dtype=torch.bfloat16, device="cuda")
        self.outputs = torch.empty(size // 2, dtype=torch.bfloat16, device="cuda")
        self.scale = torch.full((), 1e-3, device="cuda")

    def matrix(self, rows: int, k: int, batches: int, blocked: bool) -> Matrix:
        codes = self.codes.take(batches, rows, k // 2).permute(1, 2, 0)
        if blocked:
            scales = self.scales.take(batches * blocked_strides(rows, k // BLOCK)[-1])
        else:
            scales = self.scales.take(batches, rows, k // BLOCK).permute(1, 2, 0)
        return Matrix(Operand(rows, k, batches, blocked, False, False), codes, scales)

    def epilogue(self, *shape: int) -> Epilogue:
        return Epilogue(self.outputs[: math.prod(shape)].view(shape), 1.0, self.scale)

    def layer(self, x: Linear | Experts, tokens: int) -> Layer:
        weight = self.matrix(x.n, x.k, x.experts if isinstance(x, Experts) else 1, x.blocked)
        if isinstance(x, Linear):
            scales = weight.scales if x.blocked else weight.scales[..., 0]
            weight = Matrix(weight.info, weight.codes[..., 0], scales)
        return Layer(
            self.tokens[: tokens * x.k].view(tokens, x.k), weight, self.epilogue(x.tokens, x.n)
        )

    def of(self, problem: Problem, ids: torch.Tensor, offsets: torch.Tensor) -> Any:
        """As a kernel's `launch` takes them. Only experts use the routing."""
        match problem:
            case Gemv(m, k, batches, blocked):
                a, b = (self.matrix(rows, k, batches, blocked) for rows in (m, 1))
                out = self.epilogue(batches, m, 1)
                return Product(a, b, out._replace(out=out.out.permute(1, 2, 0)))
            case Gemm(m, n, k, _, blocked):
                a, b = (self.matrix(rows, k, 1, blocked) for rows in (m, n))
                return Product(a, b, self.epilogue(m, n))
            case GroupedGemm(groups):
                return [self.of(group, ids, offsets) for group in groups]
            case Fp8WeightLinear(tokens, n, k):
                x, _, epilogue, *_ = self.layer(problem, tokens)
                return Fp8WeightLayer(
                    x, (self.fp8_codes.take(n, k), self.scale, n, k), None, epilogue.out
                )
            case TransposedLinear(tokens, n, k, _, blocked):
                weight = self.layer(Linear(0, k, n, 1, blocked), 0).weight
                return self.layer(problem, tokens)._replace(weight=weight)
            case Linear():
                return self.layer(problem, problem.tokens)
            case RoutedExperts():
                layer = self.layer(problem, len(ids))._replace(offsets=offsets)
                return Routed(layer, ids, torch.empty_like(ids, dtype=torch.int32))
            case Experts():
                return self.layer(problem, problem.tokens)._replace(offsets=offsets)
        assert isinstance(problem, Moe)
        first, second = self.layer(problem.first, len(ids)), self.layer(problem.second, len(ids))
        epilogue = self.epilogue(len(ids), problem.second.n)
        epilogues = epilogue._replace(gated=True), epilogue
        weights = self.tokens[: ids.numel()].view(ids.shape)
        return MoeOperands(first.x, first.weight, second.weight, *epilogues, ids, weights)

    def copies(self, problem: Problem, count: int, crowded: bool) -> list[Any]:
        """Each has other weights, and another random routing. If `crowded`, one expert gets all."""
        experts = problem.first if isinstance(problem, Moe) else problem
        if not isinstance(experts, Experts):
            return [self.of(problem, self.scale, self.scale) for _ in range(count)]
        top_k = max(1, experts.top_k)
        logits = torch.rand(
            count, 1 if crowded else experts.tokens // top_k, experts.experts, device="cuda"
        )
        ids = logits.topk(top_k).indices.expand(-1, experts.tokens // top_k, -1).contiguous()
        counts = ids.new_zeros(count, experts.experts)
        counts.scatter_add_(1, ids.flatten(1), torch.ones_like(ids).flatten(1))
        offsets = counts.cumsum(1, dtype=torch.int32)
        return [self.of(problem, *routing) for routing in zip(ids, offsets, strict=True)]
