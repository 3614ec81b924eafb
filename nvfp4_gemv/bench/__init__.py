"""Benchmarks. docs/benchmarks.md has the method and the results."""
