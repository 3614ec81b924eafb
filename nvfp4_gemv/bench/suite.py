"""What a benchmark suite is, and how its results are shown."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Row = dict[str, str | int | float | None]


@dataclass(frozen=True)
class Suite:
    title: str
    cases: Sequence[Callable[[], Row | list[Row]]]
    summarize: Callable[[list[Row]], list[Row]] = lambda rows: []


def geometric_means(rows: list[Row], by: str, columns: Sequence[str]) -> list[Row]:
    """One row for each value of the column `by`."""
    means = []
    for key in dict.fromkeys(row[by] for row in rows):
        mean: Row = {by: key}
        for column in columns:
            values = [row[column] for row in rows if row[by] == key]
            numbers = [value for value in values if isinstance(value, float)]
            complete = len(numbers) == len(values)
            mean[f"geomean {column}"] = statistics.geometric_mean(numbers) if complete else None
        means.append(mean)
    return means


def worst(rows: list[Row], column: str, count: int) -> list[Row]:
    return sorted(rows, key=lambda row: -float(row[column] or 0))[:count]


def format_table(rows: Sequence[Row]) -> str:
    """A Markdown table, which reads well in a terminal, an issue and the docs."""

    def text(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.3f}" if value < 2 else f"{value:.2f}" if value < 10 else f"{value:.1f}"
        return "-" if value is None else str(value)

    cells = [list(rows[0]), *([text(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "| "
        + " | ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True))
        + " |"
        for line in cells
    )
