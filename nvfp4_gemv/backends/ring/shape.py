"""A ring's shape, and what a launch in that shape does."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...core.formats import ceil_div
from ...core.problems import Linear
from ..cost import Step, start_terms
from ..kernel import Kernel
from ..target import Target

MAX_TOKENS = 16
WARP_K = 128
MAX_WARPS = 16
PANEL_OCTETS = 8


class Ring(Kernel[Any, Any, Any]):
    name = "ring"
    k_multiple = 32

    def runs_on(self, target: Target) -> bool:
        return target.tma


class RingConfig(NamedTuple):
    warps: int
    stages: int
    splits: int
    workers: int


def is_roomy(target: Target) -> bool:
    """Whether an SM holds the widest slabs, or two CTAs of half that."""
    return target.shared_bytes >= 200_000


def _ring(k: int, workers: int, splits: int, max_warps: int) -> RingConfig:
    """Equal slabs, as wide as allowed, and about 60 KB of codes in flight."""
    slabs = splits * ceil_div(k, splits * max_warps * WARP_K)
    warps = ceil_div(k, slabs * WARP_K)
    if k % (2 * WARP_K) == 0 or k % 64 == 32:
        warps += warps % 2  # so that scales can be copied 16 at a time
    return RingConfig(warps, min(8, round(60 / warps)), splits, workers)


def whole_ring(k: int, target: Target, splits: int = 1) -> RingConfig:
    """One CTA on each SM."""
    widest = MAX_WARPS if is_roomy(target) else MAX_WARPS // 2
    return _ring(k, target.clusters_of(splits), splits, widest)


def halved_ring(k: int, target: Target, stages: int, widest: int = MAX_WARPS // 2) -> RingConfig:
    """Two small CTAs on each SM, of which one streams while the other starts or ends."""
    return _ring(k, 2 * target.sm_count, 1, widest)._replace(stages=stages)


def uneven_batches(batches: int, n: int, k: int) -> str | None:
    if batches > 1 and k % 64 and n % 8:
        return f"N is {n} and K is {k}; kernel 'ring' expects a multiple of 8, or of 64 for K"
    return None


def ring_step(
    model: str, layer: Linear, pieces: float, size: float, ring: RingConfig, target: Target
) -> Step:
    """Of `pieces` products like `layer`. csrc/sm90/ring/panels.cuh deals out their rows."""
    piece_octets = ceil_div(layer.n, 8)
    rounds = ceil_div(round(pieces * ceil_div(piece_octets, PANEL_OCTETS)), ring.workers)
    piece_panels = max(1, min(piece_octets, int(rounds * ring.workers / pieces)))
    octets = ceil_div(piece_octets, piece_panels) if rounds == 1 else piece_octets / piece_panels
    ctas = min(ring.workers, pieces * piece_panels) * ring.splits
    slabs = rounds * ceil_div(layer.k, ring.splits * ring.warps * WARP_K)
    stages = slabs * (ceil_div(int(octets), 2) if rounds == 1 else octets / 2)
    # Of a full slab: what the SM's CTAs have at once.
    width = ceil_div(round(ctas), target.sm_count) * ring.warps / MAX_WARPS
    is_halved = ring.workers > target.sm_count
    has_narrow_scales = layer.k % 256 > 0 or layer.blocked
    streaming = {
        "stage": stages,
        "full_stage": stages * width,
        "full_octet": slabs * octets * width,
        "full_slab": slabs * width,
        "panel": rounds,
        "token_of_full_slab": slabs * width * layer.tokens,
        "stage_with_odd_scales": stages * (layer.k % 64 > 0),
        "stage_with_narrow_scales": stages * has_narrow_scales,
        "narrow_scales_of_halved_ring": stages * has_narrow_scales * is_halved,
        "stage_with_blocked_scales": stages * layer.blocked,
        "stage_with_uneven_warps": stages * (ring.warps % 4 > 0),  # over an SM's four schedulers
        "stage_of_halved_ring": stages * is_halved,
        # Few CTAs of a halved ring may still share SMs.
        "stage_of_few_halves": stages * (is_halved and ctas <= target.sm_count),
    }
    serial = {
        **start_terms(ctas / (1 + is_halved), target),
        "first_slab": width,
        "first_slab_with_narrow_scales": width * has_narrow_scales,
        "blocked_scales": layer.blocked,
        "fewer_warps_than_schedulers": ring.warps < 4,
        "token_of_first_slab": width * layer.tokens,
        "first_stages": min(stages, ring.stages) * width * min(1, ctas / target.sm_count),
        "panel_end": rounds * (not is_halved),
        "panel_end_of_halved_ring": rounds * is_halved,
        "split_k": ring.splits > 1,
        "sender": ring.splits - 1,
        "large_cluster": ring.splits > 2,
    }
    return Step(model, size, streaming, serial)
