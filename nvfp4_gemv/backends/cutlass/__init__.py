"""The kernels for Blackwell's FP4 tensor cores. Their costs are reasoned, and not timed."""

from .fused import FusedExperts, FusedGemm, FusedGroups, FusedLinear
from .stock import StockGemm, StockGemv, StockGroups

KERNELS = (
    FusedLinear(),
    FusedGemm(),
    FusedGroups(),
    FusedExperts(),
    *(kind(sms) for kind in (StockGemv, StockGemm, StockGroups) for sms in (2, 1)),
)
