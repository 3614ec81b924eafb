"""The public products: their operand checks, and the way from a call to a kernel."""
