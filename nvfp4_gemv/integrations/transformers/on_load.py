"""Quantises a model while `from_pretrained` loads it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...checkpoint.labels import has_nvfp4_tensors
from ...packed.module import has_packed_layers
from .fusion import fuse
from .placing import PACKED_BYTES
from .pretrained import ON_LOAD, stored_names
from .quantize import narrow_if_wide, nothing_to_do, packable, quantize_layers, skipped_modules
from .quantizer import Quantizer
from .spare import find_source, require_whole_source


@register_quantization_config(ON_LOAD)
class QuantizationConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """As `from_pretrained`'s `quantization_config`, it quantises each layer as that is loaded.

    The options, and the result, are those of `quantize_model`.

    Example:
        >>> import nvfp4_gemv as nv
        >>> from transformers import AutoModelForCausalLM
        >>> model = AutoModelForCausalLM.from_pretrained(
        ...     "HuggingFaceTB/SmolLM2-135M-Instruct", quantization_config=nv.QuantizationConfig()
        ... )
        >>> model.model.layers[0].mlp.down_proj.packed
        NVFP4Tensor(shape=[576, 1536], device='cpu')
    """

    def __init__(self, *, skip: Iterable[str] = ("lm_head",), search: bool = True) -> None:
        self.quant_method = ON_LOAD
        self.skip, self.search = [skip] if isinstance(skip, str) else list(skip), search

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **unused: Any) -> QuantizationConfig:
        return cls(**{key: x for key, x in config_dict.items() if key != "quant_method"})


@register_quantizer(ON_LOAD)
class QuantizerOnLoad(Quantizer):
    """Siblings share a global scale, so they wait in 16 bits until the last has come."""

    def validate_environment(self, device_map: Any = None, **unused: Any) -> None:
        self._device_map = device_map if isinstance(device_map, dict) else {}
        if "disk" in self._device_map.values():
            raise ValueError(
                "the device_map has layers on the disk, which cannot be quantised while loading; "
                "run `nvfp4-gemv quantize`, and load its result with that device_map"
            )

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **unused: Any
    ) -> None:
        if has_nvfp4_tensors(stored_names(checkpoint_files)):
            raise ValueError(
                "the checkpoint is in NVFP4 already; call nvfp4_gemv.register_transformers() "
                "first, or use nvfp4_gemv.load_model"
            )
        skipped = skipped_modules(model, self.quantization_config.skip)
        self._groups: dict[str, list[str]] = {}  # of the modules that wait, by their parent
        self._shapes: dict[str, torch.Size] = {}  # of their parameters
        for name in packable(model, (x for x, _ in model.named_modules() if x not in skipped)):
            self._groups.setdefault(name.rpartition(".")[0], []).append(name)
            own = model.get_submodule(name).named_parameters(name, recurse=False)
            self._shapes |= {key: parameter.shape for key, parameter in own}
        self._errors: list[ValueError] = []
        self._arrived: set[str] = set()

    def param_needs_quantization(self, model: Any, param_name: str, **unused: Any) -> bool:
        return param_name in self._shapes

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        is_packed = param_name in self._shapes and not param_name.endswith("bias")
        return PACKED_BYTES if is_packed else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Receive(self)

    def receive(self, model: Any, name: str, tensor: torch.Tensor) -> None:
        path, _, last = name.rpartition(".")
        try:
            if tensor.shape != self._shapes[name]:
                shapes = list(tensor.shape), list(self._shapes[name])
                raise ValueError("{} has shape {}; the model's is {}".format(name, *shapes))
            model.get_submodule(path)._parameters[last] = torch.nn.Parameter(tensor)
            model.get_parameter(name)._is_hf_initialized = True
            self._arrived.add(name)
            group = self._groups[parent := path.rpartition(".")[0]]
            own = (x for key in group for x in model.get_submodule(key).parameters(recurse=False))
            if not any(parameter.is_meta for parameter in own):
                self._quantize(model, parent, self._groups.pop(parent))
        except ValueError as error:  # transformers would only log it
            self._errors.append(error)

    def _quantize(self, model: Any, parent: str, names: list[str]) -> None:
        modules = [model.get_submodule(name) for name in names]
        require_whole_source(model, (x for module in modules for x in module.parameters(False)))
        quantize_layers(model, names, self.quantization_config.search)
        for module in modules:
            module._is_hf_initialized = True
            for parameter in module.parameters(recurse=False):
                parameter._is_hf_initialized = True
        if parent and not any(x.startswith(f"{parent}.") for x in self._device_map):
            fuse(model.get_submodule(parent))

    def postprocess_model(self, model: Any, **unused: Any) -> None:
        for error in self._errors:
            raise error
        # A tied head never arrives, and is quantised now. A new head stays, to be trained.
        for parent, names in self._groups.items():
            is_there = {
                x.rpartition(".")[0] for x in (*self._arrived, *model.all_tied_weights_keys)
            }
            self._quantize(model, parent, [name for name in names if name in is_there])
        if not has_packed_layers(model):
            raise nothing_to_do(model)
        narrow_if_wide(model)
        with suppress(ValueError):  # saving tries again, and refuses
            find_source(model)
        super().postprocess_model(model)


class _Receive(ConversionOps):  # type: ignore[misc]
    def __init__(self, quantizer: QuantizerOnLoad) -> None:
        self.quantizer = quantizer

    def convert(
        self, tensors: dict[str, Any], model: Any, missing_keys: set[str], **options: Any
    ) -> dict[str, Any]:
        """Returns those that transformers is to place itself."""
        if len(tensors) == 1:  # its key may be only a pattern
            tensors = {options["full_layer_name"]: next(iter(tensors.values()))}
        ours = [x for x in tensors if self.quantizer.param_needs_quantization(model, x)]
        for name in ours:
            tensor = tensors.pop(name)
            self.quantizer.receive(model, name, tensor[0] if isinstance(tensor, list) else tensor)
            missing_keys.discard(name)
        return tensors
