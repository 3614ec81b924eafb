"""`gemv` with plain loads (csrc/sm80/gemv)."""

from __future__ import annotations

from typing import NamedTuple

from ...core.formats import ceil_div
from ...core.problems import Gemv
from ..cost import WEIGHT_BYTES, Step, start_terms
from ..native import GemvKernel
from ..target import Target
from .base import Portable

MAX_STAGED_K = 28672  # kMaxStagedK in csrc/sm80/gemv/gemv_portable.cu
SM_THREADS = 512  # of 128 registers


class GemvConfig(NamedTuple):
    threads: int
    lanes_per_row: int
    rows_per_lane: int
    tiles_per_cta: int = 1
    stage_vector: bool = False


def _power_of_two_below(value: int) -> int:
    return 1 << (value.bit_length() - 1)


def _whole_groups(lanes: int, rows_per_lane: int) -> GemvConfig:
    return GemvConfig(max(lanes, 128), lanes, rows_per_lane)


def _staged(problem: Gemv, target: Target, steps: int) -> GemvConfig:
    """A lane takes about `steps` steps along K. 32 rows pay for dequantising the vector."""
    lanes = min(_power_of_two_below(max(16, problem.k // 32 // steps)), 256)
    threads = 256 if lanes > 32 else 128
    tile_rows = threads // lanes * 2
    tiles = ceil_div(problem.m, tile_rows) * max(1, problem.batches)
    filling = ceil_div(tiles, 512 // threads * target.sm_count)
    return GemvConfig(threads, lanes, 2, min(filling, 32 // tile_rows), True)


def _may_stage(problem: Gemv) -> bool:
    return 1024 <= problem.k <= MAX_STAGED_K and problem.m >= 256


def _best_gemv(problem: Gemv, target: Target) -> GemvConfig:
    chunks = max(1, problem.k // (16 if problem.k % 32 else 32))
    if problem.k < 512 and problem.m >= 512:
        # Rows this short leave a lane too little work to pay for dequantising the vector.
        return GemvConfig(256, min(4, _power_of_two_below(chunks)), 2, 4, True)
    has_rows_to_spare = problem.m * problem.batches >= 32 * target.sm_count
    if _may_stage(problem) and has_rows_to_spare and not target.fp4_tensor_cores:
        return _staged(problem, target, 7)
    # About four steps along K for each lane.
    lanes = _power_of_two_below(max(chunks // 4, min(chunks, 4)))
    rows_per_sm = ceil_div(problem.m * problem.batches, target.sm_count)
    if rows_per_sm <= 4:
        return _whole_groups(min(lanes, 512), max(2, rows_per_sm))
    if rows_per_sm <= 8:
        return _whole_groups(min(lanes, 256), ceil_div(rows_per_sm, 2))
    return _whole_groups(min(lanes, 128), 3 if rows_per_sm <= 12 else 4)


class PortableGemv(Portable, GemvKernel[GemvConfig]):
    def configs(self, problem: Gemv, target: Target) -> list[GemvConfig]:
        best = _best_gemv(problem, target)
        widths = (best.lanes_per_row // 2, best.lanes_per_row, best.lanes_per_row * 2)
        plain = [_whole_groups(x, rows) for x in widths if 1 <= x <= 512 for rows in (2, 4)]
        staged = [_staged(problem, target, steps) for steps in (3, 7, 14) if _may_stage(problem)]
        return [best, *plain, *staged]

    def steps(self, problem: Gemv, config: GemvConfig, target: Target) -> list[Step]:
        threads, lanes, rows, tiles, staged = config
        ctas = ceil_div(ceil_div(problem.m, threads // lanes * rows), tiles) * problem.batches
        chunk = 16 if problem.k % 32 else 32
        sm_ctas, turns = ceil_div(ctas, target.sm_count), ceil_div(problem.k, chunk * lanes)
        waves = ceil_div(sm_ctas * threads, SM_THREADS)
        warp_tiles = sm_ctas * tiles * threads / 32
        streaming = {
            "row_chunk": warp_tiles * turns * rows,
            "vector_chunk": sm_ctas * problem.k / 1024 if staged else warp_tiles * turns,
            "row_chunk_of_part_of_a_line": warp_tiles * turns * rows * (chunk * lanes < 256),
            "row_chunk_with_blocked_scales": warp_tiles * turns * rows * problem.blocked,
            "row_end": warp_tiles * rows,
            "turn": waves * tiles * turns,
            "row_of_turn": waves * tiles * turns * rows,
        }
        size = WEIGHT_BYTES * problem.batches * problem.m * problem.k
        serial = {
            **start_terms(ctas, target),
            "wave": waves,
            "cta": sm_ctas,
            "turn_of_last_wave": tiles * turns,
            "row_of_last_wave": tiles * turns * rows,
            # A warp's arithmetic waits for its own loads.
            "microsecond_of_memory": size / target.memory_rate,
            "sum_across_warps": waves * tiles * (lanes > 32),
        }
        return [Step(f"portable.gemv{'.staged' * staged}.{chunk}", size, streaming, serial)]
