"""Random problems, float64 results and the accuracy bound, for `check`, `bench` and the tests.

The float64 results share no code with the paths that they judge.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..core.conversions import scale_that_fits
from ..core.layouts import six_d_view, to_blocked
from ..core.swiglu import SwiGLU
from ..core.tensor import NVFP4Tensor
from ..ops.quantize import quantize

_CHUNK_VALUES = 1 << 24


class Expected(NamedTuple):
    """A float64 result, and the sum of the magnitudes that went into each element."""

    values: torch.Tensor
    magnitudes: torch.Tensor

    def error(self, result: torch.Tensor) -> float:
        """The largest error as a share of the promised bound: 1 or less passes, a NaN never."""
        info = torch.finfo(result.dtype)
        values = self.values.reshape(result.shape)
        if not bool((values.abs() <= info.max).all()):
            raise ValueError(f"the float64 result is not finite in {result.dtype}")
        if result.numel() == 0:
            return 0.0
        ulp = info.eps * values.abs().clamp(min=info.tiny).log2().floor().exp2()
        bound = ulp + 2.0**-18 * self.magnitudes.reshape(result.shape)
        shares = (result.double() - values).abs() / bound
        return float(shares.nan_to_num(nan=math.inf, posinf=math.inf).max())

    def plus(self, terms: torch.Tensor) -> Expected:
        return Expected(self.values + terms, self.magnitudes + terms.abs())

    def gated(
        self,
        of_gate: Callable[[torch.Tensor], torch.Tensor] = torch.nn.functional.silu,
        of_value: Callable[[torch.Tensor], torch.Tensor] = torch.positive,
        offset: float = 0.0,
    ) -> Expected:
        """`of_gate(gate) * (of_value(value) + offset)` for pairs of columns.

        It takes slopes of at most 1.1, which is SiLU's whatever its alpha and limit, and of 1.
        """
        gate, value = of_gate(self.values[..., 0::2]), of_value(self.values[..., 1::2]) + offset
        gate_sizes = self.magnitudes[..., 0::2]
        value_sizes = self.magnitudes[..., 1::2] + abs(offset)
        return Expected(gate * value, 1.1 * gate_sizes * value.abs() + gate.abs() * value_sizes)

    def activated(self, activation: str | SwiGLU | None, clamp: float = math.inf) -> Expected:
        """For those arguments of `grouped_linear` or `moe`."""
        if activation is None:
            return self
        if activation == "relu2":
            positive, sizes = self.values.relu(), self.magnitudes
            return Expected(positive**2, 2 * (positive + 2.0**-18 * sizes) * sizes)
        if isinstance(activation, SwiGLU):
            of_gate, of_value = (functools.partial(f, activation) for f in (_of_gate, _of_value))
            return self.gated(of_gate, of_value, activation.offset)
        gelu = functools.partial(torch.nn.functional.gelu, approximate="tanh")
        function = gelu if activation == "gelu_tanh" else torch.nn.functional.silu
        return self.gated(lambda x: function(x.clamp(max=clamp)), lambda x: x.clamp(-clamp, clamp))


def _of_gate(form: SwiGLU, gate: torch.Tensor) -> torch.Tensor:
    limit = form.gate_limit or math.inf
    if form.mode == "tanh":
        return _tanh_capped(gate, limit) * (form.alpha * gate).sigmoid()
    if form.mode == "before":
        gate = gate.clamp(max=limit)
    return (gate * (form.alpha * gate).sigmoid()).clamp(max=limit)


def _of_value(form: SwiGLU, value: torch.Tensor) -> torch.Tensor:
    limit = form.value_limit or math.inf
    return _tanh_capped(value, limit) if form.mode == "tanh" else value.clamp(-limit, limit)


def _tanh_capped(values: torch.Tensor, limit: float) -> torch.Tensor:
    return torch.tanh(values / limit) * limit if math.isfinite(limit) else values


def _minifloat(bits: int, mantissa_bits: int, bias: int) -> float:
    exponent, mantissa = divmod(bits, 1 << mantissa_bits)
    significand = (exponent > 0) + mantissa / (1 << mantissa_bits)
    return math.ldexp(significand, max(exponent, 1) - bias)


@functools.cache
def _tables(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    codes = [(-1) ** (code >> 3) * _minifloat(code & 7, 1, 1) for code in range(16)]
    scales = [_minifloat(bits, 3, 7) for bits in range(0x7F)] + [math.nan]
    make = functools.partial(torch.tensor, dtype=torch.float64, device=device)
    return make(codes), make(scales)


def exact_values(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Codes [..., K/2] and linear scales [..., K/16] as float64 [..., K]."""
    code_table, scale_table = _tables(codes.device)
    packed = codes.view(torch.uint8).int()
    nibbles = torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)
    return code_table[nibbles] * scale_table[scales.view(torch.uint8).int()].repeat_interleave(
        16, dim=-1
    )


