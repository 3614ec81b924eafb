from ..integrations.transformers.parallel import _Gather, _sum_over_ranks

__all__ = ["_Gather", "_sum_over_ranks"]
