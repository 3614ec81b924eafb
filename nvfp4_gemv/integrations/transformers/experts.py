"""An MoE layer's experts, on `moe`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...core.problems import MAX_EXPERTS
from ...core.tensor import NVFP4Tensor
from ...nn import PackedModule
from ...ops.grouped_linear import grouped_linear
from ...ops.linear import follow_autocast
from ...ops.moe import moe
from .expert_activation import moe_activation
from .fusion import ALTERNATE_ROWS, copy_rows, empty_weight, largest, rows_of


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


def require_packable_experts(name: str, module: Any) -> None:
    """For use before any layer is read or changed. Other modules than experts pass."""
    if (parts := expert_parts(module)) and (count := len(parts["down_proj"])) > MAX_EXPERTS:
        raise ValueError(f"{name} has {count:,} experts; NVFP4 layers take at most {MAX_EXPERTS:,}")


class NVFP4Experts(torch.nn.Module):
    """Takes the place of one of transformers' `*Experts` modules, and never syncs with the host.

    Where the experts are gated, the rows of `up_proj` alternate between a gate and its value.
    """

    def __init__(
        self, original: Any, weight_of: Callable[[int, str], NVFP4Tensor], device: torch.device
    ) -> None:
        """`weight_of(expert, part)` is asked for one weight at a time. `original` loses its own."""
        super().__init__()
        require_packable_experts(type(original).__name__, original)
        parts = expert_parts(original)
        self.num_experts = len(parts["down_proj"])
        self.has_gate = "gate_proj" in parts
        inner, hidden = weight_of(0, "up_proj").shape
        shape = (self.num_experts, (1 + self.has_gate) * inner, hidden)
        self.up_proj = PackedModule(empty_weight(shape, device))
        self.down_proj = PackedModule(empty_weight((self.num_experts, hidden, inner), device))
        for expert, part, place in self.weights():
            copy_rows(place, weight_of(expert, part))

        self.activation = moe_activation(original, self.has_gate, parts["down_proj"].shape[-1])
        for name in list(original._parameters):
            delattr(original, name)
        # It stays for its activation, which is the architecture's own code.
        self.original: Any = None if self.activation else original

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "gated_epilogue" in state:  # an older pickle
            state["activation"] = "silu" if state.pop("gated_epilogue") else None
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def layer_of(self, part: str) -> PackedModule:
        return self.down_proj if part == "down_proj" else self.up_proj

    def set_input_scales(self, scale_of: Callable[[int, str], torch.Tensor | None]) -> None:
        """An expert that calibration never reached has none, and takes the largest of the rest."""
        first = ("gate_proj", "up_proj") if self.has_gate else ("up_proj",)
        for layer, parts in ((self.up_proj, first), (self.down_proj, ("down_proj",))):
            scales = [largest(scale_of(i, x) for x in parts) for i in range(self.num_experts)]
            if (widest := largest(scales)) is not None:
                stack = torch.stack([widest if scale is None else scale for scale in scales])
                layer.input_scale = stack.to(layer.packed.device)

    def weights(self) -> Iterator[tuple[int, str, NVFP4Tensor]]:
        """Each expert's projections, as views but for blocked scales."""
        ups, downs = (x.packed.to_layout("linear") for x in (self.up_proj, self.down_proj))
        for expert in range(self.num_experts):
            up = rows_of(ups, expert)
            if self.has_gate:
                gate, up = (rows_of(up, rows) for rows in ALTERNATE_ROWS)
                yield expert, "gate_proj", gate
            yield expert, "up_proj", up
            yield expert, "down_proj", rows_of(downs, expert)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        result = self.mix(follow_autocast(hidden_states), top_k_index, top_k_weights)
        return result.to(hidden_states.dtype)

    def activate(self, x: torch.Tensor) -> Any:
        """An activation that `moe` lacks, on the result of `up_proj`."""
        if not self.has_gate:
            return self.original.act_fn(x)
        gate, value = (x[:, rows] for rows in ALTERNATE_ROWS)
        return self.original._apply_gate(torch.cat([gate, value], 1))

    def mix(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        up, down = (layer.activation_options(x) for layer in (self.up_proj, self.down_proj))
        if self.activation:
            return moe(
                x,
                self.up_proj.packed,
                self.down_proj.packed,
                ids,
                weights,
                activation=self.activation,
                activations=up.get("activations"),
                input_scales=(up.get("input_scale"), down.get("input_scale")),
            )
        tokens, top_k = ids.shape
        experts, order = ids.flatten().sort(stable=True)
        each = torch.arange(self.num_experts, device=experts.device, dtype=experts.dtype)
        offsets = torch.searchsorted(experts, each, right=True, out_int32=True)
        x = grouped_linear(x[order // top_k], self.up_proj.packed, offsets, **up)
        x = grouped_linear(self.activate(x), self.down_proj.packed, offsets, **down)
        # index_add_ would be shorter, but its atomics change the bits from run to run.
        x = torch.empty_like(x).index_copy_(0, order, x).unflatten(0, (tokens, top_k))
        return torch.sum(x * weights.unsqueeze(-1), 1)
