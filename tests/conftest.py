"""Settings and fixtures for all tests: the kernel compiler, test models, and the external programs to compare with."""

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
from tests.support.vision import make_vision_model

# These start first. At the end, one of them would keep a worker busy while the other has nothing left to do.
LONGEST_TESTS = ("tests/graphs/test_gpu_compiler.py", "tests/syclama/ranks/", "tests/test_install.py")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="cross every format, model and path, not a sample")


def pytest_configure(config):
    # Two workers share the cores, so the threads of PyTorch and BLAS would spin against each other.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("SYCLAMA_ARC_DRIVER", str(host_os.cache_folder() / "arc-driver"))
    compiler = Compiler if config.getoption("exhaustive") else QuickCompiler
    use_backend(Backend(compiler(config.cache.mkdir("kernels"))))


def _is_in_the_sample(item):
    """Say whether a test runs without --exhaustive. Its mark's `unless` lists the parameters with which it does."""
    mark = item.get_closest_marker("exhaustive")
    if not mark:
        return True
    sample = mark.kwargs.get("unless")
    return bool(sample) and all(item.callspec.params[name] in values for name, values in sample.items())


def pytest_collection_modifyitems(config, items):
    for item in items:
        if not config.getoption("exhaustive") and not _is_in_the_sample(item):
            item.add_marker(pytest.mark.skip(reason="it needs --exhaustive"))
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST_TESTS))


def pytest_collection_finish():
    # Otherwise every full garbage collection would walk the million objects that PyTorch and transformers import.
    gc.freeze()


@pytest.fixture(scope="session")
def kernel_folder(pytestconfig):
    """The folder of compiled kernels, which is kept between test runs."""
    return pytestconfig.cache.mkdir("kernels")


@pytest.fixture
def optimized(kernel_folder):
    """Build kernels with full optimization during this test, as they are built for users."""
    usual = default_backend()
    use_backend(Backend(Compiler(kernel_folder)))
    yield
    use_backend(usual)


@pytest.fixture(scope="session")
def smollm_folder():
    """The folder of SmolLM2-135M-Instruct, as Hugging Face publishes it."""
    from huggingface_hub import hf_hub_download

    # The files are fetched by name, because not every mirror of the hub lists a repository's files.
    paths = [hf_hub_download(SMOLLM, name) for name in SMOLLM_FILES]
    return Path(paths[0]).parent


@pytest.fixture(scope="session")
def smollm_gguf(smollm_folder, tmp_path_factory):
    """`smollm_gguf(outtype)` returns the path of SmolLM2, converted to that type."""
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
    """`program(name)` returns a program's path. If it is missing, the test is skipped, or fails in CI."""

    def find(name):
        if path := shutil.which(name):
            return Path(path)
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{name} is not on PATH")

    return find


@pytest.fixture(scope="session")
def llama_cpp(program):
    """This is `program`, under the name that tests use to find llama.cpp's tools."""
    return program


@pytest.fixture(autouse=True)
def empty_cache_folder(monkeypatch, tmp_path):
    """Give each test its own cache folder, so that it sees no tuning results from other tests or from the user."""
    monkeypatch.setattr("host_os.cache_folder", lambda: tmp_path)


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """`family(name)` returns a small random model from `FAMILIES`: its f32 GGUF file and its `transformers` model."""
    root = tmp_path_factory.mktemp("families")

    @functools.cache
    def make(name):
        # The folder's name becomes the model's, and llama.cpp expects Phi 3's special tokens in a model named "phi3".
        folder = root / name.replace("phi3", "phi")
        reference = save_family(folder, name)
        path = root / f"{name}.gguf"
        gguf_io.convert(folder, path, "f32")
        return path, reference

    yield make
    shutil.rmtree(root, ignore_errors=True)


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """`vision_model(name)` returns a small random model from `VISION_FAMILIES`, with its f32 files."""
    root = tmp_path_factory.mktemp("vision")
    yield functools.cache(lambda name: make_vision_model(root / name, name))
    shutil.rmtree(root, ignore_errors=True)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """`tiny_llama(outtype, **config)` returns a small random Llama: its GGUF file and its `transformers` model."""

    def make(outtype="f32", **overrides):
        folder = tmp_path_factory.mktemp("tiny-llama")
        reference = save_tiny_llama(folder, **overrides)
        path = folder / f"tiny-{outtype}.gguf"
        gguf_io.convert(folder, path, outtype)
        return path, reference

    return make
