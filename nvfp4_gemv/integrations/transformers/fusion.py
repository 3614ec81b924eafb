"""Makes one launch of q, k and v, and one of gate, up and SiLU.

The layers stay where they are, and their weights become rows of one set of tensors, with a global
scale for each row. Whenever that no longer holds, as while a layer is offloaded, each runs alone.
"""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from ...core.tensor import rows_of
from ...nn import NVFP4Linear
from ...packed.mixin import Mixin, change_class
from ...packed.module import Lookup, load_weight
from ...packed.nvfp4 import ALTERNATE_ROWS, NVFP4Weight, copy_rows, empty_rows, largest

QKV = ("q_proj", "k_proj", "v_proj")
GATE_UP = ("gate_proj", "up_proj")


@dataclass
class Sharing:
    """Lets the first part that sees an input compute for all. It holds no layer, so no cycle."""

    whole_name: str
    rows: dict[str, tuple[int, int, int]]  # by the part's name
    call: list[Any] | None = None  # during one: the joined bias, and the last input and result


class FusedPart(NVFP4Linear):
    name: str
    sharing: Sharing

    def forward(self, x: torch.Tensor) -> Any:
        if (call := self.sharing.call) is None:
            return super().forward(x)
        if (last := call[1]) is None or last[0] is not x:
            last = call[1] = (x, self.product(x, self.weight.whole, call[0]))
        return last[1][..., slice(*self.sharing.rows[self.name])]

    def offloaded(self, name: str, lookup: Lookup, path: str) -> Any:
        if (own := super().offloaded(name, lookup, path)) is not None:
            return own
        whole = f"{path.rpartition(f'{self.name}.')[0]}{self.sharing.whole_name}."

        def own_rows(key: str) -> torch.Tensor | None:
            tensor, rows = lookup(whole + key), slice(*self.sharing.rows[self.name])
            return tensor[rows] if tensor is not None and tensor.dim() else tensor

        return super().offloaded(name, own_rows, "")

    def _get_name(self) -> str:
        return "NVFP4Linear"

    def make_plain(self) -> None:
        del self.name, self.sharing
        super().make_plain()


class Fused(Mixin):
    """The module that holds the parts. Its state dict has them as one layer."""

    whole_name: ClassVar[str]
    part_names: ClassVar[tuple[str, ...]]
    sharing: Sharing

    def parts(self) -> dict[str, Any]:
        """By their paths, inside any adapter. Empty if one is no longer the layer that it was."""
        parts = {}
        for name in self.part_names:
            path, part = name, self._modules.get(name)
            while part is not None and "base_layer" in part._modules:
                path, part = f"{path}.base_layer", part._modules["base_layer"]
            if type(part) is not FusedPart or part.name != name or part.sharing is not self.sharing:
                return {}
            parts[path] = part
        return parts if all(isinstance(x.weight, NVFP4Weight) for x in parts.values()) else {}

    def are_joined(self, parts: Sequence[Any]) -> bool:
        return len(parts) > 0 and all(
            x.weight.codes is parts[0].weight.codes
            and x.weight.rows == self.sharing.rows[x.name]
            and x.activations == parts[0].activations
            for x in parts
        )

    @staticmethod
    def rows_for(sizes: Sequence[int]) -> list[tuple[int, int, int]]:
        raise NotImplementedError

    def joined_bias(self, parts: Sequence[Any]) -> torch.Tensor | None:
        """Made for each call, since the parts' biases are ordinary parameters."""
        raise NotImplementedError

    def whole_weight(self, parts: Sequence[Any]) -> NVFP4Weight:
        """A copy, if the parts have come apart."""
        first, scale = parts[0].weight, largest(x.input_scale for x in parts)
        if self.are_joined(parts):
            return NVFP4Weight.of(first.whole, first.dtype, first.input_scale)
        whole = empty_rows((sum(x.out_features for x in parts), first.shape[1]), first.device)
        for part in parts:
            copy_rows(rows_of(whole, slice(*self.sharing.rows[part.name])), part.packed)
        return NVFP4Weight.of(whole, first.dtype, scale).laid_out_for(parts[0].activations)

    def whole_layer(self) -> NVFP4Linear:
        if not (parts := list(self.parts().values())):
            raise AttributeError(self.whole_name)
        whole, bias = self.whole_weight(parts), self.joined_bias(parts)
        options: Any = {"activations": parts[0].activations, "input_scale": whole.input_scale}
        return NVFP4Linear(whole.packed, bias, dtype=whole.dtype, **options)

    def share(self, parts: Sequence[Any], whole: NVFP4Weight) -> None:
        for part in parts:
            part.weight = whole.part(slice(*self.sharing.rows[part.name]))

    def join(self) -> None:
        parts = list(self.parts().values())
        if _are_alike(parts) and not self.are_joined(parts):
            self.share(parts, self.whole_weight(parts))

    def while_sharing(self, parts: Sequence[Any], run: Any, *arguments: Any, **options: Any) -> Any:
        self.sharing.call = [self.joined_bias(parts), None]
        try:
            return run(*arguments, **options)
        finally:
            self.sharing.call = None

    def make_plain(self) -> None:
        del self.sharing
        super().make_plain()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # which moves each part on its own
        self.join()
        return self

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        state, prefix = super().state_dict(*arguments, **options), options.get("prefix", "")
        named = self.parts()
        if _are_alike(parts := list(named.values())):
            whole = self.whole_weight(parts).state()
            # An adapter that trains the biases looks for them under the parts' names.
            if parts[0].bias is not None and not any(x.bias.requires_grad for x in parts):
                whole["bias"] = self.joined_bias(parts)  # type: ignore[assignment]
            for path, key in itertools.product(named, whole):
                state.pop(f"{prefix}{path}.{key}", None)
            state.update({f"{prefix}{self.whole_name}.{key}": x for key, x in whole.items()})
        return state

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, *report: list[str]
    ) -> None:
        named, whole = self.parts(), f"{prefix}{self.whole_name}."
        if (parts := list(named.values())) and any(key.startswith(whole) for key in state_dict):
            assign = metadata.get("assign_to_params_buffers", False)
            weight = self.whole_weight(parts)
            self.share(parts, load_weight(weight, state_dict, whole, assign, *report[::2]))
            bias = None if parts[0].bias is None else state_dict.pop(f"{whole}bias", None)
            for path, part in named.items():
                state_dict[f"{prefix}{path}.weight"] = part.weight
                if bias is not None:
                    own = bias[slice(*self.sharing.rows[part.name])].contiguous()
                    state_dict[f"{prefix}{path}.bias"] = own
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, *report)


