"""What decides a kernel and its configuration: sizes and layouts, and never a tensor."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

PADDED_N = 128  # the rows of a GEMV's b, as CUTLASS and GPU MODE have it
MAX_GROUPS = 16  # a launch; kMaxGroups in csrc/params.h
MAX_EXPERTS = 1024  # kMaxExperts there
MAX_ROUTED_PAIRS = 1024  # kMaxRoutedPairs there


Kind = TypeVar("Kind")


class _Layer:
    def as_kind(self, kind: type[Kind]) -> Kind:
        """The same sizes, for a related operation."""
        return kind(**vars(self))


@dataclass(frozen=True)
class Gemv:
    op: ClassVar[str] = "gemv"
    m: int
    k: int
    batches: int = 1
    blocked: bool = False  # both operands' scales


@dataclass(frozen=True)
class Linear(_Layer):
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
        """With the tokens, or else the smaller operand, dequantised."""
        tokens, n = (self.m, self.n) if self.layer else sorted((self.m, self.n))
        return Linear(tokens, n, self.k, self.batches, self.blocked)


@dataclass(frozen=True)
class GroupedGemm:
    op: ClassVar[str] = "grouped_gemm"
    groups: tuple[Gemm, ...]


@dataclass(frozen=True)
class Experts(_Layer):
    """`tokens` counts those of all the experts. Only the device knows how they are shared out."""

    op: ClassVar[str] = "grouped_linear"
    tokens: int
    n: int
    k: int
    experts: int
    blocked: bool = False
    top_k: int = field(default=0, repr=False)  # in `moe`, how many experts each token picks

    def __str__(self) -> str:
        return f"{self!r} of top {self.top_k}" if self.top_k else repr(self)


class Nvfp4Linear(Linear):
    op = "linear_nvfp4"


class Nvfp4Experts(Experts):
    op = "grouped_linear_nvfp4"


class Fp8Linear(Linear):
    op = "linear_fp8"


class Fp8Experts(Experts):
    op = "grouped_linear_fp8"


class TransposedLinear(Linear):
    """The gradient of a layer's input. The weight is [k, n]."""

    op = "linear_transposed"


class Fp8WeightLinear(Linear):
    """The weight is stored in FP8, with at most one scale in each row."""

    op = "linear_fp8_weight"


class RoutedExperts(Experts):
    """The first product of `moe`, on tokens that are not sorted."""

    op = "routed"


@dataclass(frozen=True)
class Moe(_Layer):
    """All of `moe`."""

    op: ClassVar[str] = "moe"
    first: Experts
    second: Experts

    @property
    def k(self) -> int:
        return self.first.k

    @property
    def tokens(self) -> int:
        return self.first.tokens // max(1, self.first.top_k)


class Fp8Moe(Moe):
    op = "moe_fp8"


Problem = Gemv | Gemm | GroupedGemm | Linear | Experts | Moe
ROUNDED_KINDS: dict[tuple[str, str], type[Linear | Experts]] = {
    (Linear.op, "nvfp4"): Nvfp4Linear,
    (Linear.op, "fp8"): Fp8Linear,
    (Experts.op, "nvfp4"): Nvfp4Experts,
    (Experts.op, "fp8"): Fp8Experts,
}
# Every device has a kernel for each of these, which takes any problem.
OPERATIONS = tuple(
    kind.op for kind in (Gemv, Gemm, GroupedGemm, Linear, Experts, Nvfp4Linear, Nvfp4Experts)
)
