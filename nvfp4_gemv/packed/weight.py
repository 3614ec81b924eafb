"""A frozen parameter that has a 16-bit weight's shape and dtype, and holds quantised tensors."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..core.activations import Activations
from ..core.formats import HALF_DTYPES

aten = torch.ops.aten
Self = TypeVar("Self", bound="PackedWeight")
State = Mapping[str, torch.Tensor]

_CANNOT_CHANGE = (
    "a packed weight cannot be changed in place, and an adapter cannot be merged into it: rounding "
    "to 4 bits would lose most of the change. nvfp4_gemv.dequantize_model(model) gives the 16-bit "
    "model, with any adapter in place, and weight.clone() gives one weight's values"
)
_CANNOT_TRAIN = (
    "packed weights cannot be trained; adapt the layer with LoRA, skip it when you quantise, or "
    "call nvfp4_gemv.dequantize_model(model)"
)


class PackedWeight(torch.Tensor):
    """Whatever computes with it gets its values. Moves and casts leave it packed.

    A subclass names its tensors, and keeps all else that describes it in the tuple `form`.
    """

    tensor_names: ClassVar[tuple[str, ...]]
    state_dtypes: ClassVar[dict[str, tuple[torch.dtype, ...]]]  # by the key in a state dict
    form: tuple[Any, ...]
    _is_param = True

    def __new__(cls, weight: torch.Tensor, requires_grad: bool = False) -> Any:
        """accelerate makes each parameter that it moves anew, as it would an `nn.Parameter`."""
        return torch.nn.Parameter(weight, requires_grad)

    @classmethod
    def build(
        cls: type[Self],
        tensors: Mapping[str, torch.Tensor | None],
        form: tuple[Any, ...],
        shape: Sequence[int],
        dtype: torch.dtype,
        strides: Sequence[int] | None = None,
    ) -> Self:
        first: Any = tensors[cls.tensor_names[0]]
        weight = cls._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=first.device)
        vars(weight).update(dict.fromkeys(cls.tensor_names), **tensors, form=form)
        return weight

    def tensors(self) -> dict[str, torch.Tensor]:
        return {x: own for x in self.tensor_names if (own := getattr(self, x)) is not None}

    def mapped(
        self: Self, function: Callable[[torch.Tensor], Any], dtype: torch.dtype | None = None
    ) -> Self:
        """With `function` of each of its tensors."""
        tensors = {name: function(x) for name, x in self.tensors().items()}
        return self.build(tensors, self.form, self.shape, dtype or self.dtype, self.stride())

    def alone(self: Self) -> Self:
        """Without the rows of other weights that share its tensors."""
        return self

    @classmethod
    def concatenated(cls: type[Self], weights: Sequence[Any]) -> Self | None:
        """One matrix of all their rows, or None if their scales are of different kinds."""
        raise NotImplementedError

    def with_rows(self: Self, rows: torch.Tensor) -> Self:
        """A matrix's rows, in the shape of the indices."""
        raise NotImplementedError

    def cut(self: Self, dim: int, start: int, stop: int) -> Self:
        """Some of a matrix's rows or columns."""
        raise NotImplementedError

    def laid_out_for(self: Self, activations: Activations) -> Self:
        return self

    def dequantize(self, dtype: torch.dtype | None = None, index: Any = None) -> torch.Tensor:
        """Its values, or only those at `index` along the first dimension."""
        raise NotImplementedError

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.dequantize(x.dtype), bias)

    def state(self) -> dict[str, torch.Tensor]:
        """What a state dict holds for it."""
        raise NotImplementedError

    def from_state(self: Self, state: State) -> Self:
        """A weight of this shape and form, or a ValueError."""
        raise NotImplementedError

    @staticmethod
    def require_shapes(state: State, like: State) -> None:
        for key in state.keys() & like.keys():
            if state[key].shape != like[key].shape:
                shapes = list(state[key].shape), list(like[key].shape)
                raise ValueError("{} has shape {}; expected {}".format(key, *shapes))

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(x.nbytes for x in self.alone().tensors().values())

    def data_ptr(self) -> int:
        """No address, so that no kernel reads bytes as values, but one that tells weights apart."""
        return 1 << 62 | id(self)

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad:
            raise ValueError(_CANNOT_TRAIN)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
            return
        if name == "data":  # as in `p.data = p.data.to(...)`
            if type(value) is torch.Tensor and len(value) != len(self):  # as when tokens are added
                torch.utils.swap_tensors(self, torch.nn.Parameter(value, requires_grad=False))
                return
            if type(value) is not type(self):
                raise ValueError(_CANNOT_CHANGE)
            vars(self).update({x: getattr(value, x) for x in (*self.tensor_names, "form")})
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.mapped(lambda tensor: copy.deepcopy(tensor, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return rebuild, (type(self), self.tensors(), self.form, tuple(self.shape), self.dtype)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        fields = f"shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}'"
        return f"{type(self).__name__}({fields})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self.tensors()), (self.form, self.dtype)

    @classmethod
    def __tensor_unflatten__(cls, tensors: State, context: Any, shape: Any, strides: Any) -> Any:
        return cls.build(tensors, context[0], shape, context[1], strides)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.linear:
            x, weight, bias = _linear_arguments(*args, **kwargs)
            is_narrow = x.dtype in HALF_DTYPES or torch.is_autocast_enabled(x.device.type)
            if isinstance(weight, PackedWeight) and weight.dim() == 2 and is_narrow:
                return weight.linear(x.dequantize() if isinstance(x, PackedWeight) else x, bias)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if any(isinstance(x, PackedWeight) for x in _written(func, args, kwargs)):
            # DistributedDataParallel starts by copying the first rank's values to every rank.
            if func is aten.copy_.default and torch.equal(first, args[1].to(first)):
                return first
            raise ValueError(_CANNOT_CHANGE)
        # Inference mode passes on whole what autograd takes apart, such as `to`.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        # A view is an inference tensor only if its base is.
        is_inference = first.is_inference() if func.is_view else torch.is_inference_mode_enabled()
        changes_mode = is_inference != torch.is_inference_mode_enabled()
        with torch.inference_mode(is_inference) if changes_mode else contextlib.nullcontext():
            if isinstance(first, PackedWeight) and (result := first._shortcut(func, args, kwargs)):
                return result[0]
            args, kwargs = tree_map_only(PackedWeight, lambda x: x.dequantize(), (args, kwargs))
            values = func(*args, **kwargs)
            return tree_map_only(torch.Tensor, View.of, values) if func.is_view else values

    def _shortcut(self, func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
        """The result, for the operations that need none of the values, or only some rows."""
        if func in (aten.detach.default, aten.alias.default):
            return [self.mapped(lambda tensor: tensor)]
        dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device
        if func is aten._to_copy.default and dtype.is_floating_point and dtype.itemsize > 1:
            weight = self if device == self.device else self.alone()
            return [weight.mapped(lambda tensor: tensor.to(device), dtype)]
        if func is aten.embedding.default:
            return [self.dequantize(index=args[1].flatten()).view(*args[1].shape, self.shape[1])]
        if func is aten.select.int and args[1] == 0:
            return [View.of(self.dequantize(index=slice(args[2], args[2] + 1 or None))[0])]
        if func is aten.slice.Tensor and args[1] == 0:
            return [View.of(self.dequantize(index=slice(*args[2:])))]
        return []


class View(PackedWeight):
    """Values that were dequantised for a view. Writing them would not reach the weight."""

    tensor_names = ("viewed",)
    viewed: torch.Tensor

    @classmethod
    def of(cls, values: torch.Tensor) -> View:
        return cls.build({"viewed": values}, (), values.shape, values.dtype, values.stride())

    def dequantize(self, dtype: torch.dtype | None = None, index: Any = None) -> torch.Tensor:
        return self.viewed.to(dtype or self.dtype)

    def _shortcut(self, func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
        return []


def rebuild(kind: type[PackedWeight], *arguments: Any) -> PackedWeight:
    """Pickles name this function."""
    return kind.build(*arguments)


def _linear_arguments(input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> Any:
    return input, weight, bias


def _written(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    declared = func._schema.arguments
    given = dict(zip((x.name for x in declared), args, strict=False)) | dict(kwargs)
    names = [x.name for x in declared if x.alias_info and x.alias_info.is_write]
    leaves: list[Any] = tree_leaves([given.get(name) for name in names])
    return leaves
