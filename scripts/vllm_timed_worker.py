"""What vllm_timed_engine.py runs in vLLM's worker, which imports this to find `Probe`."""

from __future__ import annotations

import zlib
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm_timed_engine import Kernels, kernel_times


@register_model_loader("random")
class RandomLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: object) -> None:
        """Of a usual size, so that activations stay finite and routing is spread."""
        for name, parameter in model.named_parameters():
            torch.manual_seed(zlib.crc32(name.encode()))  # every engine gets the same routers
            values = parameter.data
            if values.dtype == torch.uint8:
                values.random_(0, 256)
            elif values.dtype == torch.float8_e4m3fn:
                values.view(torch.uint8).random_(0x30, 0x40)
            elif "global_scale" in name:
                values.fill_(200.0)
            elif "norm" in name:
                values.fill_(1.0)
            else:
                values.normal_(0, 1.0 if "embed" in name else 0.015)


class Probe:
    """vLLM adds these methods to its worker."""

    def serving_methods(self: Any) -> list[str]:
        """What serves the layers, by its class's name."""
        names = set()
        for layer in self.get_model().modules():
            if method := getattr(layer, "quant_method", None):
                kernel = getattr(getattr(layer, "scheme", None), "kernel", None)
                names.add((getattr(method, "experts_cls", None) or type(kernel or method)).__name__)
        return sorted(names)

    def start_recording(self: Any) -> None:
        self.recording = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.recording.start()

    def recorded_kernels(self: Any) -> Kernels:
        self.recording.stop()
        events = self.recording.profiler.kineto_results.events()  # far quicker than `events()`
        on_gpu = (
            x for x in events if x.device_type().name == "CUDA" and not x.is_user_annotation()
        )
        return kernel_times([(x.start_ns(), x.end_ns(), x.name()) for x in on_gpu])
