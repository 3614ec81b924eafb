"""Which layout some scales have: the only one that their shape fits, or the one that is stated."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

ScaleLayout = Literal["linear", "blocked"]
LayoutPair = tuple[ScaleLayout | None, ScaleLayout | None]
Shape = tuple[int, ...]

UNSTATED: LayoutPair = (None, None)


def require_layout(name: str, layout: object) -> None:
    if layout not in ("linear", "blocked"):
        raise ValueError(f"{name} is {layout!r}; expected 'linear' or 'blocked'")


def layout_pair(stated: ScaleLayout | LayoutPair | None) -> LayoutPair:
    """A product's `scale_layout`, as one for each operand."""
    if not isinstance(stated, tuple | list):
        stated = (stated, stated)
    if len(stated) != 2:
        raise ValueError(f"scale_layout has {len(stated)} items; expected a pair, for sfa and sfb")
    for layout in stated:
        if layout is not None:
            require_layout("scale_layout", layout)
    return stated[0], stated[1]


def layout_of(
    name: str,
    shape: Shape,
    linear: Sequence[Shape],
    blocked: Sequence[Shape],
    stated: ScaleLayout | None,
    advice: str = "",
) -> ScaleLayout:
    """`linear` and `blocked` are the shapes that each layout may have, the usual one first.

    `advice` ends the errors that another `scale_layout` would mend.
    """
    # Without padding, linear scales reshape to any blocked form but the 6-D view.
    is_reshaped = len(shape) <= len(linear[0]) and math.prod(shape) == math.prod(linear[0]) > 0
    if stated is None and is_reshaped and shape in blocked:
        as_linear = 'scale_layout="linear"' if shape in linear else f"them as {list(linear[0])}"
        raise ValueError(
            f"{name} has shape {list(shape)}, which fits both layouts. If the scales are swizzled, "
            'as those of to_blocked, vLLM and FlashInfer are, pass scale_layout="blocked". If they '
            f"are row-major, as those of quantize and checkpoints are, pass {as_linear}{advice}"
        )
    if stated != "blocked" and shape in linear:
        return "linear"
    if stated != "linear" and shape in blocked:
        return "blocked"

    forms = " or ".join(str(list(form)) for form in blocked)
    expected = {"linear": f"{list(linear[0])} for linear", "blocked": f"{forms} for blocked"}
    wanted = ", or ".join(expected.values()) if stated is None else expected[stated]
    message = f"{name} has shape {list(shape)}; expected {wanted} scales"
    if shape in linear or shape in blocked:
        other = "linear" if stated == "blocked" else "blocked"
        message += f'. It fits {other} ones, but scale_layout is "{stated}"{advice}'
    raise ValueError(message)
