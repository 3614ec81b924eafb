"""Names that whole models saved by `torch.save` may hold. The code is in `integrations`."""
