"""The commands' flags, output and exit codes."""

import codecs
import json
import re

import pytest

import gguf_io
import sycl_backend
from syclama.files import MAX_TEXT_BYTES
from tests.support.models import PROSE, edited_copy, greedy
from tests.support.server import serving

PROMPT = "It was a café.\nThe next line — and\n\nthe last"
LONG_PROMPT = PROSE.read_text(encoding="utf-8")[:4000]


@pytest.fixture
def run(cli, tiny):
    """`syclama run`, greedy and short unless the arguments say otherwise."""
    return lambda *arguments: cli("run", "-m", tiny.path, "-n", 8, "--temp", 0, *arguments)


@pytest.fixture(scope="module")
def continuation(tiny):
    return tiny.tokenizer.decode(greedy(tiny.reference, tiny.tokenizer.encode(PROMPT).ids, 8))


def assert_one_line(outcome, status, fault):
    assert (outcome.status, outcome.out) == (status, "")
    assert re.fullmatch(f"error: .*({fault}).*\n", outcome.err)


def paths_that_ran(outcome):
    return re.findall(r"^attention (\w+): .* workspace \d.*\n  because \w", outcome.err, re.MULTILINE)


def test_run_writes_only_the_continuation_to_standard_output(run, tiny, continuation):
    status, out, err = run("-p", PROMPT)
    assert (status, out) == (0, continuation)
    speed = r"in [\d.]+ s, [\d.]+ tokens/s"
    count = len(tiny.tokenizer.encode(PROMPT))
    assert re.fullmatch(f"device: .+\n\nprompt: {count} tokens {speed}\ngeneration: 8 tokens {speed}\n", err)


@pytest.mark.parametrize(
    "flags",
    [
        "-ngl 99 -fa on",
        "--n-gpu-layers all --flash-attn -c 0",
        "--ctx-size 100 --cache-type-k F16 --cache-type-v f16 --ubatch-size 7 --batch-size 2700",
        "-ngl 0 -t -1",
        "-dev CPU -t 1",
        "--temp 5 --top-k 1",
        "--temp 5 --top-p 0",
        "--temp 5 --min-p 1",
    ],
)
def test_llama_cpps_flags_are_accepted(run, continuation, flags):
    assert run("-p", PROMPT, *flags.split())[:2] == (0, continuation)


