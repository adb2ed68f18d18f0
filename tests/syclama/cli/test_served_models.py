"""How `syclama serve` finds several models, and the flags of each."""

import pytest

from syclama.cli import serve
from syclama.cli.presets import UNSET, PresetReader
from syclama.pool import ModelFiles, models_in


def test_a_folder_has_files_and_folders_with_parts_projectors_and_drafters(tmp_path):
    names = ["a.gguf", "mmproj-a.gguf", "notes.txt", "b-00001-of-00002.gguf", "b-00002-of-00002.gguf", "empty/x.txt"]
    names += ["c/m-00001-of-00002.gguf", "c/m-00002-of-00002.gguf", "c/mmproj-F16.gguf", "c/mtp-m.gguf"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert models_in(tmp_path) == {
        "a": ModelFiles(tmp_path / "a.gguf"),
        "b": ModelFiles(tmp_path / "b-00001-of-00002.gguf"),
        "c": ModelFiles(
            *(tmp_path / "c" / name for name in ("m-00001-of-00002.gguf", "mmproj-F16.gguf", "mtp-m.gguf"))
        ),
    }


def test_a_preset_takes_flags_short_forms_variables_and_switches(tmp_path, capsys):
    lines = ["version = 1", "[*]", "cpu-moe = on", "[ owner/m:Q8_0 ] ; note", "c=4096 # note", "n-gpu-layers = 12"]
    lines += ["LLAMA_ARG_CACHE_RAM = 0", "cpu-moe = false", "mmap = 0", "sleep-idle-seconds = -1", "mlock = true"]
    lines += ["model-draft = my drafts/d.gguf", "load-on-startup = true", "temp = 0.5"]
    path = tmp_path / "models.ini"
    path.write_text("\r".join(lines), encoding="utf-8-sig")
    presets = PresetReader(serve.add_arguments, ()).read(path)
    assert {name: preset.values for name, preset in presets.items()} == {
        "*": {"cpu_moe": True},
        "owner/m:Q8_0": {
            "n_ctx": 4096,
            "n_gpu_layers": 12,
            "cache_ram": 0,
            "cpu_moe": UNSET,
            "load_mode": "none",
            "sleep_idle_seconds": -1,
            "model_draft": "my drafts/d.gguf",
            "load_on_startup": True,
            "temperature": 0.5,
        },
    }
    assert f"note: {path}:11: --mlock is ignored" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("preset", "flags", "message"),
    [
        ("[a]\nctx-sise = 9", [], "models.ini:2: there is no setting ctx-sise"),
        ("[a]\n\nc = many", [], "models.ini:3: argument -c"),
        ("[a]\ncpu-moe = maybe", [], "models.ini:2: cpu-moe is 'maybe'"),
        ("[a]\nmirostat = 2", [], "models.ini:2: --mirostat"),
        ("[a]\napi-key = secret", [], "models.ini:2: --api-key applies to the whole server"),
        ("[a]\nhelp = 1", [], "models.ini:2: there is no setting help"),
        ("[a", [], "models.ini:1: this line is neither"),
        ("[c]\nc = 9", [], "models.ini:1: there is no model c"),
        ("", ["--prompt-cache", "one.bin"], "is a single file"),
        ("", ["--alias", "x"], "--alias belongs to one model"),
        ("", ["-m", "a.gguf"], "give one kind"),
        ("", ["--sleep-idle-seconds", 0], "must be above 0"),
    ],
)
def test_a_mistake_gets_one_line_at_the_start(cli, tmp_path, preset, flags, message):
    for name in ("a.gguf", "b.gguf"):
        (tmp_path / name).touch()
    path = tmp_path / "models.ini"
    path.write_text(preset)
    status, _, err = cli("serve", "--port", 0, "--models-dir", tmp_path, "--models-preset", path, *flags)
    assert status and err.count("\n") == 1 and message in err
