"""The CPU's kernels. They have no estimates, so the first that takes a problem is chosen."""

from . import compiled, in_torch

KERNELS = (*compiled.KERNELS, *in_torch.KERNELS)
