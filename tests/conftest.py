"""Models and oracles that the whole test session shares."""

import functools
import gc
import os
import shutil
from pathlib import Path

import pytest

import gguf_io
import host_os
from sycl_backend import Backend, default_backend
from sycl_backend.backend import use_backend
from sycl_backend.compiler import Compiler
from tests.support.building import QuickCompiler
from tests.support.families import save_family
from tests.support.models import SMOLLM, SMOLLM_FILES, save_tiny_llama


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="cross every format, model and path, not a sample")


def pytest_configure(config):
    # Two workers share the cores, and the oracles' threads would spin against each other.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("SYCLAMA_ARC_DRIVER", str(host_os.cache_folder() / "arc-driver"))
    compiler = Compiler if config.getoption("exhaustive") else QuickCompiler
    use_backend(Backend(compiler(config.cache.mkdir("kernels"))))


def pytest_collection_finish():
    # Every full collection would walk the million objects that PyTorch and transformers import.
    gc.freeze()


@pytest.fixture(scope="session")
def kernel_folder(pytestconfig):
    return pytestconfig.cache.mkdir("kernels")


@pytest.fixture
def optimized(kernel_folder):
    """Kernels are built as they are for users."""
    usual = default_backend()
    use_backend(Backend(Compiler(kernel_folder)))
    yield
    use_backend(usual)


@pytest.fixture(scope="session")
def smollm_folder():
    """SmolLM2-135M-Instruct as Hugging Face publishes it."""
    from huggingface_hub import hf_hub_download

    # By name, since not every mirror of the hub lists a repository's files.
    paths = [hf_hub_download(SMOLLM, name) for name in SMOLLM_FILES]
    return Path(paths[0]).parent


@pytest.fixture(scope="session")
def smollm_gguf(smollm_folder, tmp_path_factory):
    """A function from an output type to SmolLM2 converted to it."""
    folder = tmp_path_factory.mktemp("smollm")

    @functools.cache
    def converted(outtype):
        path = folder / f"smollm-{outtype}.gguf"
        gguf_io.convert(smollm_folder, path, outtype)
        return path

    yield converted
    # pytest keeps the folders of recent runs, and these files are large.
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def program():
    """A function from the name of a program to its path. Without it a test is skipped, or fails in CI."""

    def find(name):
        if path := shutil.which(name):
            return Path(path)
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{name} is not on PATH")

    return find


@pytest.fixture(scope="session")
def llama_cpp(program):
    return program


@pytest.fixture(autouse=True)
def no_remembered_trials(monkeypatch, tmp_path):
    monkeypatch.setattr("host_os.cache_folder", lambda: tmp_path)


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A function from a name in `FAMILIES` to that small model: its GGUF file in f32, and its `transformers` twin."""
    root = tmp_path_factory.mktemp("families")

    @functools.cache
    def make(name):
        folder = root / name.replace("phi3", "phi")  # llama.cpp expects Phi 3's own tokens of a model of that name
        model = save_family(folder, name)
        gguf_io.convert(folder, root / f"{name}.gguf", "f32")
        return root / f"{name}.gguf", model

    yield make
    shutil.rmtree(root, ignore_errors=True)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A function from `LlamaConfig` overrides to a small random model: its GGUF file and its `transformers` twin."""

    def make(outtype="f32", **overrides):
        folder = tmp_path_factory.mktemp("tiny-llama")
        model = save_tiny_llama(folder, **overrides)
        path = folder / f"tiny-{outtype}.gguf"
        gguf_io.convert(folder, path, outtype)
        return path, model

    return make
