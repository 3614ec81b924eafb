from ..integrations.transformers.tokenizer import load_tokenizer

__all__ = ["load_tokenizer"]
