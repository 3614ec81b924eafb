from ..integrations.transformers.decode import Decoder

__all__ = ["Decoder"]
