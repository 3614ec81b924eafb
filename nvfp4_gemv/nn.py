"""A linear layer whose weight stays in NVFP4."""

from __future__ import annotations

from typing import Any

import torch

from .core.activations import Activations, require_activations
from .core.arguments import require_dtype, require_tensor
from .core.formats import FLOAT_DTYPES
from .core.tensor import NVFP4Tensor, require_nvfp4
from .ops.checks import check_bias
from .ops.linear import linear
from .ops.quantize import quantize
from .packed.module import PackedModule, in_16_bits
from .packed.nvfp4 import NVFP4Weight, activation_options, packed_of


class NVFP4Linear(PackedModule, torch.nn.Linear):
    """An `nn.Linear` whose `weight` is frozen, and stays packed.

    `weight` has the shape of the 16-bit weight, and `dtype`, which by default is the bias's or
    bfloat16. The state dict has ModelOpt's keys: `weight`, `weight_scale`, `weight_scale_2`,
    `input_scale` and `bias`. A float32 input is rounded to bfloat16.

    `static_weight`, `activations` and `input_scale` are those of `linear`. A call of up to 16
    tokens keeps 16-bit activations.

    Example:
        >>> import torch, nvfp4_gemv as nv
        >>> layer = nv.NVFP4Linear.from_linear(torch.nn.Linear(64, 32, dtype=torch.bfloat16))
        >>> layer(torch.randn(8, 64, dtype=torch.bfloat16)).shape
        torch.Size([8, 32])
        >>> layer.packed
        NVFP4Tensor(shape=[32, 64], device='cpu')
    """

    plain_class, unpacks_to_load = torch.nn.Linear, False
    weight: NVFP4Weight
    static_weight = False
    _activations: Activations = None

    def __init__(
        self,
        weight: NVFP4Tensor,
        bias: torch.Tensor | None = None,
        *,
        static_weight: bool = False,
        activations: Activations = None,
        input_scale: torch.Tensor | float | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)
        require_nvfp4("weight", weight)
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {list(weight.shape)}; expected [N, K]")
        self.out_features, self.in_features = weight.shape
        if bias is not None:
            require_tensor("bias", bias)
            check_bias((bias.shape, bias.dtype, bias.device), self.out_features, weight.device)
            bias = torch.nn.Parameter(bias.detach(), requires_grad=False)
        dtype = dtype or (torch.bfloat16 if bias is None else bias.dtype)
        require_dtype("dtype", dtype, (*FLOAT_DTYPES, torch.float64))
        self.weight = NVFP4Weight.of(weight, dtype, input_scale)
        self.register_parameter("bias", bias)
        self.static_weight, self.activations = static_weight, activations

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
            dtype=module.weight.dtype,
        ).train(module.training)

    @property
    def packed(self) -> NVFP4Tensor:
        return self.weight.packed

    @property
    def input_scale(self) -> torch.Tensor | None:
        return self.weight.input_scale

    @property
    def activations(self) -> Activations:
        """Setting it lays the scales out for the kernels that will read them."""
        return self._activations

    @activations.setter
    def activations(self, activations: Activations) -> None:
        require_activations(activations)
        self.weight, self._activations = self.weight.laid_out_for(activations), activations

    def product(
        self, x: torch.Tensor, weight: NVFP4Tensor, bias: torch.Tensor | None, gated: bool = False
    ) -> torch.Tensor:
        """`linear` with this layer's settings."""
        if getattr(x, "dtype", None) is torch.float32 and (narrow := in_16_bits(x)) is not x:
            return self.product(narrow, weight, bias, gated).float()
        if self._activations is None:
            return linear(x, weight, bias, static_weight=self.static_weight, gated=gated)
        require_tensor("x", x)
        options = activation_options(self.weight, self._activations, x)
        return linear(x, weight, bias, static_weight=self.static_weight, gated=gated, **options)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parameters = self._parameters  # a microsecond sooner than each attribute
        weight = parameters.get("weight")
        if not isinstance(weight, NVFP4Weight):  # it was replaced, tied or parametrized
            return super().forward(x)
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        return self.product(x, packed_of(weight), bias)

    def extra_repr(self) -> str:
        activations = f", activations={self.activations!r}" if self.activations else ""
        return super().extra_repr() + activations

    def __setstate__(self, state: dict[str, Any]) -> None:
        from .stored_names import upgrade_layer

        super().__setstate__(upgrade_layer(state))  # type: ignore[no-untyped-call]
