"""Hands the NVFP4 checkpoints of `from_pretrained` to `load_model`'s loader.

transformers still finds the files, builds the model, plans its devices and starts a new head.
docs/models.md says why three of its functions are wrapped. Every other checkpoint passes through
them unchanged.

It picks a quantiser by the label, before it knows the files. So the tensors have the last word when
the weights are loaded: NVFP4 ones never reach its loader.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from transformers import modeling_utils
from transformers.quantizers import AutoQuantizationConfig

from ...checkpoint.dialects import Checkpoint
from ...checkpoint.files import CONFIG, MODELOPT_CONFIG
from ...checkpoint.labels import describes_nvfp4, has_nvfp4_tensors, refuse_stale_weights
from ...checkpoint.marks import require_stated, unusual_marks
from ...core.activations import Activations
from ...core.arguments import require_dtype
from ...core.formats import FLOAT_DTYPES, HALF_DTYPES
from ..patching import wrap
from .experts import PARTS, stack_names
from .filling import Wishes
from .limits import require_plausible_counts
from .load import fill_model
from .names import Names
from .placing import PACKED_BYTES, Placement
from .quantizer import Label, Quantizer, mark_as_packed

ON_LOAD = "nvfp4_gemv"  # QuantizationConfig's method


class StoredQuantizer(Quantizer):
    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype in HALF_DTYPES or self.quantization_config.dequantize:
            return dtype
        warnings.warn(f"NVFP4 layers take 16 bits, so bfloat16 replaces {dtype}", stacklevel=2)
        return torch.bfloat16

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **unused: Any
    ) -> None:
        with Checkpoint(_path_of(checkpoint_files)) as checkpoint:
            stored = checkpoint.names
        self._sizes: dict[str, float] = {}
        for name, origin in Names(model).match(stored)[0].items():
            own = stored[origin if isinstance(origin, str) else min(origin.sources)]
            if own.scales and not self.quantization_config.dequantize:
                self._sizes[name] = PACKED_BYTES if own.global_scale else 1
        for path, module in model.named_modules():
            for name in stack_names(module):
                if size := self._sizes.get(f"{path}.0.{PARTS[name][0]}.weight"):
                    self._sizes[f"{path}.{name}"] = size

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """What `device_map="auto"` plans with."""
        return self._sizes.get(param_name) or param.element_size()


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
    if _method(wishes) not in (_method(label), "compressed-tensors", "None", ON_LOAD):
        raise _other_method(_method(wishes))
    require_plausible_counts(config.to_dict() | {"quantization_config": None}, CONFIG)
    if wishes.get("dequantize") or wishes.get("run_compressed") is False:
        label = label | {"dequantize": True}
    config.quantization_config = Label(**label | unusual_marks(wishes))
    return StoredQuantizer(config.quantization_config), config, device_map


def stored_names(files: Sequence[str] | None, weights_only: bool = True) -> Collection[str]:
    names: set[str] = set()
    for file in files or ():
        if str(file).endswith(".safetensors"):
            reader: Any = safetensors.safe_open(file, "pt", backend="pread")
            with reader:
                names.update(reader.offset_keys())
        elif str(file).endswith(".bin"):
            names.update(modeling_utils.load_state_dict(file, "meta", weights_only))
    return names


def _leave_to_initialise(model: Any, new: Collection[str]) -> None:
    """Lets transformers compute the buffers that no checkpoint holds, and start a new head."""
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers()):
        tensor._is_hf_initialized = name not in new
    for path, module in model.named_modules():
        has_new = any(name.startswith(f"{path}.") or not path for name in new)
        computes = any(x._non_persistent_buffers_set for x in module.modules())
        module._is_hf_initialized = not (has_new or computes)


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
    is_labelled = isinstance(quantizer, StoredQuantizer)
    names = (
        () if is_adapter else state_dict or stored_names(checkpoint_files, load_config.weights_only)
    )
    if is_adapter or not (is_labelled or has_nvfp4_tensors(names)):
        return original(model, state_dict, checkpoint_files, load_config, expected_keys)
    if quantizer is not None and not is_labelled:
        raise _other_method(_method(_fields(quantizer.quantization_config)))
    if load_config.device_mesh is not None:
        raise ValueError("for tensor parallelism with NVFP4 layers, use nvfp4_gemv.load_model")
    path, dtype = _path_of(checkpoint_files), load_config.dtype
    if not is_labelled:
        refuse_stale_weights(path)
    dequantize = is_labelled and quantizer.quantization_config.dequantize
    require_dtype("dtype", dtype, FLOAT_DTYPES if dequantize else HALF_DTYPES)
    # transformers does not fetch this file, which may hold the only label, or a layout's mark.
    transformers.utils.cached_file(
        load_config.pretrained_model_name_or_path,
        MODELOPT_CONFIG,
        _raise_exceptions_for_missing_entries=False,
        **load_config.download_kwargs,
    )
    placement = Placement(model, load_config.device_map, load_config.disk_offload_folder)
    wishes = Wishes(placement.device_of, dtype, activations, dequantize)
    wishes.mapping = load_config.weight_mapping
    wishes.may_resize_head = load_config.ignore_mismatched_sizes
    with Checkpoint(path) as checkpoint:
        if set(checkpoint.files.paths.values()) != set(map(Path, checkpoint_files)):
            raise ValueError(f"{checkpoint_files[0]} is a variant's shard, which is not supported")
        require_stated(checkpoint.files, model.config.to_dict())
        model.tie_weights()
        new = fill_model(model, checkpoint, wishes, placement.settle)
    if dequantize:  # which is asked for in order to train
        model.requires_grad_()
    _leave_to_initialise(model, new)
    mark_as_packed(model)
    # Any other tensor that is missing or left over has been an error.
    report: Any = {
        field.name: set() for field in dataclasses.fields(modeling_utils.LoadStateDictInfo)
    }
    return modeling_utils.LoadStateDictInfo(**report | {"missing_keys": new}), placement.index


def register(activations: Activations) -> None:
    model = transformers.PreTrainedModel
    wrap(
        f"transformers {transformers.__version__}",
        (AutoQuantizationConfig, "from_dict", _label_from_dict),
        (modeling_utils, "get_hf_quantizer", _choose_quantizer),
        (model, "_load_pretrained_model", functools.partial(_load_weights, activations)),
    )
