"""Makes Hopper run other GPUs' kernels, for tests. CONTRIBUTING.md has the use and the limits."""