class FusedAttention(Fused):
    whole_name, part_names = "qkv_proj", QKV
    qkv_proj = property(Fused.whole_layer)

    @staticmethod
    def rows_for(sizes: Sequence[int]) -> list[tuple[int, int, int]]:
        return [(*ends, 1) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]

    def joined_bias(self, parts: Sequence[Any]) -> torch.Tensor | None:
        return None if parts[0].bias is None else torch.cat([x.bias for x in parts])

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self.are_joined(parts := list(self.parts().values())):
            return self.while_sharing(parts, super().__call__, *arguments, **options)
        return super().__call__(*arguments, **options)


class FusedMLP(Fused):
    """`down_proj(silu(gate_proj(x)) * up_proj(x))`, in two launches."""

    whole_name, part_names = "gate_up_proj", GATE_UP
    gate_up_proj = property(Fused.whole_layer)
    down_proj: torch.nn.Module

    @staticmethod
    def rows_for(sizes: Sequence[int]) -> list[tuple[int, int, int]]:
        return [rows.indices(sum(sizes)) for rows in ALTERNATE_ROWS]

    def joined_bias(self, parts: Sequence[Any]) -> torch.Tensor | None:
        return None if parts[0].bias is None else torch.stack([x.bias for x in parts], 1).flatten()

    def forward(self, x: torch.Tensor) -> Any:
        named = self.parts()
        if not self.are_joined(parts := list(named.values())):
            return super().forward(x)
        if tuple(named) == GATE_UP and not any(_has_hooks(part) for part in parts):
            gate = parts[0]
            return self.down_proj(gate.product(x, gate.weight.whole, self.joined_bias(parts), True))
        if parts[0].activations:  # alone, each would round the input, and copy its scales
            return self.while_sharing(parts, super().forward, x)
        return super().forward(x)


def _has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _are_alike(layers: Sequence[Any]) -> bool:
    return (
        len({(x.in_features, x.bias is None, x.weight.device, x.activations) for x in layers}) == 1
    )


def _is_silu(activation: object) -> bool:
    named = type(activation).__name__ in ("SiLU", "SiLUActivation")
    return named or activation is torch.nn.functional.silu


def _is_plain_gated_mlp(module: torch.nn.Module) -> bool:
    """Names prove nothing, since some architectures clamp or scale in between; the trace does."""
    # A tracer's reference cycles would keep the real children's weights alive.
    shell = copy.copy(module)
    shell._modules = {name: torch.nn.Identity() for name in module._modules}
    try:
        nodes = list(torch.fx.Tracer().trace(shell).nodes)
    except Exception:  # a forward that cannot be traced does more than the formula
        return False
    formulas: dict[object, str] = {nodes[0]: "x"}
    for node in nodes[1:]:
        function = getattr(module, str(node.target), node.target)
        name = "silu" if _is_silu(function) else "mul" if function is operator.mul else node.target
        arguments = sorted(formulas.get(argument, "?") for argument in node.args)
        formulas[node] = f"{name}({', '.join(arguments)})"
    expected = "output(down_proj(mul(silu(gate_proj(x)), up_proj(x))))"
    return len(nodes) == 7 and formulas[nodes[-1]] == expected


def fuse_as(kind: type[Fused], module: Any, layers: Sequence[Any]) -> None:
    rows = dict(zip(kind.part_names, kind.rows_for([x.out_features for x in layers]), strict=True))
    module.sharing = Sharing(kind.whole_name, rows)
    for name, layer in zip(rows, layers, strict=True):
        change_class(layer, FusedPart)
        layer.name, layer.sharing = name, module.sharing
    kind.add_to(module).join()


def fuse(model: torch.nn.Module) -> None:
    """Fuses what can be fused, anywhere inside `model`."""
    for module, kind in itertools.product(model.modules(), (FusedAttention, FusedMLP)):
        layers = [module._modules.get(name) for name in kind.part_names]
        if isinstance(module, Fused) or any(type(x) is not NVFP4Linear for x in layers):
            continue
        if _are_alike(layers) and (kind is FusedAttention or _is_plain_gated_mlp(module)):
            fuse_as(kind, module, layers)
