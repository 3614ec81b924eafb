"""Stands for a CUDA graph on the CPU. A replay repeats the operators, and none of the Python."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nvfp4_gemv.integrations.transformers import capturing, generating
from nvfp4_gemv.packed.weight import _written


class RecordedGraph(TorchDispatchMode):
    def __init__(self, function, device):
        super().__init__()
        self.calls, self.overwritten = [], []
        try:
            with self:
                self.result = function()
        finally:
            for tensor, old in reversed(self.overwritten):  # a capture computes nothing
                tensor.copy_(old)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if capturing.is_composite(func):
            with self:
                return func.decompose(*args, **kwargs or {})
        written = [x for x in _written(func, args, kwargs or {}) if x is not None]
        if torch.Tag.inplace_view not in func.tags:
            self.overwritten += [(x, x.clone()) for x in written]
        result = func(*args, **kwargs or {})
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        for func, args, kwargs, result in self.calls:
            for old, new in zip(*map(tree_leaves, (result, func(*args, **kwargs))), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def replay_on_the_cpu(monkeypatch):
    monkeypatch.setattr(generating, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(capturing, "Graph", RecordedGraph)
    monkeypatch.setattr(capturing, "capturing_stream", lambda device: contextlib.nullcontext())
    # The CPU's experts use the host, so they go through their operators, which a replay calls.
    for module in ("moe", "grouped_linear"):
        monkeypatch.setattr(f"nvfp4_gemv.ops.{module}.needs_grad", lambda *tensors: True)
