"""The public products: each checks its arguments, describes its problem and asks dispatch."""

from . import experts_gradient, moe_gradient  # noqa: F401 (they register themselves)
