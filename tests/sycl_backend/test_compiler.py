"""Built kernels are kept on disk."""

import os

import numpy as np
import pytest

from sycl_backend import Backend, CommandGraph, ExecutableGraph, Kernel, open_device, read_cl
from sycl_backend.compiler import Compiler
from sycl_backend.disk_cache import DiskCache
from sycl_backend.opencl_commands import OpenClCommands


@pytest.fixture
def builds(monkeypatch):
    """Return a list that grows by one item for each program that is compiled."""
    compiled = []
    real_compile = OpenClCommands.compile

    def counting_compile(*arguments):
        compiled.append(arguments)
        return real_compile(*arguments)

    monkeypatch.setattr(OpenClCommands, "compile", counting_compile)
    return compiled


def run(folder, number=7, text=None, **hardware):
    """Run a kernel that stores `number`, as a new process with the kernel cache `folder` would."""
    cpu = open_device("cpu")
    device = Backend(Compiler(folder)).create_device(cpu.handle, cpu.facts.with_hardware(**hardware))
    kernel = Kernel("put", text or f"TASK void put(int task, global int *out) {{ *out = {number}; }}\n")
    out = device.upload(np.zeros(1, np.int32))
    graph = CommandGraph(device.facts)
    graph.launch(kernel, 1, out=out)
    ExecutableGraph(device, graph).run()
    assert device.read(out, 1, np.int32) == number


def test_a_kernel_is_built_once_for_its_source_device_and_runtime(builds, tmp_path, monkeypatch):
    for _ in range(2):
        run(tmp_path)
        run(tmp_path, 8)
        run(tmp_path, driver="newer")
        run(tmp_path, name="another")
        with monkeypatch.context() as steered:
            steered.setenv("CL_CONFIG_USE_VECTORIZER", "true")
            run(tmp_path)
        assert len(builds) == len(list(tmp_path.iterdir())) == 5


def test_neither_comments_nor_the_files_place_cause_a_rebuild(builds, tmp_path):
    texts = {
        "bare": "TASK void put(int task, global int *out) {\n*out = 7;\n}\n",
        "commented": "// One.\n\n// Two.\nTASK void put(int task, global int *out) {\n    *out = 7;  // Three.\n}\n",
    }
    for name, text in texts.items():
        (tmp_path / f"{name}.cl").write_text(text)
        run(tmp_path / "kernels", text=read_cl(str(tmp_path / "module.py"), name))
    assert len(builds) == 1


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "another's", "refused"])
def test_a_damaged_binary_is_built_again(builds, tmp_path, damage):
    run(tmp_path / "other", 8)
    run(tmp_path / "own")
    (other,) = (tmp_path / "other").iterdir()
    (own,) = (tmp_path / "own").iterdir()
    whole = own.read_bytes()
    flipped = whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]
    own.write_bytes({"cut": whole[:-1], "flipped": flipped, "another's": other.read_bytes()}.get(damage, b""))
    if damage == "refused":
        DiskCache(own.parent, 1 << 30).put(own.name, b"no program")
    run(own.parent)
    run(own.parent)
    assert len(builds) == 3


def test_kernels_run_without_a_folder_to_keep_them_in(tmp_path):
    (tmp_path / "file").touch()
    run(tmp_path / "file" / "kernels")


def test_the_files_that_were_used_longest_ago_leave_first(tmp_path):
    cache = DiskCache(tmp_path, 3200)
    for age, key in enumerate("abc"):
        cache.put(key, bytes(1000))
        os.utime(tmp_path / key, (age, age))
    cache.get("a")
    cache.put("d", bytes(1000))
    assert sorted(os.listdir(tmp_path)) == ["a", "c", "d"]
