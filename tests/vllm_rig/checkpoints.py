"""Checkpoints for vLLM's tests, and the plain models that say what they should give."""

import json
import re
import tempfile

import torch
import transformers
from model_support import copy_of, edit_json, edit_tensors
from safetensors.torch import load_file, save_file

import nvfp4_gemv as nv

FP8 = torch.float8_e4m3fn
# DeepSeek-V4's own. Its experts are in MXFP4, unless "moe_quant_algo" is added.
V4_LABEL = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_SPREAD = {"q_proj": 4, "k_proj": 2, "gate_proj": 4}


def fixture(name, folder):
    """A copy without the expected logits, which vLLM would take for weights."""
    copy = copy_of(name, folder)
    (copy / "expected.safetensors").unlink()
    return copy


def spread_global_scales(folder):
    """Gives each part of a fused layer a global scale of its own, and changes no value."""

    def edit(tensors):
        for name, scales in tensors.items():
            module, _, last = name.rpartition(".")
            factor = _SPREAD.get(module.rpartition(".")[2])
            if factor and last == "weight_scale" and scales.dtype == FP8:
                tensors[name] = (scales.float() / factor).to(FP8)
                assert torch.equal(tensors[name].float() * factor, scales.float())
                if f"{module}.weight_scale_2" in tensors:
                    tensors[f"{module}.weight_scale_2"] *= factor
                else:
                    tensors[f"{module}.weight_global_scale"] /= factor

    edit_tensors(folder, edit)
    return folder


def fit_two_ranks(folder, inner_size=192):
    """The same function in sizes that vLLM can halve: each KV head twice, and a padded MLP."""
    config = json.loads((folder / "config.json").read_text())
    heads, padding = config["num_key_value_heads"], inner_size - config["intermediate_size"]

    def edit(tensors):
        for name, tensor in tensors.items():
            if tensor.dim() < 2 or ".experts." in name:
                continue
            raw = tensor.view(torch.uint8)
            if "k_proj" in name or "v_proj" in name:
                raw = raw.unflatten(0, (heads, -1)).repeat_interleave(2, 0).flatten(0, 1)
            elif "gate_proj" in name or "up_proj" in name:
                raw = torch.nn.functional.pad(raw, (0, 0, 0, padding))
            elif "down_proj" in name:
                columns = padding * raw.shape[1] // config["intermediate_size"]
                raw = torch.nn.functional.pad(raw, (0, columns))
            tensors[name] = raw.view(tensor.dtype)

    edit_tensors(folder, edit)
    sizes = {"num_key_value_heads": 2 * heads, "intermediate_size": inner_size}
    edit_json(folder / "config.json", lambda config: config.update(sizes))
    return folder


def mix_modelopt(folder):
    """ModelOpt's MIXED_PRECISION, from its NVFP4: FP8 attention, and a packed head with W4A16."""
    weights, layers = nv.load_weights(folder), {}

    def edit(tensors):
        head = nv.quantize(tensors["lm_head.weight"])
        tensors["lm_head.weight"] = head.data.view(torch.uint8)
        tensors["lm_head.weight_scale"] = head.scales
        tensors["lm_head.weight_scale_2"] = head.global_scale
        layers["lm_head"] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
        for name, weight in weights.items():
            module = name.removesuffix(".weight")
            if ".mlp." in name:
                layers[module] = {"quant_algo": "NVFP4", "group_size": 16}
            elif ".self_attn." in name:
                layers[module], scale = {"quant_algo": "FP8"}, torch.tensor(2.0**-11)
                tensors[name] = (weight.dequantize() / scale).clamp(-448, 448).to(FP8)
                tensors[f"{name}_scale"], tensors[f"{module}.input_scale"] = scale, 32 * scale
                del tensors[f"{name}_scale_2"]

    edit_tensors(folder, edit)
    label = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    label["quantized_layers"] = layers
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=label))
    (folder / "hf_quant_config.json").unlink()
    return folder