def exact_product(codes: torch.Tensor, scales: torch.Tensor, other: torch.Tensor) -> Expected:
    """NVFP4 [..., M, K] times float64 [..., N, K], as [..., M, N]."""
    step = max(1, _CHUNK_VALUES // max(1, 2 * codes[..., :1, :].numel()))
    values, magnitudes = [], []
    for part in zip(codes.split(step, dim=-2), scales.split(step, dim=-2), strict=True):
        matrix = exact_values(*part)
        values.append(matrix @ other.mT)
        magnitudes.append(matrix.abs() @ other.abs().mT)
    return Expected(torch.cat(values, dim=-2), torch.cat(magnitudes, dim=-2))


def random_fp4(
    shape: tuple[int, ...], device: torch.device | str, seed: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and linear scales for values of `shape`, over every code and every finite scale."""
    generator = torch.Generator(device).manual_seed(seed)
    draw = functools.partial(torch.randint, dtype=torch.uint8, device=device, generator=generator)
    *rows, k = shape
    return draw(256, (*rows, k // 2)), draw(0x7F, (*rows, k // 16))


def unambiguous(flat: torch.Tensor, linear: torch.Tensor) -> torch.Tensor:
    """The blocked form of batch-last scales, as 6-D where flat would need a `scale_layout`."""
    return flat if flat.numel() > linear.numel() else six_d_view(flat, *linear.shape)


class Operands(NamedTuple):
    """The operands of `gemv` or `gemm`, batch last, with linear scales."""

    a: torch.Tensor
    b: torch.Tensor
    sfa: torch.Tensor
    sfb: torch.Tensor

    @staticmethod
    def random(
        m: int, k: int, batches: int, device: torch.device | str, *, n: int = 1, seed: int = 0
    ) -> Operands:
        a, sfa = random_fp4((batches, m, k), device, 2 * seed)
        b, sfb = random_fp4((batches, n, k), device, 2 * seed + 1)
        return Operands(*(tensor.permute(1, 2, 0) for tensor in (a, b, sfa, sfb)))

    def blocked(self) -> Operands:
        """The same problem with blocked scales, to pass to a kernel. `expected` needs linear."""
        sfa, sfb = (unambiguous(to_blocked(linear), linear) for linear in (self.sfa, self.sfb))
        return Operands(self.a, self.b, sfa, sfb)

    def expected(self, alpha: float = 1.0) -> Expected:
        """[M, N, L]."""
        a, b, sfa, sfb = (tensor.permute(2, 0, 1) for tensor in self)
        values, magnitudes = exact_product(a, sfa, exact_values(b, sfb))
        return Expected(alpha * values.permute(1, 2, 0), abs(alpha) * magnitudes.permute(1, 2, 0))


def safe_alpha(k: int) -> float:
    """A factor that keeps full-range products well inside float16."""
    return 0.003 / math.sqrt(max(k, 256))


def random_values(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str, seed: int = 0
) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, device=device, generator=generator).to(dtype)


def random_weight(
    shape: tuple[int, ...], device: torch.device | str, seed: int = 0, *, per_row: bool = False
) -> NVFP4Tensor:
    """Full-range codes and scales, under a global scale that keeps products near 1."""
    spread = random_values((*shape[:-1], 1) if per_row else (), torch.float32, device, seed).sin()
    scale = (1.5 + spread) * safe_alpha(shape[-1])
    return NVFP4Tensor(*random_fp4(shape, device, seed), scale, scale_layout="linear")


def exact_linear(
    x: torch.Tensor, weight: NVFP4Tensor, bias: torch.Tensor | None = None
) -> Expected:
    """[tokens, N]."""
    rows = x.detach().double().reshape(math.prod(x.shape[:-1]), x.shape[-1])
    values, magnitudes = exact_product(weight.data, weight.scales, rows)
    scale = weight.scale_or_one().double()
    offset = values.new_zeros(()) if bias is None else bias.detach().double()
    return Expected((scale * values).T + offset, (scale.abs() * magnitudes).T + offset.abs())


def expert_of(weight: NVFP4Tensor, expert: int) -> NVFP4Tensor:
    scales = weight.scale_or_one().expand(*weight.shape[:2], 1)
    return NVFP4Tensor(
        weight.data[expert], weight.scales[expert], scales[expert], scale_layout="linear"
    )


def exact_experts(
    x: torch.Tensor,
    weight: NVFP4Tensor,
    offsets: torch.Tensor,
    product: Callable[[torch.Tensor, NVFP4Tensor], Expected] = exact_linear,
) -> Expected:
    """[T, N], for offsets that rise and stay within T."""
    expected = Expected(*x.new_zeros((2, len(x), weight.shape[1]), dtype=torch.float64))
    for expert, (begin, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
        if end > begin:
            part = product(x[begin:end], expert_of(weight, expert))
            expected.values[begin:end], expected.magnitudes[begin:end] = part
    return expected


def exact_moe(
    x: torch.Tensor,
    gate_up: NVFP4Tensor,
    down: NVFP4Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    activation: str | SwiGLU = "silu",
    biases: Sequence[torch.Tensor | None] = (None, None),
    clamp: float = math.inf,
) -> Expected:
    """[T, H]. Both products round to the dtype of `x`, so the magnitudes carry that too."""
    info = torch.finfo(x.dtype)

    def rounded(exact: Expected) -> torch.Tensor:
        return exact.magnitudes + 2.0**17 * info.eps * exact.values.abs().clamp(min=info.tiny)

    total = Expected(*x.new_zeros((2, *x.shape), dtype=torch.float64))
    for expert in set(ids.flatten().tolist()) & set(range(len(down.data))):
        tokens, slots = (ids == expert).nonzero().T
        up_bias, down_bias = (None if bias is None else bias[expert] for bias in biases)
        sums = exact_linear(x[tokens], expert_of(gate_up, expert), up_bias)
        hidden = sums.activated(activation, clamp)
        own, factors = expert_of(down, expert), weights[tokens, slots, None].double()
        result = exact_linear(hidden.values, own, down_bias)
        magnitudes = rounded(result) + exact_linear(rounded(hidden), own).magnitudes
        total.values.index_add_(0, tokens, factors * result.values)
        total.magnitudes.index_add_(0, tokens, factors.abs() * magnitudes)
    return total


def exact_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> Expected:
    wide = x.double()
    values = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.double()
    return Expected(values, torch.zeros_like(values))


def exactly_rounded(x: torch.Tensor, scale: torch.Tensor | float | None = None) -> torch.Tensor:
    """In float64, what `activations="nvfp4"` makes of `x`: the values of the CPU's `quantize`."""
    if scale is None:
        scale = scale_that_fits(x.cpu().abs().amax(-1, keepdim=True))
    packed = quantize(x.cpu(), scale.cpu() if isinstance(scale, torch.Tensor) else scale)
    return (exact_values(packed.data, packed.scales) * packed.scale_or_one().double()).to(x.device)
