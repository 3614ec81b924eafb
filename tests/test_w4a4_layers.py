"""The real producers' W4A4 checkpoints, layer by layer, with `activations="nvfp4"`."""

import re

import pytest
import torch
from model_support import CALIBRATED, FIXTURES, logits_of
from safetensors.torch import load_file
from support import assert_accurate

import nvfp4_gemv as nv
from nvfp4_gemv.backends.target import target_of
from nvfp4_gemv.integrations.transformers.experts import PackedExperts
from nvfp4_gemv.integrations.transformers.fusion import FusedMLP, FusedPart
from nvfp4_gemv.testing.reference import Expected, exact_linear, exact_values

# Well above the token counts that stream.
TOKENS = (torch.arange(4 * 64) * 37 % 127).view(4, 64)
RELAYOUT = "scale_layout_kernel"
# The kernels that prepare groups have CUTLASS's types in their names too.
BLOCK_SCALED = re.compile(r"^(?!.*(set_up_|fill_group)).*cutlass")


class Reference:
    """float64 products, from the checkpoint's file and not from the model."""

    def __init__(self, checkpoint):
        self.weights = nv.load_weights(FIXTURES / checkpoint)
        self.tensors = load_file(FIXTURES / checkpoint / "model.safetensors")

    def product(self, name, x):
        scale = self.tensors.get(f"{name}.input_scale")
        if scale is None:
            scale = self.tensors[f"{name}.input_global_scale"].reciprocal()
        rounded = nv.quantize(x.cpu(), scale.reshape(()))
        values = exact_values(rounded.data, rounded.scales) * scale.double()
        return exact_linear(values, self.weights[f"{name}.weight"])

    def gated(self, name, x):
        gate, up = (self.product(f"{name}.{part}", x) for part in ("gate_proj", "up_proj"))
        pairs = (torch.stack(pair, -1).flatten(-2) for pair in zip(gate, up, strict=True))
        return Expected(*pairs).gated()


def recorded_calls(model):
    """The module, arguments and result of each packed layer, by name."""
    calls, hooks = {}, []
    for name, module in model.named_modules():
        # A hook on one of these would undo their fusion.
        is_fused = name.endswith((".gate_proj", ".up_proj"))
        if isinstance(module, nv.NVFP4Linear | FusedMLP | PackedExperts) and not is_fused:
            hooks.append(module.register_forward_hook(lambda *x, at=name: calls.update({at: x})))
    assert logits_of(model, TOKENS).isfinite().all()
    for hook in hooks:
        hook.remove()
    return calls


def check_experts(reference, name, experts, arguments, result):
    x, ids, weights = (tensor.cpu() for tensor in arguments)
    device, top_k = result.device, ids.shape[1]
    order = ids.flatten().argsort(stable=True)
    counts = ids.flatten().bincount(minlength=experts.num_experts)
    # The second product's inputs must be the rounded ones, since an ulp can change a code.
    inner = nv.grouped_linear(
        x[order // top_k].to(device),
        experts.gate_up_proj.packed,
        counts.cumsum(0).int().to(device),
        gated=True,
        activations="nvfp4",
        input_scale=experts.gate_up_proj.input_scale,
    ).cpu()
    total = Expected(*torch.zeros(2, *x.shape, dtype=torch.float64))
    groups = zip(order.split(counts.tolist()), inner.split(counts.tolist()), strict=True)
    for expert, (slots, rows) in enumerate(groups):
        if len(slots):
            tokens, share = slots // top_k, weights.flatten()[slots, None].double()
            assert_accurate(rows, reference.gated(f"{name}.{expert}", x[tokens]))
            values, magnitudes = reference.product(f"{name}.{expert}.down_proj", rows)
            total.values.index_add_(0, tokens, share * values)
            # An expert's result may be rounded before the sum: an ulp is up to 2**11 * 2**-18.
            total.magnitudes.index_add_(0, tokens, share * (magnitudes + 2**11 * values.abs()))
    assert_accurate(result.cpu(), total)


@pytest.mark.parametrize("checkpoint", CALIBRATED)
def test_each_layer_matches_float64_on_the_same_quantised_inputs(checkpoint, device):
    model = nv.load_model(FIXTURES / checkpoint, device=device, activations="nvfp4")
    reference, calls, checked = Reference(checkpoint), recorded_calls(model), 0
    for name, (module, arguments, result) in calls.items():
        if isinstance(module, PackedExperts):
            check_experts(reference, name, module, arguments, result)
            checked += 3 * module.num_experts
        elif isinstance(module, FusedMLP):
            inner = calls[f"{name}.down_proj"][1][0]
            assert_accurate(inner.cpu(), reference.gated(name, arguments[0]))
            checked += 2
        else:
            assert_accurate(result.cpu(), reference.product(name, arguments[0]))
            checked += 1
    assert checked == sum(isinstance(x, nv.NVFP4Tensor) for x in reference.weights.values())


def kernels_of(run):
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]


@pytest.mark.gpu
@pytest.mark.parametrize("checkpoint", CALIBRATED)
def test_a_profile_shows_block_scaled_kernels_and_no_relayout(checkpoint):
    model = nv.load_model(FIXTURES / checkpoint, device="cuda", activations="nvfp4")
    calls = recorded_calls(model)
    # Only these run, since attention and cuBLAS have kernels with CUTLASS's name too.
    own = [x for name, x in calls.items() if "down_proj" not in name]
    own = [call for call in own if not isinstance(call[0], FusedPart)]
    weights = [x.whole for module, _, _ in own for x in module.parameters() if x.dim() > 1]
    weights = list({id(weight.data): weight for weight in weights}.values())
    names = kernels_of(lambda: [module(*arguments) for module, arguments, _ in own])
    assert len(names) >= len(weights) > 0
    assert not [name for name in names if RELAYOUT in name]
    if target_of(model.device).fp4_tensor_cores:
        # The other layers run on the 16-bit kernels, with rounded tokens.
        aligned = [weight for weight in weights if weight.shape[-1] % 32 == 0]
        block_scaled = [name for name in names if BLOCK_SCALED.search(name)]
        assert len(block_scaled) >= len(aligned) > 0, sorted({name[:80] for name in names})
    # A state dict has linear scales, so making one shows that a relayout would have been seen.
    assert any(RELAYOUT in name for name in kernels_of(model.state_dict))
