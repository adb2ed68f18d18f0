"""Built kernels are kept on disk."""

import os

import numpy as np
import pytest

from sycl_backend import Backend, CommandGraph, ExecutableGraph, Kernel, open_device
from sycl_backend.compiler import Compiler
from sycl_backend.disk_cache import DiskCache
from sycl_backend.opencl_commands import OpenClCommands


@pytest.fixture
def builds(monkeypatch):
    made, compile = [], OpenClCommands.compile
    monkeypatch.setattr(OpenClCommands, "compile", lambda *given: made.append(given) or compile(*given))
    return made


def run(folder, number=7, **changes):
    """As a new process would."""
    cpu = open_device("cpu")
    device = Backend(Compiler(folder)).create_device(cpu.handle, cpu.facts.with_hardware(**changes))
    graph, out = CommandGraph(device.facts), device.upload(np.zeros(1, np.int32))
    graph.launch(Kernel("put", f"TASK void put(int task, global int *out) {{ *out = {number}; }}\n"), 1, out=out)
    ExecutableGraph(device, graph).run()
    assert device.read(out, 1, np.int32) == number


def test_a_kernel_is_built_once_for_its_source_device_and_runtime(builds, tmp_path, monkeypatch):
    for _ in range(2):
        run(tmp_path), run(tmp_path, 8), run(tmp_path, driver="newer"), run(tmp_path, name="another")
        with monkeypatch.context() as steered:
            steered.setenv("CL_CONFIG_USE_VECTORIZER", "true")
            run(tmp_path)
        assert len(builds) == len(list(tmp_path.iterdir())) == 5


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "another's", "refused"])
def test_a_damaged_binary_is_built_again(builds, tmp_path, damage):
    run(tmp_path / "other", 8), run(tmp_path / "own")
    (other,), (own,) = (list((tmp_path / name).iterdir()) for name in ("other", "own"))
    whole = own.read_bytes()
    flipped = whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]
    own.write_bytes({"cut": whole[:-1], "flipped": flipped, "another's": other.read_bytes()}.get(damage, b""))
    if damage == "refused":
        DiskCache(own.parent, 1 << 30).put(own.name, b"no program")
    run(own.parent), run(own.parent)
    assert len(builds) == 3


def test_kernels_run_without_a_folder_to_keep_them_in(tmp_path):
    (tmp_path / "file").touch()
    run(tmp_path / "file" / "kernels")


def test_the_files_that_were_used_longest_ago_leave_first(tmp_path):
    cache = DiskCache(tmp_path, 3200)
    for age, key in enumerate("abc"):
        cache.put(key, bytes(1000))
        os.utime(tmp_path / key, (age, age))
    cache.get("a"), cache.put("d", bytes(1000))
    assert sorted(os.listdir(tmp_path)) == ["a", "c", "d"]
