"""Loads a checkpoint, one layer at a time."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from tqdm.auto import tqdm

from ...backends.target import target_of
from ...checkpoint.dialects import Checkpoint
from ...checkpoint.files import locate, whole_checkpoint
from ...core.activations import Activations, require_activations
from ...core.arguments import require_dtype
from ...core.formats import HALF_DTYPES
from . import parallel
from .filling import Loader, Wishes
from .fusion import fuse
from .quantizer import mark_as_packed
from .settings import empty_model, generation_settings
from .skeleton import blocks
from .spare import remember_source

# Is given the model, a layer's name and those of its modules, before the next layer is read.
AfterLayer = Callable[[Any, str, list[str]], object]


def chosen_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        gpu = f"cuda:{os.environ['LOCAL_RANK']}" if "LOCAL_RANK" in os.environ else "cuda"
        device = gpu if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device is {device!r}: {error}") from None
    target_of(device).require_built()
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _return_freed_memory() -> None:
    """glibc keeps the holes that a layer's copies leave, and they add up to more than a layer."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def load(
    source: str | os.PathLike[str],
    device: torch.device | str | int | None,
    dtype: torch.dtype | None,
    tensor_parallel: bool | None,
    progress: bool,
    convert: AfterLayer = lambda model, layer, names: None,
    activations: Activations = None,
) -> Any:
    if dtype is not None:
        require_dtype("dtype", dtype, HALF_DTYPES)
    require_activations(activations)
    device = chosen_device(device)
    ranks = 1 if tensor_parallel is False else parallel.world_size()
    if ranks > 1:
        parallel.join_ranks(device)
    with Checkpoint(whole_checkpoint(locate(source))) as checkpoint:
        dtype = dtype or checkpoint.dtype
        model = empty_model(checkpoint.config, os.fspath(source), dtype)
        if settings := generation_settings(checkpoint.files.folder):
            model.generation_config = settings
        sharding = parallel.Sharding(model, torch.distributed.get_rank() if ranks > 1 else 0, ranks)
        wishes = Wishes(lambda name: device, dtype, activations, cuts=sharding.cuts)

        def convert_and_fuse(model: Any, layer: str, names: list[str]) -> None:
            convert(model, layer, names)
            if layer:
                fuse(model.get_submodule(layer))

        fill_model(model, checkpoint, wishes, convert_and_fuse, progress)
    for name, hook in sharding.hooks.items():
        model.get_submodule(name).register_forward_hook(hook)
    model.nvfp4_ranks = ranks
    mark_as_packed(model)
    return model.eval()


@torch.no_grad()
def fill_model(
    model: Any, checkpoint: Checkpoint, wishes: Wishes, after: AfterLayer, progress: bool = False
) -> set[str]:
    """`model` has its parameters on the meta device. Returns the names of a new head's."""
    loader = Loader(checkpoint, model, wishes)
    modules: dict[str, list[str]] = {layer: [] for layer in ("", *blocks(model))}
    for name, _ in model.named_modules():
        owners = (name[: dot.start()] for dot in re.finditer(r"\.|$", name))
        modules[next((owner for owner in owners if owner in modules), "")].append(name)
    # The embeddings come first: they are the largest, and converting one takes twice its room.
    for layer, names in tqdm(modules.items(), "Loading", unit="layer", disable=not progress):
        for name in names:
            loader.fill(name)
        loader.tie()
        after(model, layer, names)
        _return_freed_memory()
    loader.require_all_read()
    remember_source(model, checkpoint, loader.names, loader.read)
    model.nvfp4_ranks = 1
    return loader.new
