"""NVFP4 matrix products for PyTorch. docs/api.md is the reference."""

from typing import TYPE_CHECKING, Any

from . import gpumode, stored_names
from ._native import set_launch_overlap
from ._version import VERSION as __version__
from .checkpoint import load_weights
from .core.layouts import from_blocked, to_blocked
from .core.swiglu import SwiGLU
from .core.tensor import NVFP4Tensor
from .dispatch import kernels
from .dispatch.tuning import autotune
from .integrations.transformers import (
    dequantize_model,
    load_model,
    quantize_model,
    register_transformers,
    require_models_extra,
    save_model,
)
from .nn import NVFP4Linear
from .ops.grouped_gemm import grouped_gemm
from .ops.grouped_linear import grouped_linear
from .ops.linear import linear
from .ops.moe import moe
from .ops.product import gemm, gemv
from .ops.quantize import quantize
from .stored_names import upgrade_adapter

if TYPE_CHECKING:
    from .integrations.transformers.on_load import QuantizationConfig as QuantizationConfig

__all__ = [
    "NVFP4Linear",
    "NVFP4Tensor",
    "SwiGLU",
    "__version__",
    "autotune",
    "dequantize_model",
    "from_blocked",
    "gemm",
    "gemv",
    "gpumode",
    "grouped_gemm",
    "grouped_linear",
    "kernels",
    "linear",
    "load_model",
    "load_weights",
    "moe",
    "quantize",
    "quantize_model",
    "register_transformers",
    "save_model",
    "set_launch_overlap",
    "to_blocked",
    "upgrade_adapter",
]

stored_names.register()


def __getattr__(name: str) -> Any:
    """`QuantizationConfig` derives from a class of transformers, so it loads on first use."""
    if name != "QuantizationConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_models_extra()
    from .integrations.transformers.on_load import QuantizationConfig

    return QuantizationConfig
