"""Provides a mock of the Hugging Face hub on loopback, empty caches, and files for the hub to serve."""

import threading

import huggingface_hub.constants
import numpy as np
import pytest

from gguf_io import LazyTensor, write
from tests.support.hub import MockHub
from tests.support.models import save_tiny_llama


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = MockHub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "huggingface"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("LLAMA_CACHE", raising=False)
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Map the name of each file of a tiny safetensors checkpoint to its bytes."""
    folder = tmp_path_factory.mktemp("checkpoint")
    save_tiny_llama(folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def model(tiny_llama):
    """Return the bytes of a tiny GGUF model."""
    return tiny_llama("q4_0")[0].read_bytes()


@pytest.fixture
def parts(tmp_path):
    """Map the name of each part of a split model to its bytes."""
    files = {}
    for index in range(3):
        keys = {"general.architecture": "llama", "split.no": index, "split.count": 3, "split.tensors.count": 3}
        write(tmp_path / "part", keys, [LazyTensor(f"t{index}", "f32", (8,), lambda: np.zeros(8, np.float32))])
        files[f"Q8_0/m-Q8_0-0000{index + 1}-of-00003.gguf"] = (tmp_path / "part").read_bytes()
    return files
