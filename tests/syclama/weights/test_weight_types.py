"""Checks that a file from llama-quantize loses no more accuracy here than it does in llama.cpp.

`--exhaustive` crosses every model and type, against llama-cpp-python from the `peers` extra.
"""

import functools

import numpy as np
import pytest

import gguf_io
import syclama
from dequant import FORMATS
from tests.support.families import FAMILIES
from tests.support.llama_cpp import llama_cpp_importance, llama_cpp_log_probabilities, llama_cpp_quantize, native_logits
from tests.support.models import PROSE

# conda-forge's llama-quantize is older than the last two. test_newer_types.py has them.
TYPES = [name for name in FORMATS if name not in ("f32", "q2_0", "f8_e4m3")]
MIXES = ["Q4_K_M", "Q3_K_L", "IQ3_M", "MXFP4_MOE"]
SAMPLE = [
    ("gemma4", "Q4_K_M"),
    ("gpt-oss", "MXFP4_MOE"),
    ("qwen35moe", "Q3_K_L"),
    ("qwen2", "iq2_xxs"),
]
N_CTX = 256
DEPTH = 16


def pytest_generate_tests(metafunc):
    everything = [(name, kind) for name in [*FAMILIES, "smollm"] for kind in TYPES + MIXES]
    metafunc.parametrize(("name", "kind"), everything if metafunc.config.getoption("exhaustive") else SAMPLE)


def mean_kl(expected, found):
    """llama-perplexity keeps logits down to DEPTH below the largest, so all are cut there."""
    p, q = (
        np.maximum(logits - logits.max(1, keepdims=True), -DEPTH).astype(np.float64) for logits in (expected, found)
    )
    p, q = (scores - np.log(np.exp(scores).sum(1, keepdims=True)) for scores in (p, q))
    return (np.exp(p) * (p - q)).sum(1).mean()


def both_runtimes(peer, path, n_chunks):
    """Return our logits and llama.cpp's for the second half of each chunk of the prose."""
    chunks, theirs = peer(path, PROSE, N_CTX, n_chunks)
    model = syclama.load(path)
    # The limit is for llama.cpp's arithmetic. What int8 may add to that has its own test, in test_smollm.py.
    context = model.context(N_CTX, int8_prefill="off")
    bos = model.tokenize("")
    ours = []
    for chunk in chunks.tolist():
        context.truncate(0)
        ours.append(context.eval(bos + chunk[len(bos) :], all_logits=True)[N_CTX // 2 : -1])
    return np.concatenate(ours), theirs


@pytest.fixture(scope="module")
def peer(llama_cpp, pytestconfig):
    """This function gets llama.cpp's predictions for a file."""
    everything = pytestconfig.getoption("exhaustive")
    return native_logits if everything else functools.partial(llama_cpp_log_probabilities, llama_cpp)


@pytest.fixture(scope="module")
def original(llama_cpp, peer, family, smollm_gguf, tmp_path_factory):
    """`original(name)` returns an f32 model's file, its number of chunks, its imatrix and both runtimes' logits."""

    @functools.lru_cache(1)
    def measure(name):
        path, n_chunks = (smollm_gguf("f32"), 2) if name == "smollm" else (family(name)[0], 4)
        importance = llama_cpp_importance(llama_cpp, path, PROSE, tmp_path_factory.mktemp("imatrix") / "matrix.gguf")
        return path, n_chunks, importance, both_runtimes(peer, path, n_chunks)

    return measure


def test_logits_stay_as_close_as_llama_cpps(llama_cpp, peer, original, tmp_path, name, kind):
    source, n_chunks, importance, exact = original(name)
    # llama-quantize has no file type for some tensor types, so a single type is set for the layers' matrices by name.
    overrides = [] if kind in MIXES else ["--tensor-type", f"blk.*(attn|ffn|ssm_out)={kind}"]
    path = tmp_path / "quantized.gguf"
    llama_cpp_quantize(llama_cpp, source, path, "Q8_0" if overrides else kind, "--imatrix", importance, *overrides)
    assert not overrides or kind in {tensor.type for tensor in gguf_io.read(path).tensors.values()}
    ours, theirs = map(mean_kl, exact, both_runtimes(peer, path, n_chunks))
    path.unlink()
    print(f"{name} {kind}: mean KL {ours:.3e}, llama.cpp {theirs:.3e}, ratio {ours / theirs:.2f}")
    assert ours <= 1.2 * theirs
