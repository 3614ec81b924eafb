"""The activation of vLLM's experts, as its `apply_moe_activation` defines it, in `moe`'s terms."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from ...core.swiglu import SwiGLU

# Of FusedMoEConfig.
ACTIVATION_OPTIONS = (
    *("swiglu_limit", "swiglu_alpha", "swiglu_beta"),
    *("activation_situ_beta", "activation_situ_linear_beta"),
)


def moe_activation(config: Any) -> str | SwiGLU | None:
    """None where `moe` lacks it, or it has an option on which vLLM's own kernels disagree."""
    limit, alpha, beta, gate_cap, value_cap = (getattr(config, x) for x in ACTIVATION_OPTIONS)
    with suppress(ValueError):  # such as for a limit of 0
        match config.activation.value, limit, alpha, beta:
            case "silu" | "gelu_tanh" | "relu2_no_mul" as name, None, None | 1, None | 0:
                return str(name).removesuffix("_no_mul")
            case "silu", _, None | 1, None | 0:
                return SwiGLU(limit, limit)
            case "swigluoai", None | 7, None | 1.702, None | 1:
                return SwiGLU(7, 7, alpha=1.702, offset=1)
            case "swigluoai_uninterleave", int() | float(), _, _:
                return SwiGLU(limit, limit, alpha=1 if alpha is None else alpha, offset=beta or 0)
            case "swiglustep", _, None | 1, None | 0:
                limit = 7 if limit is None else limit
                return SwiGLU(limit, limit, mode="after")
            case "situ", None, None | 1, None | 0 if gate_cap is not None:
                return SwiGLU(gate_cap, value_cap if (value_cap or 0) > 0 else None, mode="tanh")
    return None


def is_interleaved(config: Any) -> bool:
    """Whether the rows of gates and values take turns in the checkpoint already."""
    return bool(config.activation.value == "swigluoai")