def under_deepseek_v4s_label(folder):
    """From ModelOpt's NVFP4. Only the experts stay packed, and the rest is in 16 bits."""
    weights = {k: v for k, v in nv.load_weights(folder).items() if re.search("attn.*proj", k)}

    def edit(tensors):
        for name, weight in weights.items():
            for key in [x for x in tensors if x.startswith(name.removesuffix("weight"))]:
                del tensors[key]
            tensors[name] = weight.dequantize(torch.bfloat16)

    edit_tensors(folder, edit)
    label = V4_LABEL | {"quant_method": "deepseek_v4_fp8", "moe_quant_algo": "NVFP4"}
    stored = load_file(folder / "model.safetensors").items()
    label["ignored_layers"] = [k.removesuffix(".weight") for k, v in stored if v.itemsize == 2]
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=label))
    (folder / "hf_quant_config.json").unlink()
    return folder


def settle_routers(folder):
    """The biases choose every other expert, so that rounding breaks no tie."""

    def edit(tensors):
        for name in (x for x in tensors if x.endswith("e_score_correction_bias")):
            tensors[name][1::2] = 2

    edit_tensors(folder, edit, {"format": "pt"})
    return folder


def write_adapter(folder, checkpoint, rank=8):
    """A random LoRA adapter in peft's format, for every packed layer."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, weight in nv.load_weights(checkpoint).items():
        if isinstance(weight, nv.NVFP4Tensor):
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            for half, shape in (("A", (rank, weight.shape[1])), ("B", (weight.shape[0], rank))):
                values = 0.08 * torch.randn(shape, generator=generator)
                tensors[f"{stem}.lora_{half}.weight"] = values.bfloat16()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = sorted({name.split(".")[-3] for name in tensors})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def _stack_experts(weights, count):
    for stem in {name.partition(".0.down_proj")[0] for name in weights if ".0.down_proj" in name}:
        gate, up, down = (
            torch.stack([weights.pop(f"{stem}.{i}.{part}_proj.weight") for i in range(count)])
            for part in ("gate", "up", "down")
        )
        weights[f"{stem}.gate_up_proj"] = torch.cat([gate, up], dim=1)
        weights[f"{stem}.down_proj"] = down


def plain_model(checkpoint, adapter=None):
    """transformers' own model in float32, with the decoded weights and any adapter added in."""
    weights = {
        name: x.dequantize() if isinstance(x, nv.NVFP4Tensor) else x.float()
        for name, x in nv.load_weights(checkpoint).items()
    }
    halves = load_file(adapter / "adapter_model.safetensors") if adapter else {}
    for name in (x for x in halves if "lora_A" in x):
        change = halves[name.replace("lora_A", "lora_B")].float() @ halves[name].float()
        weights[name.removeprefix("base_model.model.").replace("lora_A.", "")] += change
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    del config.quantization_config
    if config.model_type == "gemma4_text":  # transformers reads its experts only in stacks
        _stack_experts(weights, config.num_experts)
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        )


class RoundedInputs(torch.overrides.TorchFunctionMode):
    """Makes a plain model round each packed layer's input to NVFP4, under any stored scale."""

    def __init__(self, checkpoint):
        super().__init__()
        tensors, self.scales = load_file(checkpoint / "model.safetensors"), {}
        for name, weight in nv.load_weights(checkpoint).items():
            if isinstance(weight, nv.NVFP4Tensor):
                module = name.removesuffix(".weight")
                scale = tensors.get(f"{module}.input_scale")
                if f"{module}.input_global_scale" in tensors:
                    scale = 1 / tensors[f"{module}.input_global_scale"]
                self.scales[self._key(weight.dequantize())] = scale and float(scale)

    @staticmethod
    def _key(weight):
        """Its first row, since transformers renames and stacks the experts' weights."""
        return tuple(weight[0].tolist())

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.nn.functional.linear and self._key(arguments[1]) in self.scales:
            x, weight, *rest = arguments
            rounded = nv.quantize(x.bfloat16(), global_scale=self.scales[self._key(weight)])
            arguments = (rounded.dequantize(), weight, *rest)
        return function(*arguments, **keywords or {})


def centred(values):
    """Log-probabilities and logits then agree."""
    return values - values.mean(-1, keepdim=True)
