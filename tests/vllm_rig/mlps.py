"""A job that asks which of several MLPs may have their activation moved."""

import torch
from vllm.model_executor.layers.activation import SiluAndMul

from .building import configured


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up_proj, self.down_proj = torch.nn.Linear(4, 8), torch.nn.Linear(4, 4)
        self.act_fn, self.other = SiluAndMul(), torch.nn.LazyLinear(1)

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_up_proj(x)))


class WeighsItsResult(Plain):
    def forward(self, x):
        return self.other(x).sigmoid() * self.down_proj(self.act_fn(self.gate_up_proj(x)))


class ScalesItsGate(Plain):
    def forward(self, x):
        return self.down_proj(self.act_fn(2 * self.gate_up_proj(x)))


class SharesItsGate(Plain):
    def forward(self, x):
        projected = self.gate_up_proj(x)
        self.other(projected)
        return self.down_proj(self.act_fn(projected))


class ReturnsItsGate(Plain):
    def forward(self, x):
        projected = self.gate_up_proj(x)
        return self.down_proj(self.act_fn(projected)), projected


class ChoosesByLength(Plain):
    def forward(self, x):
        projected = self.gate_up_proj(x)
        return self.down_proj(self.act_fn(projected if len(x) < 16 else -projected))


class RunsElsewhere(Plain):
    def forward(self, x):
        return self.other(x)


def gated(model):
    from nvfp4_gemv.integrations.vllm.gating import take_over_gating

    with configured(model):
        mlps = [kind() for kind in (Plain, *Plain.__subclasses__())]
    return {"gated": [type(x).__name__ for x in mlps if take_over_gating(x.gate_up_proj)]}
