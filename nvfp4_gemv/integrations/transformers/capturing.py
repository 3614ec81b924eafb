"""Captures a function in a CUDA graph, without disturbing the other threads of the process."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
LOCK = threading.RLock()  # for the one stream on which graphs are captured
_NEEDS_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
# torch returns a dead graph's memory only in `empty_cache`, so the next graph takes it over.
_retired: defaultdict[torch.device, list[torch.cuda.CUDAGraph]] = defaultdict(list)


class HostWatch(TorchDispatchMode):
    """Notes whether this thread's operations need the host, which no graph can hold.

    torch's own check for syncs holds for the process, and would raise errors in other threads.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device, self.needs_host = device, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_composite(func):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if func in _INDEXING:
            indices = (x for x in args[1] if x is not None)
            self.needs_host |= any(
                x.dtype == torch.bool or x.device != self.device for x in indices
            )
        elif func in (aten._to_copy.default, aten.copy_.default):
            self.needs_host |= (
                len({x.device for x in tree_leaves((args, result)) if _is_tensor(x)}) > 1
            )
        elif func is aten.lift_fresh.default:  # as from `torch.tensor`, which has copied by now
            self.needs_host |= result.is_cuda
        elif _needs_the_host(func):
            self.needs_host |= args[0].device == self.device
        return result


def _is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


@functools.cache
def is_composite(func: Any) -> bool:
    """In inference mode these reach a mode whole, and `bool(x)` or `x.to` would hide its sync."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return func.namespace == "aten" and has_kernel(_COMPOSITE) and not has_kernel("CUDA")


@functools.cache
def _needs_the_host(func: Any) -> bool:
    return not _NEEDS_THE_HOST.isdisjoint(func.tags)


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def capturing_stream(device: torch.device) -> Iterator[None]:
    """Libraries set themselves up for each stream, so a rehearsal runs on this one too."""
    own, side = torch.cuda.current_stream(device), _stream(device)
    with LOCK, torch.cuda.stream(side):
        side.wait_stream(own)
        try:
            yield
        finally:
            own.wait_stream(side)


@contextmanager
def fresh_casts() -> Iterator[None]:
    """A graph must not read autocast's cached weights, which any thread's autocast may free."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


class Graph:
    """Make it inside `capturing_stream`. Each replay writes `result` again."""

    def __init__(self, function: Callable[[], Any], device: torch.device) -> None:
        graph, earlier = (
            torch.cuda.CUDAGraph(),
            _retired[device].pop() if _retired[device] else None,
        )
        # A capture takes over the default generator, and draws in other threads would then fail.
        generator = torch.cuda.default_generators[device.index]
        state = generator.graphsafe_get_state()
        generator.graphsafe_set_state(generator.clone_state())
        try:
            graph.capture_begin(earlier.pool() if earlier else None, "thread_local")
        finally:
            generator.graphsafe_set_state(state)
        try:
            self.result = function()
        finally:
            graph.capture_end()
        self.replay = graph.replay
        weakref.finalize(self, _retired[device].append, graph)
