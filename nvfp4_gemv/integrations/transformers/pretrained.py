"""Hands the NVFP4 checkpoints of `from_pretrained` to `load_model`'s loader.

transformers still finds the files, builds the model and plans its devices. Its table of quantisers
has one entry for all of compressed-tensors, and its loader cannot join experts that have a scale
each, so three of its functions are wrapped. Every other checkpoint passes through them unchanged.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from transformers import modeling_utils
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...checkpoint.dialects import Checkpoint
from ...checkpoint.files import MODELOPT_CONFIG
from ...checkpoint.labels import describes_nvfp4
from ...core.activations import Activations
from ...core.arguments import require_dtype
from ...core.formats import BLOCK, HALF_DTYPES
from ...core.weight_readers import is_read
from ...nn import NVFP4Linear
from ..patching import wrap
from .experts import expert_parts
from .load import chosen_device, fill_model
from .names import Names
from .skeleton import blocks

_PACKED_BYTES = 1 / 2 + 1 / BLOCK  # for each value


class Label(QuantizationConfigMixin):  # type: ignore[misc]
    """config.json's `quantization_config` as it is, which needs no producer's package."""

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update({"quant_method": "modelopt"} | fields)


class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return False

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype in HALF_DTYPES:
            return dtype
        warnings.warn(f"NVFP4 layers take 16 bits, so bfloat16 replaces {dtype}", stacklevel=2)
        return torch.bfloat16

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **unused: Any
    ) -> None:
        if not checkpoint_files:
            raise ValueError("an NVFP4 model is read from its files, and not from a state_dict")
        with Checkpoint(_path_of(checkpoint_files)) as checkpoint:
            stored = [name for name, x in checkpoint.names.items() if x.global_scale]
        self._packed = set(map(Names(model).in_model, stored))
        for path, module in model.named_modules():
            if expert_parts(module) and f"{path}.0.down_proj.weight" in self._packed:
                self._packed |= {f"{path}.{name}" for name in module._parameters}

    def _process_model_after_weight_loading(self, model: Any, **unused: Any) -> None:
        """With this mark, Jamba and others avoid reading a weight, by a less exact formula."""
        for module in model.modules():
            if isinstance(module, transformers.PreTrainedModel):
                vars(module.config).pop("_is_quantized", None)

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """What `device_map="auto"` plans with."""
        return _PACKED_BYTES if param_name in self._packed else param.element_size()


def _path_of(files: Sequence[str]) -> Path:
    return Path(files[0]) if len(files) == 1 else Path(files[0]).parent


def _choose_quantizer(
    original: Any, config: Any, requested: Any, device_map: Any, *others: Any, **options: Any
) -> Any:
    labels = (getattr(x, "quantization_config", None) for x in (config, config.get_text_config()))
    label: Any = next(filter(None, labels), {})
    label = label if isinstance(label, dict) else label.to_dict()
    if requested is not None or not describes_nvfp4(label):
        return original(config, requested, device_map, *others, **options)
    config.quantization_config = Label(**label)
    return Quantizer(config.quantization_config), config, device_map


def _has_modelopts_tensors(files: Sequence[str] | None) -> bool:
    """Many of its checkpoints have no label in config.json."""
    for file in (x for x in files or () if str(x).endswith(".safetensors")):
        reader: Any = safetensors.safe_open(file, "pt")
        with reader:
            if any(name.endswith(".weight_scale_2") for name in reader.offset_keys()):
                return True
    return False


def _has_several_devices(device_map: dict[str, Any] | None) -> bool:
    return len(set((device_map or {}).values())) > 1


def _require_no_decoded_weights(model: Any) -> None:
    """accelerate's hooks would store what `weight` gives in place of the packed bytes."""
    for name, layer in model.named_modules():
        if isinstance(layer, NVFP4Linear) and is_read(model, name):
            raise ValueError(
                f"{type(model).__name__} computes with {name}.weight itself; expected a device_map "
                "of one device"
            )


