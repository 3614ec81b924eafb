"""An MoE layer's experts, on `moe`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ...core.activations import Activations
from ...core.problems import MAX_EXPERTS
from ...core.swiglu import SwiGLU
from ...core.tensor import NVFP4Tensor
from ...ops.grouped_linear import grouped_linear
from ...ops.linear import follow_autocast
from ...ops.moe import moe
from ...packed.module import PackedModule, in_16_bits
from ...packed.nvfp4 import ALTERNATE_ROWS, NVFP4Weight, copy_rows, empty_rows, largest, rows_of
from ...packed.weight import PackedWeight
from .expert_activation import moe_activation

# The projections that each stack holds.
PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",)}
PARTS |= {"down_proj": ("down_proj",)}


def takes_no_routing(module: Any) -> bool:
    """Llama 4's experts each get every token, as zeros where the router chose another."""
    if hasattr(module, "is_concatenated") or not hasattr(module, "act_fn"):
        return False
    forward = getattr(module, "plain_class", type(module)).forward
    return len(inspect.signature(forward).parameters) == 2


def stack_names(module: Any) -> tuple[str, ...]:
    """Those of the two products' weights, if `module` is one of transformers' `*Experts`."""
    names = tuple(x for x in PARTS if getattr(module._parameters.get(x), "ndim", 0) == 3)
    is_known = len(names) == 2 and (hasattr(module, "is_concatenated") or takes_no_routing(module))
    return names if is_known and names[1] == "down_proj" else ()


def layout_of(module: Any, name: str) -> dict[str, bool]:
    """How the stack `name` differs from the order that the kernels read."""
    gates_first = name == "gate_up_proj" and getattr(module, "is_concatenated", True)
    return {"gates_first": gates_first, "transposed": getattr(module, "is_transposed", True)}


def split_stack(module: Any, name: str, stack: torch.Tensor) -> dict[str, torch.Tensor]:
    """Views [E, N, K] of each projection in a 16-bit stack."""
    layout = layout_of(module, name)
    rows = stack.mT if layout["transposed"] else stack
    if name != "gate_up_proj":
        return {name: rows}
    halves = rows.chunk(2, 1) if layout["gates_first"] else [rows[:, x] for x in ALTERNATE_ROWS]
    return dict(zip(PARTS[name], halves, strict=True))


def expert_parts(module: Any) -> dict[str, torch.Tensor]:
    """If `module` holds experts that are not packed, their [E, N, K] weights by name."""
    names = () if isinstance(module, PackedModule) else stack_names(module)
    stacks = (split_stack(module, name, module._parameters[name]) for name in names)
    return {part: weight for stack in stacks for part, weight in stack.items()}


def require_packable_experts(name: str, module: Any) -> None:
    """For use before any layer is read or changed. Other modules than experts pass."""
    if stack_names(module) and (count := len(module.down_proj)) > MAX_EXPERTS:
        raise ValueError(f"{name} has {count:,} experts; NVFP4 layers take at most {MAX_EXPERTS:,}")


def projections(name: str, stack: NVFP4Tensor) -> Iterator[tuple[int, str, NVFP4Tensor]]:
    """Each expert's, as views but for blocked scales."""
    stack = stack.to_layout("linear")
    for expert in range(len(stack.data)):
        own = rows_of(stack, expert)
        parts = [rows_of(own, x) for x in ALTERNATE_ROWS] if name == "gate_up_proj" else [own]
        yield from ((expert, part, x) for part, x in zip(PARTS[name], parts, strict=True))


def nvfp4_stack(
    module: Any,
    name: str,
    weight_of: Callable[[int, str], NVFP4Tensor],
    device: torch.device,
    scale_of: Callable[[int, str], torch.Tensor | None] = lambda expert, part: None,
) -> NVFP4Weight:
    """`weight_of(expert, part)` is asked for one weight at a time, and `scale_of` for its input's.

    An expert that calibration never reached has no input scale, and takes the largest of the rest.
    """
    old = module._parameters[name]
    n, k = weight_of(0, PARTS[name][0]).shape
    stack = empty_rows((len(old), len(PARTS[name]) * n, k), device)
    for expert, part, place in projections(name, stack):
        copy_rows(place, weight_of(expert, part))
    scales = [largest(scale_of(i, part) for part in PARTS[name]) for i in range(len(old))]
    if (widest := largest(scales)) is not None:
        widest = torch.stack([widest if scale is None else scale for scale in scales]).to(device)
    return NVFP4Weight.of(stack, old.dtype, widest, **layout_of(module, name))


