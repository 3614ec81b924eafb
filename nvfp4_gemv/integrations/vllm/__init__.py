"""A plug-in that runs vLLM's NVFP4 layers on our kernels. docs/vllm.md describes it.

Only `internals` imports vLLM, and nothing imports that until `register` finds the plug-in enabled.
"""

from __future__ import annotations

from . import environment


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    if not environment.is_enabled():
        return
    environment.activations()  # a wrong value is reported before any model loads

    from . import configs, gating, internals, summary

    internals.replace_configs(configs.BY_NAME)
    internals.reconsider_experts_methods(configs.experts_method)
    internals.key_compiled_graphs_on(environment.SWITCH, environment.ACTIVATIONS)
    internals.after_each_load(summary.log)
    gating.watch_for_mlps()
