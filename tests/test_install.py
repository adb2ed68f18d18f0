"""An installed copy runs the main job with the declared dependencies alone."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import huggingface_hub.constants
import pytest
from packaging.requirements import Requirement

from tests.support.models import PROSE, SMOLLM

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("host_os", "sycl_backend", "dequant", "graphs", "gguf_io", "syclama")
COMMAND = f"run -hf {SMOLLM} -f long-prompt.txt -c 8192 -ctk q8_0 -ctv q8_0 -n 64"
CHAT = f"""import syclama
print(syclama.LLM({SMOLLM!r}).chat("Is snow white?", schema={{"type": "boolean"}}, temperature=0).text)"""
DEVICE_VARIABLE = re.compile(r"SYCL|OPENCL|ONEAPI|DNNL|^O?CL_|^LD_LIBRARY_PATH$")


@pytest.fixture(scope="module")
def user_cache(tmp_path_factory):
    """The folder is empty at first, so that one run converts the model and the next finds it."""
    folder = tmp_path_factory.mktemp("cache")
    yield folder
    shutil.rmtree(folder)


def checked(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def needed(requirements, extras=frozenset(), seen=None):
    seen = {} if seen is None else seen
    for requirement in map(Requirement, requirements):
        applies = not requirement.marker or any(requirement.marker.evaluate({"extra": e}) for e in {"", *extras})
        if applies and (key := (requirement.name, *requirement.extras)) not in seen:
            seen[key] = metadata.distribution(requirement.name)
            needed(seen[key].requires or (), requirement.extras, seen)
    return seen.values()


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Return the Python of a new environment. It links to this one's dependencies, which take minutes to install."""
    prefix = tmp_path_factory.mktemp("environment")
    packages = Path(sysconfig.get_path("purelib"))
    venv.create(prefix, symlinks=True)
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    names = {file if file.parts[0] == ".." else file.parts[0] for each in needed(declared) for file in each.files}
    for original in {Path(os.path.normpath(packages / name)) for name in names}:
        link = prefix / original.relative_to(sys.prefix)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(original)
    assert subprocess.run([prefix / "bin/python", "-I", "-c", "import pytest"], capture_output=True).returncode
    return prefix / "bin/python"


def wheel(folder):
    checked(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_from_anywhere(source, python, tmp_path, user_cache):
    installed = tmp_path / "installed"
    elsewhere = tmp_path / "elsewhere"
    checked(sys.executable, "-m", "pip", "install", "--no-deps", "--target", installed, source(tmp_path))
    elsewhere.mkdir()
    # It stops inside a sentence, so that the first token sampled is not the end of the text.
    prompt = PROSE.read_text(encoding="utf-8")[:6000].rpartition(" the ")[0] + " the"
    (elsewhere / "long-prompt.txt").write_text(prompt, encoding="utf-8")
    environment = {name: value for name, value in os.environ.items() if not DEVICE_VARIABLE.search(name)} | {
        "PYTHONPATH": str(installed),
        "PYTHONVERBOSE": "1",  # Python then names each file that it imports.
        "XDG_CACHE_HOME": str(user_cache),
        "HF_HOME": huggingface_hub.constants.HF_HOME,
    }

    result = checked(python, installed / "bin" / "syclama", *COMMAND.split(), cwd=elsewhere, env=environment)

    assert re.match(r"\W*\w", result.stdout)
    assert int(re.search(r"^prompt: (\d+) tokens", result.stderr, re.MULTILINE)[1]) > 1024
    assert 1 <= int(re.search(r"^generation: (\d+) tokens", result.stderr, re.MULTILINE)[1]) <= 64
    assert len(list(user_cache.rglob("*.gguf"))) == 1
    assert all((installed / "syclama" / name).exists() for name in ("py.typed", "server/page/page.js"))
    (distribution,) = metadata.distributions(path=[str(installed)])
    assert checked(
        python, "-c", "import syclama; print(syclama.__version__)", env=environment, cwd=elsewhere
    ).stdout == (f"{distribution.version}\n")
    answer = checked(python, "-c", CHAT, cwd=elsewhere, env=environment).stdout
    assert json.loads(answer) in (True, False)
    for package in PACKAGES:
        assert f"{installed / package}/__init__.py" in result.stderr
        assert not re.search(rf"{re.escape(str(ROOT / package))}/\S+\.py", result.stderr)
