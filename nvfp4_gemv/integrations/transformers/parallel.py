"""Tensor parallelism: which part of each layer this rank holds, and how results are joined.

Where transformers' plan pairs layers, the first are cut by rows and the last by columns, and one
all-reduce follows. Any other layer that the plan names is cut by rows and gathered. Cuts fall
between whole heads and whole blocks, so the ranks' parts may differ in size.
"""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ...core.formats import BLOCK
from ...packed.weight import PackedWeight
from .experts import PARTS, stack_names
from .stacks import part_shape


class Cut(NamedTuple):
    columns: bool  # or else rows
    start: int
    stop: int

    def of(self, weight: torch.Tensor) -> torch.Tensor:
        """A copy, so that the rest can be freed."""
        own = slice(self.start, self.stop)
        if isinstance(weight, PackedWeight):
            return weight.cut(int(self.columns), self.start, self.stop).mapped(_copy)
        if not self.columns:
            return _copy(weight[own])
        if weight.dim() == 1:  # a bias, which the sum must hold only once
            return weight if self.start == 0 else torch.zeros_like(weight)
        return _copy(weight[:, own])


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def world_size() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1)) if "MASTER_ADDR" in os.environ else 1


def join_ranks(device: torch.device) -> None:
    if not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")


def _sum_over_ranks(module: torch.nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
    if output.requires_grad:
        raise RuntimeError("a tensor-parallel model has no gradient; use torch.no_grad()")
    total = output.to(torch.float32, copy=True)
    dist.all_reduce(total)
    return total.to(output.dtype)


@dataclass(frozen=True)
class _Gather:
    """A sum of zero-padded parts, since all_gather wants them equal."""

    before: int
    after: int

    def __call__(self, module: torch.nn.Module, inputs: object, output: torch.Tensor) -> Any:
        padded = torch.nn.functional.pad(output, (self.before, self.after))
        return _sum_over_ranks(module, inputs, padded)


class Sharding:
    """Cuts and hooks, by the name of their module. For a single rank, there are none."""

    def __init__(self, model: Any, rank: int = 0, ranks: int = 1) -> None:
        self.cuts: dict[str, Cut] = {}
        self.hooks: dict[str, Any] = {}
        self._rank, self._ranks = rank, ranks
        if ranks == 1:
            return
        self._plan = model.tp_plan or {}
        tied = model.all_tied_weights_keys
        for name, module in model.named_modules():
            if stack_names(module):
                self._cut_experts(name, module)
            elif type(module) is not torch.nn.Linear:
                self._cut_pair(name, module)
            elif self._style(name) and name not in self.cuts and f"{name}.weight" not in tied:
                self._cut_and_gather(name, module.out_features)
        if not self.cuts:
            raise ValueError(
                f"transformers has no tensor-parallel plan for {type(model).__name__}; "
                "pass tensor_parallel=False for a whole copy on each rank"
            )

    def _style(self, name: str) -> str | None:
        style: str | None = self._plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))
        return style if style and style.startswith(("colwise", "rowwise")) else None

    def _share(self, size: int, units: int, columns: bool = False) -> Cut:
        ends = (
            units * rank // self._ranks * (size // units) for rank in (self._rank, self._rank + 1)
        )
        return Cut(columns, *ends)

    def _units(self, k: int) -> int:
        """The quickest kernels need a K that is a multiple of 64, so cut there if it is even."""
        for step in (256, 64):
            if k % step == 0 and (k // step % self._ranks == 0 or k // step >= 8 * self._ranks):
                return k // step
        return 0 if k % BLOCK else k // BLOCK

    def _cut_pair(self, name: str, module: Any) -> None:
        layers = {f"{name}.{own}": child for own, child in module.named_children()}
        layers = {key: layer for key, layer in layers.items() if type(layer) is torch.nn.Linear}
        styles = sorted(str(self._style(key)) for key in layers)
        if len(layers) < 2 or styles != ["colwise"] * (len(layers) - 1) + ["rowwise"]:
            return
        head = getattr(module, "head_dim", None)
        # A norm over one head serves any heads. Other parameters would need cutting too.
        if any(
            f"{name}.{own.partition('.')[0]}" not in layers and parameter.shape != (head,)
            for own, parameter in module.named_parameters()
        ):
            return
        last = next(key for key in layers if self._style(key) == "rowwise")
        k = layers[last].in_features
        sizes = {key: k if key == last else layer.out_features for key, layer in layers.items()}
        if k % BLOCK or any(size % (head or k) for size in sizes.values()):
            return
        heads = (size // (head or 1) for size in sizes.values())
        units = math.gcd(k // BLOCK, *heads) if head else self._units(k)
        if units < self._ranks:
            return
        self.cuts |= {key: self._share(size, units, key == last) for key, size in sizes.items()}
        self.hooks[last] = _sum_over_ranks

    def _cut_and_gather(self, name: str, n: int) -> None:
        if n >= self._ranks:
            cut = self.cuts[name] = self._share(n, n)
            self.hooks[name] = _Gather(cut.start, n - cut.stop)

    def _cut_experts(self, name: str, module: Any) -> None:
        """A norm of an expert's result would need the whole of it."""
        inner, parts = part_shape(module, "down_proj")[1], [*PARTS["gate_up_proj"], "down_proj"]
        units = 0 if getattr(module, "has_post_expert_norm", False) else self._units(inner)
        if units >= self._ranks:
            self.cuts |= {f"{name}.{x}": self._share(inner, units, x == "down_proj") for x in parts}
            self.hooks[name] = _sum_over_ranks
