"""Command lines and variables that were meant for llama.cpp."""

import argparse
import re
import subprocess
from collections import deque

import pytest

from bench.speed import flags as bench_flags
from syclama import cli as commands
from syclama.cli import llama_cpp_flags
from syclama.cli.console import Parser

PROGRAMS = {"run": "completion", "chat": "cli", "serve": "server", "perplexity": "perplexity", "bench": "bench"}
FLAGS = r"-{1,2}[a-zA-Z][\w.-]*"


def parsed(line):
    command, *words = line.split()
    namespace = bench_flags.parse(words) if command == "bench" else commands._parse([command, *words])
    return {name: value for name, value in vars(namespace).items() if name != "usage_error"}


@pytest.mark.parametrize("command", PROGRAMS)
def test_the_table_has_every_flag_and_variable_of_llama_cpp(llama_cpp, command):
    page = subprocess.run([llama_cpp(f"llama-{PROGRAMS[command]}"), "--help"], capture_output=True, text=True).stdout
    # A value's name follows its flags after a single space.
    lines = re.findall(rf"^ {{0,2}}({FLAGS}(?:(?:, +| ){FLAGS})*)( [^ \n])?", page, re.MULTILINE)
    assert len(lines) > (30 if command == "bench" else 100)
    for spellings, value in lines:
        for flag in re.findall(FLAGS, spellings):
            assert (entry := llama_cpp_flags.entry_for(command, flag, ["any"])), flag
            assert bool(entry.values) == bool(value), flag
    variables = {entry.variable.replace("_NO_", "_") for entry in llama_cpp_flags.table() if entry.variable}
    assert {name.replace("_NO_", "_") for name in re.findall(r"env: (LLAMA_ARG_\w+)", page)} <= variables


def test_each_flag_that_works_is_some_commands_and_none_that_is_ours_is_turned_away():
    parsers = {name: Parser() for name in PROGRAMS.keys() - {"bench"}}
    for name, parser in parsers.items():
        commands.command_module(name).add_arguments(parser)
    ours = {flag for parser in parsers.values() for flag in parser._option_string_actions}
    for entry in llama_cpp_flags.table():
        if entry.verdict == "works" and entry.group.get("for") != "bench":
            becomes = entry.group.get("becomes")
            assert ours >= ({becomes.partition("=")[0]} if becomes else set(entry.flags)), entry.flags
    for name, parser in parsers.items():
        for flag in parser._option_string_actions:
            entry = llama_cpp_flags.entry_for(name, flag, deque(["7"]))
            assert not entry or entry.verdict == "works", flag


@pytest.mark.parametrize(
    ("theirs", "ours", "n_notices"),
    [
        ("run -m a --mlock --no-mmap --no-warmup -no-cnv -tb 4", "run -m a -lm none", 4),
        ("run -m a --ctx_size 9 --top_k -1 --color -np 1 -sm row -n -2", "run -m a -c 9 --top-k 0 -n -1", 3),
        ("run -ma -n8 -pHello -c=9 --temp=0", "run -m a -n 8 -p Hello -c 9 --temp 0", 0),
        ("run -m a -p --mlock", "run -m a --prompt=--mlock", 0),
        ("chat -m a -cnv -ot .ffn_.*_exps.=CPU --mirostat 0 -fa", "chat -m a -ot=.ffn_.*_exps.=CPU", 2),
        ("serve -m a --spec-type ngram-mod --spec-draft-n-max 3 -np -1", "serve -m a --spec-type ngram --draft 3", 1),
        ("perplexity -m a -f b -s 1 --kl-divergence q8_0", "perplexity -m a -f b --kl-divergence=q8_0", 1),
        ("bench -m a -mmp 0 -nkvo 0 -sm row -r 2 -fa 0,1", "bench -m a -lm none --repetitions 2 -fa off,on", 2),
    ],
)
def test_flags_work_or_get_a_notice(capsys, theirs, ours, n_notices):
    assert parsed(theirs) == parsed(ours)
    assert re.fullmatch(f"(note: -.* is ignored: .*\n){{{n_notices}}}", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("run -sys Hello", "use `syclama chat`"),
        ("run -cnv", "use `syclama chat`"),
        ("run --mirostat 2", "--top-k"),
        ("run --mlock=1", "takes no value"),
        ("run -tb", "expected a value"),
        ("run --ssl-key-file key", "see `syclama serve`"),
        ("serve --ssl-key-file key", "reverse proxy"),
        ("run --reasoning-budget 64", "use `syclama chat`"),
        ("run --context-shift", "raise -c"),
        ("chat --no-context-shift", "raise -c"),
        ("chat -no-cnv", "use `syclama run`"),
        ("chat --no-jinja", "--chat-template-file"),
        ("chat --reasoning-budget-message Enough", "leave it out"),
        ("serve --no-reasoning-preserve", "--chat-template-kwargs"),
        ("serve --no-cache-prompt", "cache_prompt"),
        ("serve --no-webui", "--api-key"),
        ("serve --no-slots", "--api-key"),
        ("serve --kv-unified-per-slot 512", "-c"),
        ("perplexity --hellaswag", "use `syclama perplexity -f"),
    ],
)
def test_flags_that_cannot_work_say_what_to_use(cli, line, remedy):
    command, *flags = line.split()
    status, out, err = cli(command, "-m", "a.gguf", *flags)
    assert (status, out, err.count("\n")) == (2, "", 1) and flags[0].partition("=")[0] in err and remedy in err


