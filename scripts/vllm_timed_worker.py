"""What vllm_timed_engine.py runs in vLLM's worker, which imports this to find `Probe`."""

from __future__ import annotations

import collections
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader


@register_model_loader("random")
class RandomLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: object) -> None:
        """Of a usual size, so that activations stay finite and routing is spread."""
        torch.manual_seed(0)
        for name, parameter in model.named_parameters():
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

    def start_recording(self) -> None:
        self.recording = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.recording.start()

    def recorded_kernels(self, steps: int) -> dict[str, list[float]]:
        """Each one's launches and microseconds a step. An overlap counts for the earlier one."""
        self.recording.stop()
        launches = [x for x in self.recording.events() if x.device_type.name == "CUDA"]
        totals: dict[str, list[float]] = collections.defaultdict(lambda: [0, 0])
        last_end = 0
        for launch in sorted(launches, key=lambda x: x.time_range.end):
            start, end = launch.time_range.start, launch.time_range.end
            total = totals[launch.name]
            total[0] += 1 / steps
            total[1] += (end - max(start, last_end)) / steps
            last_end = end
        return dict(sorted(totals.items(), key=lambda item: -item[1][1]))
