"""Hands the NVFP4 checkpoints of `from_pretrained` to `load_model`'s loader.

transformers still finds the files, builds the model and plans its devices. Its table of quantisers
has one entry for all of compressed-tensors, and its loader cannot join experts that have a scale
each, so some of its functions are wrapped. Every other checkpoint passes through them unchanged.

It picks a quantiser by the label, before it knows the files. So the tensors have the last word when
the weights are loaded: NVFP4 ones never reach its loader.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from transformers import modeling_utils
from transformers.quantizers import AutoQuantizationConfig, HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...checkpoint.dialects import Checkpoint
from ...checkpoint.files import CONFIG, MODELOPT_CONFIG
from ...checkpoint.labels import describes_nvfp4, has_nvfp4_tensors
from ...checkpoint.marks import require_stated, unusual_marks
from ...core.activations import Activations
from ...core.arguments import require_dtype
from ...core.formats import BLOCK, FLOAT_DTYPES, HALF_DTYPES
from ...core.weight_readers import is_read
from ...nn import NVFP4Linear
from ..patching import wrap
from .experts import expert_parts
from .limits import require_plausible_counts
from .load import chosen_device, fill_model
from .names import Names
from .skeleton import blocks, compute_buffers

_PACKED_BYTES = 1 / 2 + 1 / BLOCK  # for each value


class Label(QuantizationConfigMixin):  # type: ignore[misc]
    """config.json's `quantization_config` as it is, which needs no producer's package."""

    dequantize = False

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update({"quant_method": "modelopt"} | fields)


class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return False

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype in HALF_DTYPES or self.quantization_config.dequantize:
            return dtype
        warnings.warn(f"NVFP4 layers take 16 bits, so bfloat16 replaces {dtype}", stacklevel=2)
        return torch.bfloat16

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **unused: Any
    ) -> None:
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
        is_packed = param_name in self._packed and not self.quantization_config.dequantize
        return _PACKED_BYTES if is_packed else param.element_size()


def _path_of(files: Sequence[str] | None) -> Path:
    if not files or not str(files[0]).endswith(".safetensors"):
        raise ValueError(
            "an NVFP4 model is read from safetensors files, not a state_dict or pickle"
        )
    return Path(files[0]) if len(files) == 1 else Path(files[0]).parent


def _fields(label: Any) -> dict[str, Any]:
    return label if isinstance(label, dict) else label.to_dict()


def _method(label: dict[str, Any]) -> str:
    method = label.get("quant_method", "modelopt" if "quant_algo" in label else None)
    return str(getattr(method, "value", method))


def _label_from_dict(original: Any, cls: type, label: dict[str, Any]) -> Any:
    """lm-eval makes an object of the label, and passes it back. transformers lacks ModelOpt's."""
    try:
        return original(cls, label)
    except (ValueError, ImportError):
        if not describes_nvfp4(label):
            raise
        return Label(**label)


def _other_method(method: str) -> ValueError:
    return ValueError(
        f"the checkpoint holds NVFP4 tensors, but the quantization_config, as passed or in "
        f"{CONFIG}, describes another format of quant_method {method}, which is not supported"
    )


def _choose_quantizer(
    original: Any, config: Any, requested: Any, device_map: Any, *others: Any, **options: Any
) -> Any:
    labels = (getattr(x, "quantization_config", None) for x in (config, config.get_text_config()))
    label = _fields(next(filter(None, (*labels, requested)), {}))
    if not describes_nvfp4(label):
        return original(config, requested, device_map, *others, **options)
    wishes = getattr(requested, "__dict__", requested) or label  # to_dict leaves some out
    if _method(wishes) not in (_method(label), "compressed-tensors", "None"):
        raise _other_method(_method(wishes))
    require_plausible_counts(config.to_dict() | {"quantization_config": None}, CONFIG)
    if wishes.get("dequantize") or wishes.get("run_compressed") is False:
        label = label | {"dequantize": True}
    config.quantization_config = Label(**label | unusual_marks(wishes))
    return Quantizer(config.quantization_config), config, device_map


def _stored_names(files: Sequence[str] | None, load_config: Any) -> Collection[str]:
    names: set[str] = set()
    for file in files or ():
        if str(file).endswith(".safetensors"):
            reader: Any = safetensors.safe_open(file, "pt", backend="pread")
            with reader:
                names.update(reader.offset_keys())
        elif str(file).endswith(".bin"):
            names.update(modeling_utils.load_state_dict(file, "meta", load_config.weights_only))
    return names


def _has_several_devices(device_map: dict[str, Any] | None) -> bool:
    return len(set((device_map or {}).values())) > 1


def _require_no_dequantized_weights(model: Any) -> None:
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
    is_labelled = isinstance(quantizer, Quantizer)
    if is_adapter or not (
        is_labelled or has_nvfp4_tensors(state_dict or _stored_names(checkpoint_files, load_config))
    ):
        return original(model, state_dict, checkpoint_files, load_config, expected_keys)
    if quantizer is not None and not is_labelled:
        raise _other_method(_method(_fields(quantizer.quantization_config)))
    if load_config.device_mesh is not None:
        raise ValueError("for tensor parallelism with NVFP4 layers, use nvfp4_gemv.load_model")
    path, dtype = _path_of(checkpoint_files), load_config.dtype
    dequantize = is_labelled and quantizer.quantization_config.dequantize
    require_dtype("dtype", dtype, FLOAT_DTYPES if dequantize else HALF_DTYPES)
    # transformers does not fetch this file, which may hold the only label, or a layout's mark.
    transformers.utils.cached_file(
        load_config.pretrained_model_name_or_path,
        MODELOPT_CONFIG,
        _raise_exceptions_for_missing_entries=False,
        **load_config.download_kwargs,
    )
    device_of = _placement(model, load_config.device_map)
    with Checkpoint(path) as checkpoint:
        if set(checkpoint.files.paths.values()) != set(map(Path, checkpoint_files)):
            raise ValueError(f"{checkpoint_files[0]} is a variant's shard, which is not supported")
        require_stated(checkpoint.files, model.config.to_dict())
        compute_buffers(model)
        model.tie_weights()
        fill_model(
            model, checkpoint, device_of, dtype, activations=activations, dequantize=dequantize
        )
    if dequantize:  # which is asked for in order to train
        model.requires_grad_()
    if _has_several_devices(load_config.device_map):
        _require_no_dequantized_weights(model)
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
        (AutoQuantizationConfig, "from_dict", _label_from_dict),
        (modeling_utils, "get_hf_quantizer", _choose_quantizer),
        (model, "_load_pretrained_model", functools.partial(_load_weights, activations)),
        (model, "_finalize_model_loading", _finalize),
    )
