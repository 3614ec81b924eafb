from ..integrations.transformers.fusion import GatedMLP, Joined, Part, _start_sharing, _stop_sharing

__all__ = ["GatedMLP", "Joined", "Part", "_start_sharing", "_stop_sharing"]
