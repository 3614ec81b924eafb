"""Number formats, scale layouts, NVFP4Tensor, and the checks of arguments."""
