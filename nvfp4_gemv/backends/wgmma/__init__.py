"""Hopper's kernels (csrc/sm90a): `wgmma` for wide tiles of tokens, and `wgmma_narrow`."""

from ..dequantizing import DequantizingGemm
from .dense import Fp8WideLinear, NarrowLinear, WideGemm, WideLinear
from .experts import Fp8WideExperts, Fp8WideMoe, WideExperts, WideMoe
from .groups import WideGroups
from .narrow_experts import NarrowExperts, NarrowRouted
from .other_weights import WideFp8Weight, WideTransposed

KERNELS = (
    WideLinear(),
    WideGemm(WideLinear()),
    WideTransposed(),
    WideFp8Weight(),
    WideGroups(),
    WideExperts(),
    WideMoe(),
    Fp8WideLinear(),
    Fp8WideExperts(),
    Fp8WideMoe(),
    NarrowLinear(),
    DequantizingGemm(NarrowLinear()),
    NarrowExperts(),
    NarrowRouted(),
)
