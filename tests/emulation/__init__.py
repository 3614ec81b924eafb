"""Makes Hopper run other GPUs' kernels, for tests. docs/building.md has the use and the limits."""
