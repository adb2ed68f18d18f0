"""An installed copy runs the main job. It borrows this environment's dependencies, which take minutes to install."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest

from tests.support.models import PROSE, SMOLLM

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("sycl_backend", "dequant", "graphs", "gguf_io", "syclama")
COMMAND = f"run -hf {SMOLLM} -f long-prompt.txt -c 8192 -ctk q8_0 -ctv q8_0 -n 64"
DEVICE_VARIABLE = re.compile(r"SYCL|OPENCL|ONEAPI|DNNL|^O?CL_|^LD_LIBRARY_PATH$")


@pytest.fixture(scope="module")
def user_cache(tmp_path_factory):
    """Empty at first, so that one run converts the model and the next finds it."""
    folder = tmp_path_factory.mktemp("cache")
    yield folder
    shutil.rmtree(folder)


def checked(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def wheel(folder):
    checked(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_from_anywhere(source, tmp_path, user_cache):
    installed, elsewhere = tmp_path / "installed", tmp_path / "elsewhere"
    checked(sys.executable, "-m", "pip", "install", "--no-deps", "--target", installed, source(tmp_path))
    elsewhere.mkdir()
    # It stops inside a sentence, so that the first token sampled is not the end of the text.
    prompt = PROSE.read_text(encoding="utf-8")[:6000].rpartition(" the ")[0] + " the"
    (elsewhere / "long-prompt.txt").write_text(prompt, encoding="utf-8")
    environment = {name: value for name, value in os.environ.items() if not DEVICE_VARIABLE.search(name)} | {
        "PYTHONPATH": str(installed),
        "PYTHONVERBOSE": "1",  # names each file that is imported
        "XDG_CACHE_HOME": str(user_cache),
        "HF_HOME": huggingface_hub.constants.HF_HOME,
    }

    result = checked(installed / "bin" / "syclama", *COMMAND.split(), cwd=elsewhere, env=environment)

    assert re.match(r"\W*\w", result.stdout)
    assert int(re.search(r"^prompt: (\d+) tokens", result.stderr, re.MULTILINE)[1]) > 1024
    assert 1 <= int(re.search(r"^generation: (\d+) tokens", result.stderr, re.MULTILINE)[1]) <= 64
    assert len(list(user_cache.rglob("*.gguf"))) == 1
    for package in PACKAGES:
        assert f"{installed / package}/__init__.py" in result.stderr
        assert not re.search(rf"{re.escape(str(ROOT / package))}/\S+\.py", result.stderr)
