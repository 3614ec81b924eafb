"""Runs a real vLLM in processes of its own, on a GPU or on the CPU."""
