"""Layers that other runtimes join into one, which then has one format and one global scale."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Mapping

import torch

from ...packed.nvfp4 import NVFP4Weight
from .fusion import GATE_UP, QKV
from .layers import is_plain_linear
from .names import EXPERT_WEIGHT

# These read their module's result, however wide it is.
_OUTPUT_LAYERS = {
    *("o_proj", "out_proj", "output_proj", "c_proj", "down_proj", "proj"),
    *("o", "wo", "dense", "fc2", "linear2"),
}
# From the `packed_modules_mapping`s of vLLM's models.
_VLLM_GROUPS = (
    QKV,
    GATE_UP,
    ("query", "key", "value"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("wkv", "wgate"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def sharing_an_input(model: torch.nn.Module, name: str) -> list[str]:
    """The linear layer `name`, and its siblings that may read the same input: those with its K.

    One too many costs next to nothing, since block scales have a wide range of their own.
    """
    path, dot, last = name.rpartition(".")
    parent, k = model.get_submodule(path), model.get_submodule(name).in_features
    if last in _OUTPUT_LAYERS or isinstance(parent, torch.nn.Sequential | torch.nn.ModuleList):
        return [name]
    return [
        f"{path}{dot}{own}"
        for own, layer in parent.named_children()
        if is_plain_linear(layer) and layer.in_features == k and own not in _OUTPUT_LAYERS
    ]


def fused_with(name: str) -> list[str]:
    """The names of the weights that vLLM joins with the weight `name`, and its own."""
    path, dot, last = name.removesuffix(".weight").rpartition(".")
    parts = dict.fromkeys(part for group in _VLLM_GROUPS if last in group for part in group)
    return [f"{path}{dot}{part}.weight" for part in parts]


def check_groups(weights: Mapping[str, torch.Tensor], inherited: Collection[str]) -> None:
    """Refuses a group that vLLM would misread, unless it came so: `inherited` from a checkpoint.

    One that vLLM itself refuses gets a warning, once for each kind.
    """
    reported = set()
    for name, weight in weights.items():
        if not isinstance(weight, NVFP4Weight):
            continue
        group = {x: weights[x] for x in fused_with(name) if x in weights}
        packed = {part: x for part, x in group.items() if isinstance(x, NVFP4Weight)}
        fuses = f"vLLM fuses {_last_words(group)}, as in {name.rsplit('.', 2)[0]}, and"
        is_ours = not EXPERT_WEIGHT.fullmatch(name) and any(x not in inherited for x in packed)
        if (
            is_ours
            and len({float(x.packed.scale_or_one().flatten()[0]) for x in packed.values()}) > 1
        ):
            raise ValueError(
                f"{fuses} would keep only one of their global scales, which differ; quantise them "
                "in one call of quantize_model"
            )
        dense = _last_words(part for part in group if part not in packed)
        if dense and (kind := (_last_words(group), dense)) not in reported:
            reported.add(kind)
            problem = f"cannot load them with only {dense} unquantised; skip all or none"
            warnings.warn(f"{fuses} {problem}", stacklevel=5)


def _last_words(names: Iterable[str]) -> str:
    return ", ".join(name.split(".")[-2] for name in names)
