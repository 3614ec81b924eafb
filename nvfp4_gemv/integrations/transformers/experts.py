"""An MoE layer's experts, on `moe`."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ...core.activations import Activations
from ...core.problems import MAX_EXPERTS
from ...core.swiglu import SwiGLU
from ...ops.grouped_linear import grouped_linear
from ...ops.linear import checked_tokens
from ...ops.moe import moe
from ...packed.module import PackedModule, in_16_bits
from ...packed.nvfp4 import ALTERNATE_ROWS, NVFP4Weight, activation_options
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


def is_transposed(module: Any) -> bool:
    """Whether its stacks are [E, K, N]."""
    return bool(getattr(module, "is_transposed", True))


def is_gates_first(module: Any) -> bool:
    """Whether an expert's gates all come ahead of its values. Otherwise they alternate."""
    return bool(getattr(module, "is_concatenated", True))


def require_packable_experts(name: str, module: Any) -> None:
    """For use before any layer is read or changed. Other modules than experts pass."""
    if stack_names(module) and (count := len(module.down_proj)) > MAX_EXPERTS:
        raise ValueError(f"{name} has {count:,} experts; NVFP4 layers take at most {MAX_EXPERTS:,}")


class PackedExperts(PackedModule):
    """Added to one of transformers' `*Experts` modules. In NVFP4, it never syncs with the host."""

    stacks: tuple[str, ...]
    moe_activation: str | SwiGLU | None
    activations: Activations = None

    @classmethod
    def pack(cls, module: Any, activations: Activations = None) -> None:
        """For one whose stacks are now packed."""
        module.stacks, module.activations = stack_names(module), activations
        inner = module.down_proj.shape[1 if is_transposed(module) else 2]
        module.moe_activation = moe_activation(module, "gate_up_proj" in module.stacks, inner)
        for name, stack in module._parameters.items():
            if isinstance(stack, PackedWeight):
                module._parameters[name] = stack.laid_out_for(activations)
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
        x = checked_tokens(in_16_bits(hidden_states))
        return self.mix(x, top_k_index, top_k_weights).to(hidden_states.dtype)

    def mix(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        up, down = (getattr(self, name) for name in self.stacks)
        first, second = (activation_options(stack, self.activations, x) for stack in (up, down))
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
        FP8 experts run so too. For a few tokens, only the experts that they chose are copied.
        """
        changes = dict(getattr(self, "parametrizations", {}))

        def run(x: torch.Tensor, *routing: torch.Tensor) -> Any:
            plain: Any = object.__new__(self.plain_class)
            tensors = self._parameters | {name: change() for name, change in changes.items()}
            vars(plain).update(vars(self))
            chosen, is_few = None, routing and routing[0].numel() < len(tensors["down_proj"])
            if is_few and not changes and not getattr(self, "has_post_expert_norm", False):
                chosen = routing[0].flatten()
                plain.num_experts = len(chosen)
                routing = torch.arange(len(chosen), device=x.device).view_as(routing[0]), routing[1]
            plain._parameters = {name: _values(own, chosen) for name, own in tensors.items()}
            return self.plain_class.forward(plain, x, *routing)

        # The backward pass makes the copy again, or else every layer's would wait for it.
        if torch.is_grad_enabled():
            return checkpoint(run, *inputs, use_reentrant=False)
        return run(*inputs)


def _values(stack: Any, experts: torch.Tensor | None) -> Any:
    if isinstance(stack, PackedWeight):
        return stack.dequantize(index=experts)
    return stack if stack is None or experts is None else stack[experts]


class PackedExpertsOfEveryToken(PackedExperts):
    def forward(self, hidden_states: torch.Tensor) -> Any:  # type: ignore[override]
        if not (self.is_nvfp4() and self.moe_activation):
            return self.dequantized(hidden_states)
        rows = hidden_states.view(len(self.down_proj.codes), -1, hidden_states.shape[-1])
        each = torch.arange(len(rows), device=rows.device).unsqueeze(1)
        # A row of zeros gives zeros, so it names no expert, and only the chosen ones are read.
        ids = torch.where(rows.any(-1), each, -1).view(-1, 1)
        return super().forward(rows.flatten(0, 1), ids, torch.ones_like(ids, dtype=torch.float32))
