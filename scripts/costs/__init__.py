"""Times every candidate on this GPU, and fits the cost model's coefficients to such timings."""
