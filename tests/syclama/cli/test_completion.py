"""`syclama completion`."""

import shutil
import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("bash"), reason="it needs bash")
def test_bash_completes_commands_flags_choices_and_files(cli, tmp_path):
    script = cli("completion", "Bash").out
    (tmp_path / "my model.gguf").touch()
    (tmp_path / "my models").mkdir()

    def offered(line):
        call = f"""COMP_WORDS=(syclama {line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _shtab_syclama; printf '%s\\n' "${{COMPREPLY[@]}}" """
        result = subprocess.run(["bash"], input=script + call, cwd=tmp_path, capture_output=True, text=True, check=True)
        return sorted(result.stdout.splitlines())

    assert offered("p") == ["perplexity", "plan", "pull"]
    assert offered("serve --cors") == ["--cors-origins"]
    assert offered("run -c 512 -ctk kv") == ["kv2", "kv3", "kv4"]
    assert offered("chat -m my") == offered("run -f my") == ["my model.gguf", "my models"]
    assert offered("convert my") == ["my models"]


def test_the_other_shells_get_llama_cpps_flags_in_their_own_syntax(cli):
    fish = cli("completion", "fish").out
    assert "-o ctk -l cache-type-k" in fish and "-o m -l model" in fish
    assert r":OWNER/MODEL[\:QUANT]:" in cli("completion", "zsh").out
    assert cli("completion", "dash").status == 2
