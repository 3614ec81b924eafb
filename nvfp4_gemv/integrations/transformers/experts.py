"""A mixture's experts, on `grouped_linear`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...core.tensor import NVFP4Tensor
from ...nn import PackedModule
from ...ops.grouped_linear import grouped_linear
from .fusion import ALTERNATE_ROWS, copy_rows, empty_weight, is_silu, rows_of


def expert_parts(module: Any) -> dict[str, torch.Tensor]:
    """If `module` holds experts that NVFP4Experts can replace, their [E, N, K] weights by name."""
    unusual = ("is_transposed", "has_bias", "has_post_expert_norm")
    if not hasattr(module, "is_concatenated") or any(getattr(module, x, False) for x in unusual):
        return {}
    weights = dict(module.named_parameters())
    if weights.keys() == {"up_proj", "down_proj"}:
        return weights
    if weights.keys() != {"gate_up_proj", "down_proj"} or not module.is_concatenated:
        return {}
    gate, up = weights["gate_up_proj"].chunk(2, dim=1)
    return {"gate_proj": gate, "up_proj": up, "down_proj": weights["down_proj"]}


class NVFP4Experts(torch.nn.Module):
    """Takes the place of one of transformers' `*Experts` modules, and never syncs with the host.

    Where the experts are gated, the rows of `up_proj` alternate between a gate and its value.
    """

    def __init__(
        self, original: Any, weight_of: Callable[[int, str], NVFP4Tensor], device: torch.device
    ) -> None:
        """`weight_of(expert, part)` is asked for one weight at a time. `original` loses its own."""
        super().__init__()
        parts = expert_parts(original)
        self.num_experts = len(parts["down_proj"])
        self.has_gate = "gate_proj" in parts
        inner, hidden = weight_of(0, "up_proj").shape
        shape = (self.num_experts, (1 + self.has_gate) * inner, hidden)
        self.up_proj = PackedModule(empty_weight(shape, device))
        self.down_proj = PackedModule(empty_weight((self.num_experts, hidden, inner), device))
        for expert, part, place in self.weights():
            copy_rows(place, weight_of(expert, part))

        usual_gate = self.has_gate and original._apply_gate.__name__ == "_default_apply_gate"
        self.gated_epilogue = usual_gate and is_silu(original.act_fn)
        for name in list(original._parameters):
            delattr(original, name)
        # It stays for its activation, which is the architecture's own code.
        self.original = None if self.gated_epilogue else original

    def weights(self) -> Iterator[tuple[int, str, NVFP4Tensor]]:
        """Each expert's projections, as views."""
        for expert in range(self.num_experts):
            up = rows_of(self.up_proj.packed, expert)
            if self.has_gate:
                gate, up = (rows_of(up, rows) for rows in ALTERNATE_ROWS)
                yield expert, "gate_proj", gate
            yield expert, "up_proj", up
            yield expert, "down_proj", rows_of(self.down_proj.packed, expert)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        tokens, top_k = top_k_index.shape
        experts, order = top_k_index.flatten().sort(stable=True)
        each = torch.arange(self.num_experts, device=experts.device, dtype=experts.dtype)
        offsets = torch.searchsorted(experts, each, right=True, out_int32=True)
        x = hidden_states[order // top_k]
        x = grouped_linear(x, self.up_proj.packed, offsets, gated=self.gated_epilogue)
        if self.original is not None and self.has_gate:
            x = self.original._apply_gate(torch.cat([x[:, rows] for rows in ALTERNATE_ROWS], 1))
        elif self.original is not None:
            x = self.original.act_fn(x)
        x = grouped_linear(x, self.down_proj.packed, offsets)
        # index_add_ would be shorter, but its atomics change the bits from run to run.
        x = torch.empty_like(x).index_copy_(0, order, x).unflatten(0, (tokens, top_k))
        return torch.sum(x * top_k_weights.unsqueeze(-1), 1).to(hidden_states.dtype)
