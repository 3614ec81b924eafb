"""The public products: each checks its arguments, describes its problem and asks dispatch."""
