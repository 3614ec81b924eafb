from ..integrations.transformers.save import _refuse_save_pretrained

__all__ = ["_refuse_save_pretrained"]
