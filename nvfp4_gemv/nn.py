"""A linear layer whose weight stays in NVFP4."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .core.arguments import require_dtype, require_tensor
from .core.formats import CODE_DTYPES, FLOAT_DTYPES, HALF_DTYPES, SCALE_DTYPES, as_bytes
from .core.tensor import NVFP4Tensor, checked_global_scale, require_nvfp4
from .core.weight_readers import is_read
from .ops.checks import check_bias
from .ops.linear import linear
from .ops.quantize import quantize

_PACKED = {"weight": CODE_DTYPES, "weight_scale": SCALE_DTYPES, "weight_scale_2": (torch.float32,)}


class PackedModule(torch.nn.Module):
    """Holds an NVFP4 weight in buffers that follow the module's device, and never its dtype."""

    weight: torch.Tensor
    weight_scale: torch.Tensor
    weight_scale_2: torch.Tensor

    def __init__(self, weight: NVFP4Tensor) -> None:
        super().__init__()
        require_nvfp4("weight", weight)
        weight = weight.to_layout("linear")  # as state dicts and checkpoints store it
        self.register_buffer("weight", as_bytes(weight.data))
        self.register_buffer("weight_scale", weight.scales.view(torch.float8_e4m3fn))
        self.register_buffer("weight_scale_2", weight.scale_or_one())

    def _stored(self, name: str) -> Any:
        """The buffer itself, even where the attribute is decoded."""
        return self.__getattr__(name)

    @property
    def packed(self) -> NVFP4Tensor:
        """The weight. It shares the module's memory."""
        return NVFP4Tensor.unchecked(self._stored("weight"), self.weight_scale, self.weight_scale_2)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        packed = [self._stored(name) for name in _PACKED]

        def keeping_dtypes(tensor: torch.Tensor) -> torch.Tensor:
            if not any(tensor is own for own in packed):
                return fn(tensor)
            # Casts pass over integers, and moves do not.
            bits = tensor.view(torch.int32 if tensor.dtype == torch.float32 else torch.uint8)
            moved = fn(bits)
            return (moved if moved.dtype == bits.dtype else bits.to(moved.device)).view(
                tensor.dtype
            )

        return super()._apply(keeping_dtypes, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        # torch would convert values to the buffers' dtypes, which turns packed bits into nonsense.
        errors: list[str] = arguments[-1]
        if problems := _wrong_dtypes(state_dict, prefix):
            errors.extend(problems)
            return
        for name in _PACKED:
            if isinstance(tensor := state_dict.get(prefix + name), torch.Tensor):
                state_dict[prefix + name] = tensor.view(self._stored(name).dtype)
        scale = state_dict.get(prefix + "weight_scale_2")
        if isinstance(scale, torch.Tensor) and scale.shape != self.weight_scale_2.shape:
            # One for the tensor and one for each row are both valid, whichever the module had.
            codes = self._stored("weight")
            try:
                checked_global_scale(
                    scale,
                    "weight",
                    codes.new_empty((*codes.shape[:-1], 0), device=scale.device),
                )
            except ValueError as error:
                errors.append(f"{prefix}weight_scale_2: {error}")
                return
            self.weight_scale_2 = self.weight_scale_2.new_empty(scale.shape)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _wrong_dtypes(state_dict: Mapping[str, object], prefix: str) -> list[str]:
    return [
        f"{prefix}{name} is {tensor.dtype}; expected {' or '.join(map(str, dtypes))}"
        for name, dtypes in _PACKED.items()
        if isinstance(tensor := state_dict.get(prefix + name), torch.Tensor)
        and tensor.dtype not in dtypes
    ]


class NVFP4Linear(PackedModule):
    """A drop-in for `torch.nn.Linear` in inference, with a frozen NVFP4 weight.

    The state dict has ModelOpt's keys: `weight`, `weight_scale`, `weight_scale_2` and `bias`.
    Changing the module's dtype changes only the bias. Set `static_weight` once nothing writes the
    weight any more: see `linear`.

    The attribute `weight` is the packed bytes, until `decode_weight_as` is called.
    """

    bias: torch.nn.Parameter | None

    def __init__(
        self, weight: NVFP4Tensor, bias: torch.Tensor | None = None, *, static_weight: bool = False
    ) -> None:
        super().__init__(weight)
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {list(weight.shape)}; expected [N, K]")
        self.out_features, self.in_features = weight.shape
        self.static_weight = static_weight
        if bias is not None:
            require_tensor("bias", bias)
            check_bias((bias.shape, bias.dtype, bias.device), self.out_features, weight.device)
            bias = torch.nn.Parameter(bias.detach(), requires_grad=False)
        self.register_parameter("bias", bias)

    @classmethod
    def from_linear(cls, module: torch.nn.Linear, *, static_weight: bool = False) -> NVFP4Linear:
        """A quantised copy of `module`, which is left as it is."""
        if not isinstance(module, torch.nn.Linear):
            raise TypeError(f"module must be a torch.nn.Linear, got {type(module).__name__}")
        bias = None if module.bias is None else module.bias.detach().clone()
        return cls(quantize(module.weight), bias, static_weight=static_weight).train(
            module.training
        )

    @property
    def weight(self) -> Any:  # type: ignore[override]
        like = self._buffers.get("_decoded_like")
        return self._stored("weight") if like is None else self.packed.dequantize(like.dtype)

    def decode_weight_as(self, dtype: torch.dtype) -> None:
        """Makes each read of `weight` a decoded copy, for code that computes with it."""
        require_dtype("dtype", dtype, FLOAT_DTYPES)
        # A buffer, so that it follows the module's casts.
        self.register_buffer("_decoded_like", self.weight_scale_2.new_empty(0, dtype=dtype), False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.packed, self.bias, static_weight=self.static_weight)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )


def decode_weights_that_are_read(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Some models compute with a layer's `weight` themselves, or cast their input to its dtype."""
    for path, layer in model.named_modules():
        if isinstance(layer, NVFP4Linear) and is_read(model, path):
            layer.decode_weight_as(dtype)


def _on_placing(parent: torch.nn.Module, name: str, layer: torch.nn.Module | None) -> None:
    """Covers layers that are placed by hand. A user's own module may well want the bytes."""
    if not isinstance(layer, NVFP4Linear):
        return
    if type(parent).__module__.startswith(("torch.", "transformers.")) and is_read(parent, name):
        dtypes = (x.dtype for x in parent.parameters() if x.dtype in HALF_DTYPES)
        layer.decode_weight_as(next(dtypes, torch.float32))


torch.nn.modules.module.register_module_module_registration_hook(_on_placing)
