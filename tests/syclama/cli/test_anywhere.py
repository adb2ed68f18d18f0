"""What a process must do alike on Linux and on Windows."""

import os
import shutil
import subprocess
import sys
import threading

import pytest

import host_os
from tests.support.models import TEMPLATE

SYCLAMA = [sys.executable, "-m", "syclama"]
WORDS = "café дом 模型"


def test_pipes_and_paths_carry_any_alphabet(tiny, tmp_path):
    model = shutil.copy(tiny.path, tmp_path / f"{WORDS}.gguf")
    flags = "-m", model, "--chat-template-file", TEMPLATE, "--prompt-cache", tmp_path / WORDS
    command = [*SYCLAMA, "chat", *flags, "--grammar", f'root ::= "{WORDS}"']
    result = subprocess.run(command, input=f"{WORDS}\r\n".encode(), capture_output=True, timeout=300)
    assert (result.returncode, result.stdout.decode()) == (0, f"{WORDS}\n") and WORDS in result.stderr.decode()
    (context := tiny.model.context()).restore(tmp_path / WORDS)
    assert tiny.model.detokenize(context.tokens).startswith(f"user\n{WORDS}</s>")


def test_a_closed_pipe_ends_a_run_quietly(tiny):
    command = [*SYCLAMA, "run", "-m", tiny.path, "-p", "It was", "--temp", "0"]
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, timeout=300)
    os.close(writer)
    assert result.returncode == 141 and result.stderr.startswith("device: ") and result.stderr.count("\n") == 1


def test_a_lock_has_one_holder_at_a_time(tmp_path):
    def enter():
        with host_os.file_lock(tmp_path / "lock"):
            entered.set()

    entered = threading.Event()
    with host_os.file_lock(tmp_path / "lock"):
        threading.Thread(target=enter).start()
        assert not entered.wait(0.3)
    assert entered.wait(60)


def test_the_machine_is_described():
    assert 1 <= host_os.usable_cores() <= os.cpu_count() and "sse2" in host_os.cpu_flags()
    assert 100 << 20 < host_os.available_memory() < 1 << 46


def test_ranks_say_that_they_need_linux(cli, tiny, monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setattr("syclama.placement.HAS_RANKS", False)
    assert "several ranks need Linux" in cli("run", "-m", tiny.path, "-p", "It", "--ranks", 2).err


@pytest.mark.skipif(sys.platform != "win32", reason="test_process.py and test_chat.py do this on a terminal")
@pytest.mark.parametrize("command", ["run", "chat"])
def test_ctrl_c_on_a_console(tiny, command):
    """The program has a console of its own, and presses Ctrl-C there once the answer has begun."""
    program = """import ctypes, os, signal, sys
from syclama.cli import chat, main, run
def write(text, pressed=[]):
    if not pressed:
        pressed.append(os.kill(0, signal.CTRL_C_EVENT))
ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
run.write = chat.write = write
sys.exit(main(sys.argv[1:]))"""
    flags = ["-m", tiny.path, "-p", "It", "--ignore-eos", "-c", "99999", "-n", "99000"]
    flags += ["-st", "--chat-template-file", TEMPLATE] * (command == "chat")
    options = {"input": b"", "capture_output": True, "timeout": 120, "creationflags": subprocess.CREATE_NO_WINDOW}
    result = subprocess.run([sys.executable, "-c", program, command, *flags], **options)
    assert b"device: " in result.stderr and b"Traceback" not in result.stderr and b"99000" not in result.stderr
    assert (b"generation: " in result.stderr) == (command == "chat")
