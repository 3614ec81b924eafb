"""The README's chart, drawn from the results of the linear suite."""

from __future__ import annotations

import math
from typing import Any

_SERIES = (
    ("chained", "nvfp4_gemv", "#2f7d32"),
    ("Humming", "Humming", "#e08a00"),
    ("cuBLAS bf16", "cuBLAS bf16", "#8a8f98"),
)
_WIDTH, _HEIGHT, _FLOOR, _TALLEST = 720, 300, 250, 170


def _text(x: float, y: float, text: str, anchor: str = "middle", size: int = 12) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}">{text}</text>'


def _bar(x: float, y: float, width: float, height: float, colour: str) -> str:
    return (
        f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" fill="{colour}"/>'
    )


def linear_chart(summary: list[dict[str, Any]], device: str) -> str:
    """An SVG of each contender's speed over cuBLAS's, for each token count."""
    series = [entry for entry in _SERIES if summary[0][f"geomean {entry[0]}"] is not None]
    speeds = [
        [row["geomean cuBLAS bf16"] / row[f"geomean {key}"] for key, _, _ in series]
        for row in summary
    ]
    unit = _TALLEST / math.ceil(max(map(max, speeds)))
    pitch = (_WIDTH - 40) / len(summary)
    width = pitch / (len(series) + 1)
    parts = [
        _bar(0, 0, _WIDTH, _HEIGHT, "white"),
        _text(20, 26, f"linear on {device}: speed relative to cuBLAS bf16", "start", 15),
        _text(
            _WIDTH / 2,
            _FLOOR + 38,
            "tokens (geometric mean over six weight shapes; higher is faster)",
        ),
    ]
    for index, (_, label, colour) in enumerate(series):
        left = _WIDTH - 120 * (len(series) - index)
        parts += [_bar(left, 40, 12, 12, colour), _text(left + 17, 50, label, "start")]
    for group, (row, values) in enumerate(zip(summary, speeds, strict=True)):
        parts.append(_text(20 + (group + 0.5) * pitch, _FLOOR + 18, f"{row['tokens']:,}"))
        for index, speed in enumerate(values):
            x, top = 20 + group * pitch + (index + 0.5) * width, _FLOOR - speed * unit
            parts.append(_bar(x + 1, top, width - 2, speed * unit, series[index][2]))
            parts.append(_text(x + width / 2, top - 4, f"{speed:.2f}", size=10))
    size = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" font-family="sans-serif"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