class PackedExperts(PackedModule):
    """Added to one of transformers' `*Experts` modules. In NVFP4, it never syncs with the host."""

    stacks: tuple[str, ...]
    moe_activation: str | SwiGLU | None
    activations: Activations = None

    @classmethod
    def pack(cls, module: Any, stacks: dict[str, Any], activations: Activations = None) -> None:
        inner = split_stack(module, "down_proj", module.down_proj)["down_proj"].shape[-1]
        module.moe_activation = moe_activation(module, "gate_up_proj" in stacks, inner)
        module.stacks, module.activations = tuple(stacks), activations
        module._parameters.update({name: x.laid_out_for(activations) for name, x in stacks.items()})
        (PackedExpertsOfEveryToken if takes_no_routing(module) else cls).add_to(module)

    def make_plain(self) -> None:
        del self.stacks, self.moe_activation, self.activations
        super().make_plain()

    def state_prefix(self, name: str) -> str:
        return f"{PARTS[name][-1]}."

    def is_nvfp4(self) -> bool:
        return all(isinstance(self._parameters.get(name), NVFP4Weight) for name in self.stacks)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> Any:
        if not self.is_nvfp4():
            return self.dequantized(hidden_states, top_k_index, top_k_weights)
        x = follow_autocast(in_16_bits(hidden_states))
        return self.mix(x, top_k_index, top_k_weights).to(hidden_states.dtype)

    def mix(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        up, down = (getattr(self, name) for name in self.stacks)
        first, second = (stack.activation_options(self.activations, x) for stack in (up, down))
        biases = [getattr(self, f"{name}_bias", None) for name in self.stacks]
        has_norm = getattr(self, "has_post_expert_norm", False)
        if self.moe_activation and not has_norm:
            return moe(
                *(x, up.packed, down.packed, ids, weights),
                biases=biases,
                activation=self.moe_activation,
                activations=first.get("activations"),
                input_scales=(first.get("input_scale"), second.get("input_scale")),
            )
        tokens, top_k = ids.shape
        experts, order = ids.flatten().sort(stable=True)
        each = torch.arange(len(down.codes), device=experts.device, dtype=experts.dtype)
        offsets = torch.searchsorted(experts, each, right=True, out_int32=True)
        x = grouped_linear(x[order // top_k], up.packed, offsets, biases[0], **first)
        x = grouped_linear(self.activate(x), down.packed, offsets, biases[1], **second)
        x = self._apply_post_expert_norm(x, experts) if has_norm else x
        # index_add_ would be shorter, but its atomics change the bits from run to run.
        x = torch.empty_like(x).index_copy_(0, order, x).unflatten(0, (tokens, top_k))
        return torch.sum(x * weights.unsqueeze(-1), 1)

    def activate(self, x: torch.Tensor) -> Any:
        """The architecture's own activation, on the result of the first product."""
        if self.stacks[0] == "up_proj":
            return self.act_fn(x)
        if self.is_concatenated:
            x = torch.cat([x[:, rows] for rows in ALTERNATE_ROWS], 1)
        return self._apply_gate(x)

    def dequantized(self, *inputs: torch.Tensor) -> Any:
        """The architecture's own code, on a 16-bit copy that lasts for the call.

        This is how an adapter on the experts runs: peft adds it to a stack by a parametrization.
        """
        changes = dict(getattr(self, "parametrizations", {}))

        def run(*inputs: torch.Tensor) -> Any:
            plain = object.__new__(self.plain_class)
            vars(plain).update(vars(self), _parameters=copy.copy(self._parameters))
            for name in self.stacks:
                stack = changes[name]() if name in changes else self._parameters[name]
                plain._parameters[name] = stack.clone() if isinstance(stack, PackedWeight) else stack
            return self.plain_class.forward(plain, *inputs)

        # The backward pass makes the copy again, or else every layer's would wait for it.
        if torch.is_grad_enabled():
            return checkpoint(run, *inputs, use_reentrant=False)
        return run(*inputs)


class PackedExpertsOfEveryToken(PackedExperts):
    def forward(self, hidden_states: torch.Tensor) -> Any:  # type: ignore[override]
        if not (self.is_nvfp4() and self.moe_activation):
            return self.dequantized(hidden_states)
        rows = hidden_states.view(len(self.down_proj.codes), -1, hidden_states.shape[-1])
        each = torch.arange(len(rows), device=rows.device).unsqueeze(1)
        # A row of zeros gives zeros, so it names no expert, and only the chosen ones are read.
        ids = torch.where(rows.any(-1), each, -1).view(-1, 1)
        return super().forward(rows.flatten(0, 1), ids, torch.ones_like(ids, dtype=torch.float32))
