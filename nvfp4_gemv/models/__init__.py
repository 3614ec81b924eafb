"""Checkpoints and transformers models. `nvfp4_gemv.checkpoints` is the public face."""