def _placement(model: Any, device_map: dict[str, Any] | None) -> Callable[[str], torch.device]:
    """The device of a tensor, by its name."""
    places = device_map or {"": "cpu"}
    kinds = {x if x == "disk" else torch.device(x).type for x in places.values()}
    if "disk" in kinds or len(kinds) > 1:
        raise ValueError(
            f"the device_map has {' and '.join(sorted(kinds))}, but NVFP4 layers cannot be "
            "offloaded; expected only GPUs, with room for the model, or only the CPU"
        )
    devices = {name: chosen_device(place) for name, place in places.items()}

    def device_of(name: str) -> torch.device:
        owner = name
        while owner and owner not in devices:
            owner = owner.rpartition(".")[0]
        if owner not in devices and name in dict(model.named_parameters()):
            raise ValueError(f"the device_map has no device for {name}")
        return devices.get(owner, next(iter(devices.values())))

    for layer in blocks(model) if _has_several_devices(places) else ():
        if inside := [name for name in places if name.startswith(f"{layer}.")]:
            raise ValueError(
                f"the device_map has {inside[0]}, but a layer's parts are fused; name {layer}"
            )
    return device_of


def _finish_skeleton(model: Any) -> None:
    """transformers builds all on the meta device, and leaves buffers and ties for afterwards."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta and name in module._non_persistent_buffers_set:
                module._buffers[name] = torch.empty_like(buffer, device="cpu")
    model.initialize_weights()  # which costs nothing for parameters that have no memory
    model.tie_weights()


def _load_weights(
    activations: Activations,
    original: Any,
    model: Any,
    state_dict: Any,
    checkpoint_files: Any,
    load_config: Any,
    expected_keys: Any = None,
) -> Any:
    quantizer = load_config.hf_quantizer
    is_adapter = expected_keys is not None
    is_unlabelled = quantizer is None and _has_modelopts_tensors(checkpoint_files)
    if is_adapter or not (is_unlabelled or isinstance(quantizer, Quantizer)):
        return original(model, state_dict, checkpoint_files, load_config, expected_keys)
    if load_config.device_mesh is not None:
        raise ValueError("for tensor parallelism with NVFP4 layers, use nvfp4_gemv.load_model")
    require_dtype("dtype", load_config.dtype, HALF_DTYPES)
    if is_unlabelled:  # its label is in a file that transformers does not fetch
        transformers.utils.cached_file(
            load_config.pretrained_model_name_or_path,
            MODELOPT_CONFIG,
            _raise_exceptions_for_missing_entries=False,
            **load_config.download_kwargs,
        )
    device_of = _placement(model, load_config.device_map)
    with Checkpoint(_path_of(checkpoint_files)) as checkpoint:
        if set(checkpoint.files.paths.values()) != set(map(Path, checkpoint_files)):
            raise ValueError(f"{checkpoint_files[0]} is a variant's shard, which is not supported")
        _finish_skeleton(model)
        fill_model(model, checkpoint, device_of, load_config.dtype, activations=activations)
    if _has_several_devices(load_config.device_map):
        _require_no_decoded_weights(model)
    # A tensor that is missing or left over has been an error, so there is nothing to report.
    fields = dataclasses.fields(modeling_utils.LoadStateDictInfo)
    return modeling_utils.LoadStateDictInfo(**{field.name: set() for field in fields}), None


def _finalize(original: Any, model: Any, load_config: Any, loading_info: Any) -> Any:
    is_ours = hasattr(model, "nvfp4_ranks")
    return loading_info if is_ours else original(model, load_config, loading_info)


def register(activations: Activations) -> None:
    model = transformers.PreTrainedModel
    wrap(
        f"transformers {transformers.__version__}",
        (modeling_utils, "get_hf_quantizer", _choose_quantizer),
        (model, "_load_pretrained_model", functools.partial(_load_weights, activations)),
        (model, "_finalize_model_loading", _finalize),
    )
