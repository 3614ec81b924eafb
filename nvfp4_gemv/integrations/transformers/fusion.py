"""Makes one launch of q, k and v, and one of gate, up and SiLU.

The joined weight belongs to a new module beside its parts, with a global scale for each row. The
parts keep their names, as views of it, so hooks and adapters on them still work.
"""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ...core.activations import Activations
from ...core.formats import BLOCK, as_bytes
from ...core.tensor import NVFP4Tensor
from ...nn import NVFP4Linear
from ...ops.linear import linear

QKV = ("q_proj", "k_proj", "v_proj")
GATE_UP = ("gate_proj", "up_proj")
ALTERNATE_ROWS = (slice(0, None, 2), slice(1, None, 2))


def empty_weight(shape: tuple[int, ...], device: torch.device) -> NVFP4Tensor:
    """With a global scale for each row."""
    *rows, k = shape
    return NVFP4Tensor(
        torch.empty((*rows, k // 2), dtype=torch.uint8, device=device),
        torch.empty((*rows, k // BLOCK), dtype=torch.uint8, device=device),
        torch.empty((*rows, 1), dtype=torch.float32, device=device),
        scale_layout="linear",
    )


def rows_of(weight: NVFP4Tensor, rows: int | slice) -> NVFP4Tensor:
    """A view, along the first dimension."""
    scale = weight.scale_or_one()
    scale = scale if scale.dim() == 0 else scale.expand(*weight.shape[:-1], 1)[rows]
    return NVFP4Tensor.unchecked(
        weight.data[rows], weight.scales[rows], scale, scale_layout="linear"
    )


def copy_rows(place: NVFP4Tensor, weight: NVFP4Tensor) -> None:
    place.data.copy_(as_bytes(weight.data))
    as_bytes(place.scales).copy_(as_bytes(weight.to_layout("linear").scales))
    place.scale_or_one().copy_(weight.scale_or_one())


def largest(input_scales: Iterable[torch.Tensor | None]) -> torch.Tensor | None:
    """One scale for layers that read one input. A smaller one would clip it for some of them."""
    known = [scale for scale in input_scales if scale is not None]
    return torch.stack(known).amax(0) if known else None


def is_silu(activation: object) -> bool:
    named = type(activation).__name__ in ("SiLU", "SiLUActivation")
    return named or activation is torch.nn.functional.silu


class Joined(NVFP4Linear):
    """Several layers' rows. While `sharing`, it keeps its last input and result for the parts."""

    def __init__(self, layers: Sequence[NVFP4Linear], rows: Sequence[slice]) -> None:
        n, device = sum(layer.out_features for layer in layers), layers[0].packed.device
        weight = empty_weight((n, layers[0].in_features), device)
        bias = None if layers[0].bias is None else layers[0].bias.new_empty(n)
        for layer, own in zip(layers, rows, strict=True):
            copy_rows(rows_of(weight, own), layer.packed)
            if bias is not None and layer.bias is not None:
                bias[own] = layer.bias.detach()
        scale = largest(layer.input_scale for layer in layers)
        super().__init__(weight, bias, activations=layers[0].activations, input_scale=scale)
        self.sharing = False
        self.last: tuple[torch.Tensor, torch.Tensor] | None = None


class Part(NVFP4Linear):
    """Some rows of a Joined. It owns no tensor, so moving the model cannot separate the two."""

    whole: Joined

    def __init__(self, whole: Joined, rows: slice) -> None:
        torch.nn.Module.__init__(self)
        object.__setattr__(self, "whole", whole)  # not a child: the parent holds it
        self.rows = rows
        self.out_features, self.in_features = self.packed.shape

    def __getattr__(self, name: str) -> Any:
        if name not in ("weight", "weight_scale", "weight_scale_2", "input_scale", "bias"):
            return super().__getattr__(name)
        if name == "weight_scale":  # blocked scales have no view of some rows
            return self.whole.packed.to_layout("linear").scales[self.rows]
        tensor = getattr(self.whole, name)
        return tensor if tensor is None or tensor.dim() == 0 else tensor[self.rows]

    @property
    def activations(self) -> Activations:
        return self.whole.activations

    @activations.setter
    def activations(self, activations: Activations) -> None:
        self.whole.activations = activations

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        whole, last = self.whole, self.whole.last
        if not whole.sharing and whole.activations:
            return whole.forward(x)[..., self.rows]
        if not whole.sharing:
            return linear(x, self.packed, self.bias, static_weight=whole.static_weight)
        if last is None or last[0] is not x:
            last = whole.last = (x, whole(x))
        return last[1][..., self.rows]


def _start_sharing(attention: Any, *unused: object) -> None:
    attention.qkv_proj.sharing = True


def _stop_sharing(attention: Any, *unused: object) -> None:
    attention.qkv_proj.sharing, attention.qkv_proj.last = False, None


def _has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _is_untouched(layer: torch.nn.Module) -> bool:
    return isinstance(layer, Part) and not _has_hooks(layer)


class GatedMLP(torch.nn.Module):
    """`down_proj(silu(gate_proj(x)) * up_proj(x))`, in two launches."""

    def __init__(self, gate: NVFP4Linear, up: NVFP4Linear, down: torch.nn.Module) -> None:
        super().__init__()
        self.gate_up_proj = Joined((gate, up), ALTERNATE_ROWS)
        self.gate_proj, self.up_proj = (Part(self.gate_up_proj, rows) for rows in ALTERNATE_ROWS)
        self.down_proj = down

    def forward(self, x: torch.Tensor) -> Any:
        whole = self.gate_up_proj
        if _is_untouched(self.gate_proj) and _is_untouched(self.up_proj):
            options = whole.activation_options(x)
            options["static_weight"] = whole.static_weight
            return self.down_proj(linear(x, whole.packed, whole.bias, gated=True, **options))
        whole.sharing = whole.activations is not None  # each part would compute the whole
        try:
            x = torch.nn.functional.silu(self.gate_proj(x)) * self.up_proj(x)
        finally:
            whole.sharing, whole.last = False, None
        return self.down_proj(x)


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
        name = "silu" if is_silu(function) else "mul" if function is operator.mul else node.target
        arguments = sorted(formulas.get(argument, "?") for argument in node.args)
        formulas[node] = f"{name}({', '.join(arguments)})"
    expected = "output(down_proj(mul(silu(gate_proj(x)), up_proj(x))))"
    return len(nodes) == 7 and formulas[nodes[-1]] == expected


def _joinable(module: torch.nn.Module, names: Sequence[str]) -> list[Any]:
    layers: list[Any] = [getattr(module, name, None) for name in names]
    if any(type(x) is not NVFP4Linear or _has_hooks(x) for x in layers):
        return []
    kinds = {(x.in_features, x.bias is None, x.packed.device, x.activations) for x in layers}
    return layers if len(kinds) == 1 else []


def _fuse_attention(attention: torch.nn.Module) -> None:
    if not (layers := _joinable(attention, QKV)):
        return
    ends = itertools.accumulate((layer.out_features for layer in layers), initial=0)
    rows = [slice(*pair) for pair in itertools.pairwise(ends)]
    attention.qkv_proj = whole = Joined(layers, rows)
    for name, own in zip(QKV, rows, strict=True):
        setattr(attention, name, Part(whole, own))
    attention.register_forward_pre_hook(_start_sharing)
    attention.register_forward_hook(_stop_sharing, always_call=True)


def _fused_mlp(mlp: Any) -> GatedMLP | None:
    layers = _joinable(mlp, GATE_UP)
    has_more = _has_hooks(mlp) or mlp._parameters or mlp._buffers
    if not layers or has_more or not _is_plain_gated_mlp(mlp):
        return None
    return GatedMLP(layers[0], layers[1], mlp.down_proj).train(mlp.training)


def fuse(module: torch.nn.Module) -> None:
    """Fuses what can be fused, anywhere inside `module`."""
    _fuse_attention(module)
    for name in [name for name, _ in module.named_children()]:
        if fused := _fused_mlp(getattr(module, name)):
            setattr(module, name, fused)
        else:
            fuse(getattr(module, name))
