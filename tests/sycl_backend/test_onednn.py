"""oneDNN accepts our attention graph, runs it, and needs no more scratch memory than we plan."""

import os
import subprocess
import sys

import pytest

from dequant import F16
from graphs.attention import AttentionSpec
from graphs.attention.onednn_layout import OnednnTiling, sdpa_shape, workspace_regions
from graphs.cache import CacheShape, HeadLayout
from sycl_backend import open_device
from sycl_backend.onednn import SdpaShape, compiled_sdpa
from sycl_backend.onednn.graph import partition


@pytest.mark.parametrize("head_masks", [False, True])
@pytest.mark.parametrize(("group", "head_dim"), [(1, 64), (4, 128), (16, 256), (8, 512)])
def test_the_f16_graph_of_a_gpu_is_one_supported_partition(group, head_dim, head_masks):
    (only,) = partition(SdpaShape("f16", 2, group, 512, 4096, head_dim, head_dim, head_masks), "gpu")
    assert only.supported
    assert (set(only.inputs), set(only.outputs)) == ({"q", "k", "v", "scale", "mask"}, {"out", "lse"})


@pytest.mark.parametrize(("path", "fewest", "most"), [("fused", 1, 1), ("chunked", 3, 99), ("tiled", 0, 0)])
def test_onednn_says_that_it_executed(path, fewest, most):
    program = (
        "import numpy as np, syclama\n"
        "cache, kv = syclama.KVCache(1, 64, 3000, 'q8_0', 'q8_0', device='cpu'), np.ones((3000, 1, 64), 'f')\n"
        "cache.append(kv, kv)\n"
        f"syclama.attention(kv[:64], cache, path='{path}')"
    )
    environment = os.environ | {"ONEDNN_VERBOSE": "profile_exec"}
    log = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True, timeout=120)
    assert fewest <= log.count(",graph,exec,") <= most


@pytest.mark.parametrize(("n_queries", "n_keys"), [(8, 256), (64, 256), (8, 2048)])
def test_the_planned_scratch_is_enough_for_large_heads_on_a_cpu(n_queries, n_keys):
    device = open_device("cpu")
    spec = AttentionSpec(CacheShape(1, HeadLayout(512, 512, F16, F16)), 1, n_queries, n_keys, n_queries)
    tiling = OnednnTiling(1, n_queries, n_keys)
    needed = compiled_sdpa(device, sdpa_shape(spec, "f32", tiling)).scratch_bytes
    assert needed <= workspace_regions(spec, device.facts, tiling)["scratch"]