def test_a_seed_repeats_a_run(run):
    first, again, other = (run("-p", PROMPT, "--temp", 1, "-s", seed).out for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("count", [0, 1])
def test_generating_next_to_nothing(run, continuation, count):
    status, out, err = run("-p", PROMPT, "-n", count)
    assert (status, bool(out)) == (0, bool(count)) and continuation.startswith(out)
    assert err.endswith(f"generation: {count} tokens\n")


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8], ids=["plain", "bom"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_prompt_files_from_any_editor(run, tmp_path, continuation, mark, newline):
    (tmp_path / "prompt.txt").write_bytes(mark + PROMPT.replace("\n", newline).encode())
    assert run("-f", tmp_path / "prompt.txt")[:2] == (0, continuation)


def test_run_reads_standard_input_as_it_would_a_file(run, pipe, continuation):
    pipe(codecs.BOM_UTF8 + PROMPT.replace("\n", "\r\n").encode())
    assert run()[:2] == (0, continuation)
    pipe(PROMPT.encode("cp1252"))
    assert_one_line(run(), 1, "standard input is not UTF-8")


def test_escapes_are_read_only_if_asked(run, continuation):
    typed = PROMPT.replace("\n", r"\n").replace("é", r"\xc3\xa9")
    assert run("-p", typed, "-e").out == continuation != run("-p", typed).out


def test_a_grammar_a_schema_or_a_stop_holds_the_text(run, tmp_path, continuation):
    (tmp_path / "grammar").write_bytes(codecs.BOM_UTF8 + b'root ::= "yes" end\r\nend ::= "!"\r\n')
    (tmp_path / "schema").write_bytes(codecs.BOM_UTF8 + b'{"enum":\r\n[12]}')
    for *flags, text in (
        ("--grammar", 'root ::= "no"', "no"),
        ("--grammar-file", tmp_path / "grammar", "yes!"),
        ("--json-schema", '{"const": true}', "true"),
        ("-jf", tmp_path / "schema", "12"),
        ("-r", stop := continuation.replace("\ufffd", "")[-1], continuation.partition(stop)[0]),
    ):
        assert run("-p", PROMPT, *flags)[:2] == (0, text)
    assert_one_line(run("-p", PROMPT, "--grammar", "root ::= ("), 1, "grammar")
    (tmp_path / "grammar").write_text("\n")
    assert_one_line(run("-p", PROMPT, "--grammar-file", tmp_path / "grammar"), 2, "grammar is empty")
    assert_one_line(run("-p", PROMPT, "-j", "{"), 2, "not JSON")
    assert_one_line(run("-p", PROMPT, "-j", "{}", "--grammar", "a"), 2, "not allowed with")


@pytest.mark.parametrize(
    ("contents", "fault"),
    [
        (PROMPT.encode("cp1252"), "is not UTF-8"),
        (PROMPT.encode("utf-16"), "is not UTF-8"),
        ("plain".encode("utf-16-le"), "holds NUL bytes"),
        ("é".encode() * (MAX_TEXT_BYTES // 2 + 1), "is longer than the limit of 16.0 MiB"),
    ],
    ids=["cp1252", "utf-16", "utf-16-unmarked", "huge"],
)
def test_prompt_files_that_are_not_text(run, tmp_path, contents, fault):
    (tmp_path / "prompt.txt").write_bytes(contents)
    assert_one_line(run("-f", tmp_path / "prompt.txt"), 1, f"prompt.txt {fault}")


def test_a_long_prompt_shows_progress_and_explains_its_paths(run):
    outcome = run("-p", LONG_PROMPT, "--attn", "chunked", "-b", 300, "--explain")
    assert re.search(r"^prompt of \d+ tokens: \d+%$", outcome.err, re.MULTILINE)
    assert paths_that_ran(outcome) == ["chunked", "split"]


def test_an_environment_variable_turns_onednn_off(run, monkeypatch):
    arguments = "-p", LONG_PROMPT, "-ub", 2700, "--attn", "onednn", "--explain"
    with_onednn = run(*arguments)
    monkeypatch.setenv("GGML_SYCL_FA_ONEDNN", "0")
    without = run(*arguments)
    assert (paths_that_ran(with_onednn), paths_that_ran(without)) == (["fused", "split"], ["tiled", "split"])
    assert "not fused: GGML_SYCL_FA_ONEDNN=0" in without.err
    assert without.out == with_onednn.out


def test_a_context_past_the_training_length_warns(run, continuation):
    status, out, err = run("-p", PROMPT, "-c", 131072)
    assert (status, out) == (0, continuation)
    assert err.startswith("warning: the context of 131072 tokens is longer than the 4096 that")


@pytest.mark.parametrize("limit", [(), ("-n", 100)], ids=["unlimited", "past-it"])
def test_without_a_context_size_generation_stops_at_the_training_length(cli, tiny, tmp_path, continuation, limit):
    length = len(tiny.tokenizer.encode(PROMPT)) + 8
    path = edited_copy(tiny.path, tmp_path / "short.gguf", {"llama.context_length": length})
    status, out, err = cli("run", "-m", path, "-p", PROMPT, "--temp", 0, *limit)
    assert (status, out) == (0, continuation)
    assert f"warning: generation stopped because the context of {length} tokens is full" in err


@pytest.fixture
def no_allocations(monkeypatch):
    monkeypatch.setattr(sycl_backend.Device, "allocate", lambda *_: pytest.fail("the work has started"))


@pytest.mark.usefixtures("no_allocations")
@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        (["-p", "</s>" * 99, "-c", 64], "the prompt has 100 tokens, and the context holds 64; raise -c"),
        (["-p", "</s>" * 4100], "tokens, and the context holds 4096; raise -c"),
        (["-p", PROMPT, "-c", 10**9], r"not enough memory: .* needs [\d.]+ GiB, and .* free; the largest contexts"),
        (["-p", LONG_PROMPT, "--attn", "fused", "--attn-workspace", 0.5], "fused cannot run: .* raise --attn-work"),
        (["-p", PROMPT, "-dev", "SYCL99"], "no device 'SYCL99'; this machine has SYCL0"),
        (["-p", "caf\udce9"], "not valid Unicode"),
        (["-f", "absent.txt"], "absent.txt: No such file"),
        (["-f", "."], "Is a directory|Permission denied"),
    ],
    ids=["long-prompt", "past-training", "memory", "budget", "device", "bytes", "missing-file", "folder"],
)
def test_errors_come_in_one_line_before_any_work(run, arguments, fault):
    assert_one_line(run(*arguments), 1, fault)


def test_an_empty_prompt_needs_a_bos_token(cli, run, tiny, tmp_path):
    assert "prompt: 1 tokens" in run("-p", "").err
    path = edited_copy(tiny.path, tmp_path / "no-bos.gguf", {"tokenizer.ggml.add_bos_token": False})
    assert_one_line(cli("run", "-m", path, "-p", ""), 1, "the prompt is empty")


@pytest.mark.parametrize(
    ("command", "fault"),
    [
        ("", "required: COMMAND"),
        ("fly", "invalid choice"),
        ("run -p text", "-m/--model -hf.* is required"),
        ("run -m a.gguf", "-p/--prompt -f/--file is required"),
        ("run -m a.gguf -p text -f text.txt", "not allowed with"),
        ("run -m a.gguf -p text --expl", "unrecognized arguments: --expl"),
        ("run -m a.gguf -p text --temp nan", "nan is not 0 or more"),
        ("run -m a.gguf -p text --top-p 1.5", "1.5 is not 0 to 1"),
        ("run -m a.gguf -p text -fa off", "every path is flash attention"),
        ("plan -m a.gguf -c 8k", "-c/--ctx-size: '8k' is not a whole number"),
        ("plan -m a.gguf -c -1", "-1 is not 0 or more"),
        ("plan -m a.gguf -ngl most", "'most' is not a whole number"),
        ("plan -m a.gguf --attn-workspace 1,5", "'1,5' is not a number"),
        ("plan -m a.gguf -ctk q4_k", "invalid choice"),
        ("convert folder", "required: -o"),
    ],
)
def test_bad_usage_exits_with_2(cli, pipe, command, fault):
    pipe(b"")
    assert_one_line(cli(*command.split()), 2, fault)


@pytest.mark.parametrize("command", ["run", "chat", "serve", "plan", "convert", "list", "pull", "rm", "devices"])
def test_help(cli, command):
    status, out, _ = cli(command, "--help")
    assert status == 0 and out.startswith(f"usage: syclama {command}")


@pytest.mark.usefixtures("no_allocations")
def test_plan_prints_the_figures_of_its_json_even_if_they_do_not_fit(cli, tiny):
    arguments = "plan", "-m", tiny.path, "-c", 10**9, "-ub", 2700, "-b", 300
    figures = json.loads(cli(*arguments, "--json").out)
    (status, table, _) = cli(*arguments)
    sizes = [int(size.replace(",", "")) for size in re.findall(r"^\D+([\d,]+) bytes", table, re.MULTILINE)]
    assert status == 1 and "batches of 300" in table
    assert sizes == [figures[f"{name}_bytes"] for name in ("weights", "kv", "workspace", "total")]


def test_every_key_and_origin_that_the_server_is_given_counts(tiny, tmp_path, monkeypatch):
    (tmp_path / "first").write_text("# The team's\nf,g\n")
    (tmp_path / "second").write_text("h\n")
    keys = "--api-key", 'a, b,"c,d",', "--api-key", "e"
    files = "--api-key-file", tmp_path / "first", "--api-key-file", tmp_path / "second"
    origins = "--cors-origins", "http://one.example", "--cors-origins", "http://two.example"

    def admits(server, key, **headers):
        return server.call("/v1/models", None, {"x-api-key": key, **headers})[0] == 200

    monkeypatch.setenv("LLAMA_API_KEY", "x,y")
    candidates = ["a", "b", "c,d", "e", "f,g", "h", "c", "f", "", "x", "y", "x,y"]
    with serving("-m", tiny.path, "-c", 256, *files, *origins, key=keys) as server:
        assert [key for key in candidates if admits(server, key)] == ["a", "b", "c,d", "e", "f,g", "h"]
        assert admits(server, "a", Origin="http://one.example") and admits(server, "a", Origin="http://two.example")
        assert "LLAMA_API_KEY is ignored" in server.log.read_text("utf-8")
    with serving("-m", tiny.path, "-c", 256, key=()) as server:
        assert [key for key in candidates if admits(server, key)] == ["x", "y"]


@pytest.mark.parametrize(
    ("keys", "fault"), [(",", "is empty"), (" ", "is empty"), ('""', "is empty"), ('"a', "stray"), ("a\nb", "stray")]
)
def test_keys_that_would_guard_nothing_are_refused(cli, monkeypatch, keys, fault):
    flags = "serve", "-m", "absent.gguf", "--port", 0
    assert_one_line(cli(*flags, "--api-key", keys), 1, f"--api-key.* {fault}")
    if keys.strip():
        monkeypatch.setenv("LLAMA_API_KEY", keys)
        assert_one_line(cli(*flags), 1, f"LLAMA_API_KEY.* {fault}")


def test_convert(cli, tiny, tmp_path):
    path = tmp_path / "converted.gguf"
    assert_one_line(cli("convert", tmp_path, "-o", path), 1, "config.json")
    status, out, err = cli("convert", tiny.path.parent, "-o", path, "--outtype", "Q4_0")
    assert (status, out) == (0, "") and f"wrote {path}" in err
    assert gguf_io.read(path).tensors["output.weight"].type == "q4_0"
