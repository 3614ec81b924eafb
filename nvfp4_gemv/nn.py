"""A linear layer whose weight stays in NVFP4."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .core.activations import Activations, require_activations
from .core.arguments import require_device, require_dtype, require_tensor
from .core.formats import BLOCK, CODE_DTYPES, FLOAT_DTYPES, HALF_DTYPES, SCALE_DTYPES, as_bytes
from .core.tensor import NVFP4Tensor, ScaleLayout, checked_global_scale, require_nvfp4
from .core.weight_readers import is_read
from .ops.checks import check_bias
from .ops.linear import linear
from .ops.quantize import quantize

# Up to here reading the weight takes all the time, so narrower activations would only add error.
MAX_EXACT_TOKENS = 16
_PACKED = {
    "weight": CODE_DTYPES,
    "weight_scale": SCALE_DTYPES,
    "weight_scale_2": (torch.float32,),
    "input_scale": (torch.float32,),
}


class PackedModule(torch.nn.Module):
    """Holds an NVFP4 weight in buffers that follow the module's device, and never its dtype."""

    weight: torch.Tensor
    weight_scale: torch.Tensor
    weight_scale_2: torch.Tensor
    input_scale: torch.Tensor | None
    _activations: Activations = None

    def __init__(
        self,
        weight: NVFP4Tensor,
        activations: Activations = None,
        input_scale: torch.Tensor | float | None = None,
    ) -> None:
        super().__init__()
        require_nvfp4("weight", weight)
        require_activations(activations)
        self._activations = activations
        weight = weight.to_layout(_layout_for(activations))
        self.register_buffer("weight", as_bytes(weight.data))
        self.register_buffer("weight_scale", _scale_buffer(weight))
        self.register_buffer("weight_scale_2", weight.scale_or_one())
        self.register_buffer("input_scale", _checked_input_scale(input_scale, weight.data))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._buffers.setdefault("input_scale", None)  # which older pickles lack

    def _stored(self, name: str) -> Any:
        """The buffer itself, even where the attribute is dequantised."""
        return self.__getattr__(name)

    @property
    def packed(self) -> NVFP4Tensor:
        """The weight. It shares the module's memory."""
        # By rank, since torch.func may swap in a state dict's linear scales.
        codes = self._stored("weight")
        layout: ScaleLayout = "blocked" if self.weight_scale.dim() == 1 else "linear"
        return NVFP4Tensor.unchecked(
            codes, self.weight_scale, self.weight_scale_2, scale_layout=layout
        )

    @property
    def activations(self) -> Activations:
        """Setting it lays the scales out for the kernels that will read them."""
        return self._activations

    @activations.setter
    def activations(self, activations: Activations) -> None:
        require_activations(activations)
        self.weight_scale = _scale_buffer(self.packed.to_layout(_layout_for(activations)))
        self._activations = activations

    def activation_options(self, x: object) -> dict[str, Any]:
        """The arguments with which a product quantises `x`. Empty where it stays in 16 bits."""
        if self._activations is None or not isinstance(x, torch.Tensor):
            return {}
        if math.prod(x.shape[:-1]) <= MAX_EXACT_TOKENS:
            return {}
        scale = self.input_scale if self._activations == "nvfp4" else None
        return {"activations": self._activations, "input_scale": scale}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        packed = [self._buffers.get(name) for name in _PACKED]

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

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if _layout_for(self._activations) == "blocked":
            destination[f"{prefix}weight_scale"] = self.packed.to_layout("linear").scales

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        # torch would convert values to the buffers' dtypes, which turns packed bits into nonsense.
        errors: list[str] = arguments[-1]
        if problems := _wrong_dtypes(state_dict, prefix):
            errors.extend(problems)
            return
        if "weight" in self._buffers:
            try:
                self._prepare_for(state_dict, prefix)
            except ValueError as error:
                errors.append(f"{prefix}{error}")
                return
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _prepare_for(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Gives the state and the buffers one form. An error leaves the module as it was."""
        codes = self._stored("weight")
        found = {name: state_dict.get(prefix + name) for name in _PACKED}
        given = {name: x for name, x in found.items() if isinstance(x, torch.Tensor)}
        if "weight" in given:
            given["weight"] = as_bytes(given["weight"])
        if (scales := given.get("weight_scale")) is not None:
            given["weight_scale"] = _laid_out(scales, codes, _layout_for(self._activations))
        if (scale := given.get("weight_scale_2")) is not None:
            try:
                checked_global_scale(scale, "weight", _stand_in(codes, scale.device))
            except ValueError as error:
                raise ValueError(f"weight_scale_2: {error}") from None
        if (scale := given.get("input_scale")) is not None:
            given["input_scale"] = _checked_input_scale(scale, _stand_in(codes, scale.device))

        # One global scale or one for each row, and an input scale or none, are all valid.
        for name in ("weight_scale_2", "input_scale"):
            if name in given and given[name].shape != getattr(self._stored(name), "shape", None):
                self._buffers[name] = codes.new_empty(given[name].shape, dtype=torch.float32)
        if "weight" in given and "input_scale" not in given:
            self.input_scale = None  # it was calibrated for other weights
        state_dict.update({prefix + name: tensor for name, tensor in given.items()})


def _layout_for(activations: Activations) -> ScaleLayout:
    """FP4 tensor cores read only blocked scales, and the other kernels read both."""
    return "blocked" if activations == "nvfp4" else "linear"


def _scale_buffer(weight: NVFP4Tensor) -> torch.Tensor:
    scales = weight.scales.view(torch.float8_e4m3fn)
    return scales.reshape(-1) if weight.scale_layout == "blocked" else scales


def _stand_in(codes: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The shape of `codes` on another device, with no memory."""
    return codes.new_empty((), device=device).expand(codes.shape)


def _laid_out(linear: torch.Tensor, codes: torch.Tensor, layout: ScaleLayout) -> torch.Tensor:
    expected = [*codes.shape[:-1], 2 * codes.shape[-1] // BLOCK]
    if list(linear.shape) != expected:
        raise ValueError(f"weight_scale has shape {list(linear.shape)}; expected {expected}")
    weight = NVFP4Tensor(_stand_in(codes, linear.device), linear, scale_layout="linear")
    return _scale_buffer(weight.to_layout(layout))


def _checked_input_scale(scale: torch.Tensor | float | None, codes: torch.Tensor) -> Any:
    """float32, with one value for each matrix of `codes`."""
    if scale is None:
        return None
    shape = codes.shape[:-2]
    if isinstance(scale, int | float):
        if not torch.finfo(torch.float32).tiny <= scale <= torch.finfo(torch.float32).max:
            raise ValueError(f"input_scale is {scale}; expected a positive, finite number")
        return codes.new_full(shape, scale, dtype=torch.float32)
    require_tensor("input_scale", scale)
    require_dtype("input_scale", scale.dtype, (torch.float32,))
    require_device("input_scale", scale.device, "weight", codes.device)
    if scale.numel() != shape.numel():
        raise ValueError(f"input_scale has shape {list(scale.shape)}; expected {list(shape)}")
    return scale.detach().reshape(shape)


def _wrong_dtypes(state_dict: Mapping[str, object], prefix: str) -> list[str]:
    return [
        f"{prefix}{name} is {tensor.dtype}; expected {' or '.join(map(str, dtypes))}"
        for name, dtypes in _PACKED.items()
        if isinstance(tensor := state_dict.get(prefix + name), torch.Tensor)
        and tensor.dtype not in dtypes
    ]


class NVFP4Linear(PackedModule):
    """A drop-in for `torch.nn.Linear` in inference, with a frozen NVFP4 weight.

    The state dict has ModelOpt's keys: `weight`, `weight_scale`, `weight_scale_2`, `input_scale`
    and `bias`. Changing the module's dtype changes only the bias. Set `static_weight` once nothing
    writes the weight any more: see `linear`.

    `activations` and `input_scale` are those of `linear`. A call of up to 16 tokens keeps 16-bit
    activations.

    The attribute `weight` is the packed bytes, until `decode_weight_as` is called.
    """

    bias: torch.nn.Parameter | None

    def __init__(
        self,
        weight: NVFP4Tensor,
        bias: torch.Tensor | None = None,
        *,
        static_weight: bool = False,
        activations: Activations = None,
        input_scale: torch.Tensor | float | None = None,
    ) -> None:
        super().__init__(weight, activations, input_scale)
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
    def from_linear(
        cls,
        module: torch.nn.Linear,
        *,
        static_weight: bool = False,
        activations: Activations = None,
        input_scale: torch.Tensor | float | None = None,
    ) -> NVFP4Linear:
        """A quantised copy of `module`, which is left as it is."""
        if not isinstance(module, torch.nn.Linear):
            raise TypeError(f"module must be a torch.nn.Linear, got {type(module).__name__}")
        bias = None if module.bias is None else module.bias.detach().clone()
        return cls(
            quantize(module.weight),
            bias,
            static_weight=static_weight,
            activations=activations,
            input_scale=input_scale,
        ).train(module.training)

    @property
    def weight(self) -> Any:  # type: ignore[override]
        like = self._buffers.get("_decoded_like")
        return self._stored("weight") if like is None else self.packed.dequantize(like.dtype)

    def decode_weight_as(self, dtype: torch.dtype) -> None:
        """Makes each read of `weight` a dequantised copy, for code that computes with it."""
        require_dtype("dtype", dtype, FLOAT_DTYPES)
        # A buffer, so that it follows the module's casts.
        self.register_buffer("_decoded_like", self.weight_scale_2.new_empty(0, dtype=dtype), False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        options = self.activation_options(x)
        return linear(x, self.packed, self.bias, static_weight=self.static_weight, **options)

    def extra_repr(self) -> str:
        activations = f", activations={self.activations!r}" if self.activations else ""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}{activations}"
        )


def dequantize_weights_that_are_read(model: torch.nn.Module, dtype: torch.dtype) -> None:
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
