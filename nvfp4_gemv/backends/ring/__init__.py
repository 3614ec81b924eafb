"""The kernels on the TMA ring (csrc/sm90/ring), which stream a weight past few tokens."""

from ..dequantizing import DequantizingGemm
from .dense import RingGemv, RingLinear
from .experts import DirectRing, RingExperts, RoutedRing

KERNELS = (
    RingGemv(),
    RingLinear(),
    DequantizingGemm(RingLinear()),
    RingExperts(),
    DirectRing(),
    RoutedRing(),
)
