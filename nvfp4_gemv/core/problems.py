"""What decides a kernel and its configuration: sizes and layouts, and never a tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

PADDED_N = 128  # the rows of a GEMV's b, as CUTLASS and GPU MODE have it
MAX_GROUPS = 16  # a launch; kMaxGroups in csrc/params.h
MAX_EXPERTS = 1024  # kMaxExperts there


@dataclass(frozen=True)
class Gemv:
    op: ClassVar[str] = "gemv"
    m: int
    k: int
    batches: int = 1
    blocked: bool = False  # both operands' scales


@dataclass(frozen=True)
class Linear:
    """16-bit tokens [tokens, k] times an NVFP4 weight [n, k], for each batch."""

    op: ClassVar[str] = "linear"
    tokens: int
    n: int
    k: int
    batches: int = 1
    blocked: bool = False


@dataclass(frozen=True)
class Gemm:
    op: ClassVar[str] = "gemm"
    m: int
    n: int
    k: int
    batches: int = 1
    blocked: bool = False  # both operands' scales
    layer: bool = False  # `linear` with NVFP4 tokens, whose epilogue tells the operands apart
    one_scale: bool = True  # one factor serves all the sums, and any bias has the output's dtype

    def as_linear(self) -> Linear:
        """With the tokens, or else the smaller operand, decoded."""
        tokens, n = (self.m, self.n) if self.layer else sorted((self.m, self.n))
        return Linear(tokens, n, self.k, self.batches, self.blocked)


@dataclass(frozen=True)
class GroupedGemm:
    op: ClassVar[str] = "grouped_gemm"
    groups: tuple[Gemm, ...]


@dataclass(frozen=True)
class Experts:
    """`tokens` counts those of all the experts. Only the device knows how they are shared out."""

    op: ClassVar[str] = "grouped_linear"
    tokens: int
    n: int
    k: int
    experts: int
    blocked: bool = False

    def likely_tokens(self) -> float:
        """A count that most active experts stay under, if tokens pick theirs at random."""
        mean = self.tokens / max(1, min(self.tokens, self.experts))
        return min(self.tokens, mean + 1.5 * math.sqrt(mean))


Problem = Gemv | Gemm | GroupedGemm | Linear | Experts
OPERATIONS = tuple(kind.op for kind in (Gemv, Gemm, GroupedGemm, Linear, Experts))
