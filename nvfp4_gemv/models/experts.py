from ..integrations.transformers.experts import NVFP4Experts

__all__ = ["NVFP4Experts"]
