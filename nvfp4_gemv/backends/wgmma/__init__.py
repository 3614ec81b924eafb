"""Hopper's kernels (csrc/sm90a): `wgmma` for wide tiles of tokens, and `wgmma_narrow`."""

from ..dequantizing import DequantizingGemm
from .dense import Fp8WideLinear, NarrowLinear, WideGemm, WideLinear
from .experts import Fp8WideExperts, NarrowExperts, NarrowRouted, WideExperts
from .groups import WideGroups

KERNELS = (
    WideLinear(),
    WideGemm(WideLinear()),
    WideGroups(),
    WideExperts(),
    Fp8WideLinear(),
    Fp8WideExperts(),
    NarrowLinear(),
    DequantizingGemm(NarrowLinear()),
    NarrowExperts(),
    NarrowRouted(),
)
