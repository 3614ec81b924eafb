"""Helpers that several test files share."""

import contextlib
from typing import NamedTuple

import pytest
import torch

import nvfp4_gemv as nv
from nvfp4_gemv._native import EMULATED, INSTRUCTION_SETS, Gpu
from nvfp4_gemv.backends import KERNELS
from nvfp4_gemv.backends.target import Target, target_of
from nvfp4_gemv.core import repeat
from nvfp4_gemv.core.problems import (
    Experts,
    Gemm,
    Gemv,
    GroupedGemm,
    Linear,
    Nvfp4Experts,
    Nvfp4Linear,
)
from nvfp4_gemv.dispatch import Plan
from nvfp4_gemv.dispatch.choice import estimates, takes
from nvfp4_gemv.ops import grouped_gemm, grouped_linear, linear, moe, product, quantized_linear
from nvfp4_gemv.ops.row_scaled_gemm import plan_row_scaled
from nvfp4_gemv.testing.configs import dirty_memory
from nvfp4_gemv.testing.reference import unambiguous

NAN_SCALE = 0x7F
ONE_SCALE = 0x38
EMULATED_VALUES = 5e9
STOCK_CUTLASS = ("cutlass_1sm", "cutlass_2sm")  # only these have a walk on the host
B200 = Gpu(10, 0, 148, 232_448, 8e6)


class Backend(NamedTuple):
    """A kernel on a device. A CUTLASS kernel on the CPU is the whole wrapper over the host walk."""

    op: str
    device: str
    kernel: str
    stream_k: bool = False  # it takes such a configuration, wherever the kernel offers one

    @property
    def is_host_walk(self):
        return self.device == "cpu" and self.kernel in STOCK_CUTLASS

    def takes(self, k, tokens=1, n=2, batches=1):
        gemm = Gemm(tokens, max(n, tokens), k, batches)
        problems = (Gemv(1, k), gemm, GroupedGemm((gemm,)), Linear(tokens, n, k))
        problems += (Nvfp4Linear(tokens, n, k), Nvfp4Experts(tokens, n, k, batches))
        problem = next((x for x in problems if x.op == self.op), Experts(tokens, n, k, batches))
        return takes(self.kernel, problem, target_of(torch.device(self.device)))

    def skip_if_too_large_to_emulate(self, values):
        """`values` counts the weights of all the test's launches."""
        names = nv.kernels(self.op, self.device) if self.kernel == "auto" else [self.kernel]
        on_cutlass = any("cutlass" in name for name in names)
        if EMULATED and on_cutlass and values > EMULATED_VALUES:
            pytest.skip(f"too large to emulate: {values:.1e} values on the tensor cores")

    def __call__(self, *args, **kwargs):
        if self.op.endswith("_nvfp4"):
            kwargs["activations"] = "nvfp4"
        return getattr(nv, self.op.removesuffix("_nvfp4"))(*args, kernel=self.kernel, **kwargs)


def backend_params(op, gpu_only=False):
    names = [kernel.name for kernel in KERNELS if kernel.op == op]
    on_cpu = (*INSTRUCTION_SETS, "cpu")
    gpu = [(("cuda", name), pytest.mark.gpu) for name in ("auto", *names) if name not in on_cpu]
    if op in ("linear", "gemm", "grouped_gemm"):  # small problems would seldom reach it
        gpu += [(("cuda", x, "stream_k"), pytest.mark.gpu) for x in names if x.startswith("wgmma")]
    walks = [(("cpu", name), pytest.mark.sm100_build) for name in names if name in STOCK_CUTLASS]
    chosen = gpu if gpu_only else [*((("cpu", x), ()) for x in on_cpu), *walks, *gpu]
    return [pytest.param(fields, marks=marks, id="-".join(fields)) for fields, marks in chosen]


def estimates_of_stream_k(*arguments):
    times = estimates(*arguments)
    return {x: time for x, time in times.items() if getattr(x.config, "stream_k", False)} or times