def test_variables_count_as_flags_and_the_command_line_goes_first(monkeypatch, capsys, cli):
    expected = [parsed(line) for line in ("serve -m a -c 9 --port 1 -cmoe", "run -hf b/c -c 7 -cmoe", "bench -m d")]
    for name, value in {
        "MODEL": "a",
        "CTX_SIZE": "9",
        "PORT": "1",
        "CPU_MOE": "On",
        "REPACK": "0",
        "MLOCK": "no",
    }.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    assert "LLAMA_ARG_MLOCK is 'no'" in cli("run").err
    monkeypatch.setenv("LLAMA_ARG_MLOCK", "false")
    assert [parsed(line) for line in ("serve", "run -hf b/c --ctx-size 7", "bench -m d")] == expected
    assert re.fullmatch("(note: LLAMA_ARG_REPACK is ignored: .*\n){2}", capsys.readouterr().err)
    monkeypatch.setenv("LLAMA_ARG_SSL_KEY_FILE", "key")
    assert isinstance(commands._parse(["run"]), argparse.Namespace)
    assert "LLAMA_ARG_SSL_KEY_FILE is not supported" in cli("serve").err


@pytest.mark.parametrize("name", ["CACHE_PROMPT", "WEBUI", "ENDPOINT_SLOTS", "JINJA"])
def test_a_variable_that_turns_off_what_stays_on_is_refused(monkeypatch, cli, name):
    monkeypatch.setenv(f"LLAMA_ARG_{name}", "0")
    status, _, err = cli("serve", "-m", "a.gguf", "--port", 0)
    assert status == 2 and f"LLAMA_ARG_{name} is not supported" in err


@pytest.mark.parametrize("command", ["chat", "serve"])
def test_the_reasoning_budget_comes_from_its_flag_or_its_variable(monkeypatch, command):
    monkeypatch.setenv("LLAMA_ARG_THINK_BUDGET", "64")
    assert parsed(f"{command} -m a")["reasoning_budget"] == 64
    for budget in (-1, 0, 9):
        assert parsed(f"{command} -m a --reasoning-budget {budget}")["reasoning_budget"] == budget
    assert "reasoning_budget" not in parsed("run -m a")


@pytest.mark.parametrize(
    "line",
    [
        "run -m a -m b",
        "plan -ma --model=b",
        "serve -hf a/b -hfr a/c",
        "run -hf a/b -hff c -hff d",
        "run -m a -hft secret -hft other",
        "run -m a -p One -p Two",
        "run -m a -f b -f c",
        "run -m a -md b -md c",
        "run -m a -hfd b/c -hfd b/d",
        "run -m a -dev SYCL0 -dev SYCL1",
        "run -m a --prompt-cache b --prompt-cache c",
        "run -m a --grammar b --grammar c",
        'run -m a -j {} -j {"const":1}',
        "chat -m a -p One -p Two",
        "chat -m a -f b -f c",
        "chat -m a -sys One -sys Two",
        "chat -m a -sysf b -sysf c",
        "perplexity -m a -f b -f c",
        "perplexity -m a -f b --kl-divergence q8_0 --kl-divergence q4_0",
    ],
)
def test_a_repeated_flag_that_would_lose_an_input_is_an_error(monkeypatch, capsys, line):
    monkeypatch.setenv("HF_TOKEN", "")  # This undoes what -hft sets.
    with pytest.raises(SystemExit, match="2"):
        parsed(line)
    err = capsys.readouterr().err
    assert "given twice" in err and err.count("\n") == 1 and "secret" not in err


def test_a_repeated_setting_takes_its_last_value_and_the_same_input_may_come_twice():
    assert parsed("run -m a -c 8 --temp 1 -m a -c 9 --temp 0") == parsed("run -m a -c 9 --temp 0")


def test_flags_that_print_and_exit(cli):
    assert re.fullmatch(r"syclama \d\S+\n", cli("--version").out) and cli("chat", "--version") == cli("--version")
    assert cli("serve", "--list-devices") == cli("devices") and cli("run", "-cl") == cli("list")
