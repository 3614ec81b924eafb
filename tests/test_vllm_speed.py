"""How scripts/vllm_speed.py turns timings and traces into its table. These need no vLLM."""

import pytest
from vllm_speed import SIZES, table
from vllm_timed_engine import TIMED_STEPS, kernel_times, per_timed_step


def record(clock, busy):
    return {
        "seconds": {size: [ms / 1e3 for ms in clock] for size in SIZES},
        "kernels": {size: {f"kernel {ms}": (1, ms / 1e3) for ms in busy} for size in SIZES},
    }


def test_busy_time_has_no_gaps_and_no_overlaps():
    launches = [(50, 70, "a"), (0, 30, "a"), (10, 20, "inside"), (25, 40, "b")]
    times = {name: (n, round(1e9 * x)) for name, (n, x) in kernel_times(launches).items()}
    assert times == {"a": (2, 50), "inside": (1, 0), "b": (1, 10)}


def test_a_step_leaves_the_prompts_out():
    start = {"prefill": (5, 9.0), "both": (8, 4.0)}
    whole = {"prefill": (5, 9.5), "both": (8 + 2 * TIMED_STEPS, 4.0 + 3 * TIMED_STEPS)}
    assert per_timed_step(whole, start) == {"both": (2, 3)}


@pytest.mark.parametrize(
    ("marlin", "clock", "busy"),
    [(record([9], [3]), "4.00 (2.000)", "2.00 (1.500)"), (record([], []), "(nan)", "(nan)")],
    ids=["the faster back end", "none if one failed"],
)
def test_the_speed_up(marlin, clock, busy):
    modes = {"stock": record([8], [6]), "marlin": marlin, "plug-in": record([1, 4, 5], [2])}
    text = table({"llama": modes})
    assert "contexts of 36 to 100 tokens" in text and "Batch 256" in text
    lines = [line for line in text.splitlines() if "plug-in" in line]
    assert [lines[0].count(clock), lines[1].count(busy)] == [len(SIZES)] * 2
