"""The name that pickles know NVFP4Tensor by."""

from .core.tensor import NVFP4Tensor

__all__ = ["NVFP4Tensor"]

# `torch.load(weights_only=True)` compares the name in a file with the allowed class's own.
NVFP4Tensor.__module__ = __name__
