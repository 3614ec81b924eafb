"""A kernel's workspace comes from torch's allocator, and is no tensor."""

import pytest
import torch
from launches import layer_of, workspace_bytes
from support import assert_accurate, launched_kernels

from nvfp4_gemv.backends.native import launch_layer
from nvfp4_gemv.backends.portable.tiled import TileConfig
from nvfp4_gemv.testing.configs import dirty_memory
from nvfp4_gemv.testing.reference import exact_linear, random_values, random_weight

pytestmark = pytest.mark.gpu
SHARED_TILES = TileConfig(16, 128, 64, True)


@pytest.fixture
def weight():
    return random_weight((1000, 8192), "cuda")


@pytest.fixture
def layer(weight):
    x = random_values((16, 8192), torch.bfloat16, "cuda", 0)
    return layer_of(x, weight, x.new_empty(16, 1000))


def launch(layer):
    launch_layer("portable", layer, SHARED_TILES)


def test_it_is_counted_and_given_back(layer):
    size, before = workspace_bytes("portable", layer, SHARED_TILES), torch.cuda.memory_stats()
    launch(layer)
    after = torch.cuda.memory_stats()
    for count in ("requested_bytes.all.allocated", "requested_bytes.all.freed"):
        assert after[count] - before[count] >= size
    assert after["allocation.all.current"] <= before["allocation.all.current"]


def test_a_graph_keeps_its_own(layer, weight):
    size = workspace_bytes("portable", layer, SHARED_TILES)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):
        launch(layer)
    with torch.cuda.stream(stream):  # the allocator reuses memory only within a stream
        later = [weight.data.new_zeros(size) for _ in range(8)]
    stream.synchronize()
    graph.replay()
    assert_accurate(layer.epilogue.out, exact_linear(layer.x, weight))
    assert not any(tensor.any() for tensor in later)


def test_only_tests_have_it_filled(layer):
    with dirty_memory():
        fill, kernel = launched_kernels(lambda: launch(layer))
    assert "Memset" in fill
    assert launched_kernels(lambda: launch(layer)) == [kernel]