def use_backend(op, param, monkeypatch):
    backend = Backend(op, *param)
    if backend.is_host_walk:
        monkeypatch.setattr("nvfp4_gemv.backends.target.CPU", Target.of_gpu(B200))
    elif backend.kernel not in nv.kernels(op, backend.device):
        pytest.skip(f"this GPU cannot run {backend.kernel}")
    if backend.stream_k:
        monkeypatch.setattr("nvfp4_gemv.dispatch.choice.estimates", estimates_of_stream_k)
    forget_plans()
    yield backend
    forget_plans()


def forget_plans():
    repeat.forget()
    product.plan_product.cache_clear()
    grouped_gemm.plan_launches.cache_clear()
    linear.plan_linear.cache_clear()
    grouped_linear.plan_experts.cache_clear()
    moe.plan_moe.cache_clear()
    quantized_linear.plan_quantized.cache_clear()
    plan_row_scaled.cache_clear()


def use_config(monkeypatch, config, dirty=True):
    """Whichever kernel is chosen runs in this configuration.

    The fill of a dirty workspace comes between launches, so they cannot overlap.
    """

    def launch(plan, operands):
        with dirty_memory() if dirty else contextlib.nullcontext():
            plan.choice.kernel.launch(operands, config)

    monkeypatch.setattr(Plan, "launch", launch)


def assert_accurate(result, expected):
    assert result.numel() == expected.values.numel()
    assert expected.error(result) <= 1


def shifted(tensor, offset):
    """A copy with the same strides, `offset` elements into a buffer full of 0xFF."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    size = (offset + span + 16) * tensor.element_size()
    buffer = torch.full((size,), 0xFF, dtype=torch.uint8, device=tensor.device).view(tensor.dtype)
    return buffer.as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor)


def padded_scales(scales, byte):
    """Linear scales, batch last, as blocked ones whose padding holds `byte`."""
    return nv.to_blocked(scales).masked_fill(nv.to_blocked(torch.ones_like(scales)) == 0, byte)


def with_padding(plain, byte):
    """The operands with blocked scales whose padding holds `byte`."""
    sfa, sfb = (unambiguous(padded_scales(linear, byte), linear) for linear in plain[2:])
    return plain._replace(sfa=sfa, sfb=sfb)


def blocked_with_nans(weight):
    """An NVFP4Tensor in blocked layout, with NaNs in its padding."""
    scales = weight.scales if weight.scales.dim() == 2 else weight.scales.permute(1, 2, 0)
    padded = padded_scales(scales.view(torch.uint8), NAN_SCALE)
    return nv.NVFP4Tensor(weight.data, padded, weight.global_scale, scale_layout="blocked")


def launched_kernels(call):
    """The names of what a warm call runs on the GPU, copies and fills included."""
    call()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        call()
        torch.cuda.synchronize()
    on_gpu = (x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA)
    return [event.name for event in on_gpu]


def capture(call):
    """A CUDA graph of `call`, with no warm-up, and the tensor that replays write."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def assert_same_bits_over_runs(call, runs=1000):
    """Back to back, so that each launch overlaps the last."""
    first = call()
    graph, results = capture(lambda: [call() for _ in range(50)])
    for _ in range(runs // 50):
        graph.replay()
        assert bool((torch.stack(results) == first).all())


_LATE_WRITER = r"""
extern "C" __global__ void late_copy(unsigned char* to, const unsigned char* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (const long long start = clock64(); clock64() - start < 4000000;) {}
  for (int i = threadIdx.x; i < bytes; i += blockDim.x) to[i] = from[i];
}
"""
_late_writers = []


def copy_late(to, source):
    """Copies in a kernel that lets the next one launch, sleeps for 2 ms, and only then writes."""
    if not _late_writers:
        _late_writers.append(torch.cuda._compile_kernel(_LATE_WRITER, "late_copy"))
    assert to.stride() == source.stride()
    _late_writers[0](grid=(1, 1, 1), block=(256, 1, 1), args=[to, source, to.nbytes])
