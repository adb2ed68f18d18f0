"""What goes wrong inside one process: files that change, threads, NaN, huge prompts, containers and closed streams."""

import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gguf_io
import host_os
import syclama
from bench.ops import reference
from dequant import CACHE_FORMATS, FORMATS
from graphs.tuning import blocks
from syclama.sampling import Sampler
from syclama.tokenizer import Tokenizer
from syclama.weights.source import MatrixSource
from tests.support.models import TEMPLATE, edited_copy, random_tokens, transformers_logits, worst_nmse

Q, K, V = (np.random.default_rng(seed).standard_normal((40, 2, 64), np.float32) for seed in range(3))


@pytest.fixture
def own_copy(tiny, tmp_path):
    return shutil.copy(tiny.path, tmp_path / "model.gguf")


@pytest.mark.parametrize("how", ["in place", "keeping its time", "by renaming"])
def test_a_prompt_cache_is_never_saved_for_weights_that_were_not_loaded(own_copy, tmp_path, how):
    context = syclama.load(own_copy).context(64)
    status = own_copy.stat()
    cache = tmp_path / "cache"
    context.eval([1, 2, 3])
    other = bytearray(own_copy.read_bytes())
    other[-4000] ^= 1
    if how == "by renaming":
        own_copy.unlink()
        own_copy.write_bytes(other)
        context.save(cache)
        with pytest.raises(syclama.Error, match="another model"):
            syclama.load(own_copy).context(64).restore(cache)
        return
    own_copy.write_bytes(other)
    if how == "keeping its time":
        os.utime(own_copy, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(syclama.Error, match="has changed since it was opened"):
        context.save(cache)
    assert not cache.exists()


def test_a_file_that_is_cut_short_is_an_error_and_no_crash(own_copy, tiny, tmp_path, monkeypatch):
    loaded = syclama.load(own_copy)
    pieces = MatrixSource.read_chunks
    monkeypatch.setattr(MatrixSource, "read_chunks", lambda *given: os.truncate(own_copy, 100) or pieces(*given))
    with pytest.raises(syclama.Error, match="cut short"):
        syclama.load(own_copy)
    context = loaded.context(64)
    tokens = loaded.tokenize("It was")
    assert worst_nmse(context.eval(tokens), transformers_logits(tiny.reference, tokens)[-1]) < 5e-5
    with pytest.raises(syclama.Error, match="cut short"):
        context.save(tmp_path / "cache")


def in_threads(action, count=4):
    start = threading.Barrier(count)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(lambda number: (start.wait(), action(number))[1], range(count)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("kernels", ["cpu", "gpu-plain"])
def test_threads_with_a_context_each(tiny, monkeypatch, kernels):
    monkeypatch.setenv("SYCLAMA_KERNELS", kernels)
    model = syclama.load(tiny.path, "cpu")
    count = 60 if kernels == "cpu" else 6

    def work(number):
        context = model.context(64, n_ubatch=4)
        tokens = random_tokens(count, number)
        return tokens, np.stack([context.eval([token]) for token in tokens])

    for tokens, logits in in_threads(work):
        assert worst_nmse(logits, transformers_logits(tiny.reference, tokens)) < 5e-5


def test_threads_that_share_a_context_take_turns(tiny):
    context = tiny.model.context(256)
    found = in_threads(lambda number: {token: context.eval([token]) for token in range(50 * number, 50 * number + 50)})
    logits = {token: row for each in found for token, row in each.items()}
    assert sorted(context.tokens) == list(range(200))
    assert (
        worst_nmse(np.stack([logits[t] for t in context.tokens]), transformers_logits(tiny.reference, context.tokens))
        < 5e-5
    )


def test_threads_that_share_a_cache(tiny):
    cache = syclama.KVCache(2, 64, 256, "f32", "f32")

    def work(seq):
        rows = []
        for token in range(40):
            cache.append(K[token : token + 1] + seq, V[token : token + 1] * seq, seq)
            rows.append(syclama.attention(Q[token : token + 1], cache, seq))
        return np.concatenate(rows)

    for seq, found in enumerate(in_threads(work)):
        assert np.allclose(found, reference.attention(Q, K + seq, V * seq)[0], atol=1e-3)


@pytest.mark.parametrize("name", CACHE_FORMATS)
def test_a_nan_in_q_k_or_v_is_refused_and_changes_nothing(name):
    cache = syclama.KVCache(2, 64, 256, name, name)
    cache.append(K, V)
    before = syclama.attention(Q, cache)
    for bad, kind in ((np.nan, np.float32), (-np.inf, np.float16)):
        spoiled = Q.astype(kind)
        spoiled[-1, -1, -1] = bad
        for side, call in [
            ("k", lambda: cache.append(spoiled, V)),  # noqa: B023 - called at once
            ("v", lambda: cache.append(K, spoiled, "new")),  # noqa: B023
            ("q", lambda: syclama.attention(spoiled, cache)),  # noqa: B023
        ]:
            with pytest.raises(syclama.Error, match=f"^{side} holds NaN"):
                call()
    assert (cache.length(), cache.length("new")) == (40, 0) and np.array_equal(syclama.attention(Q, cache), before)
    for extra in ({"sinks": [1, np.nan]}, {"alibi": [np.nan, 1]}, {"bias": np.full((1, 40, 40), np.nan)}):
        with pytest.raises(syclama.Error, match=f"{next(iter(extra))} holds NaN"):
            syclama.attention(Q, cache, **extra)


@pytest.mark.parametrize(
    ("name", "at"),
    [
        ("f32", 2),
        ("f16", 0),
        ("bf16", 0),
        ("q8_0", 0),
        ("q4_1", 2),
        ("q4_k", 0),
        ("q4_k", 2),
        ("q6_k", 208),
        ("iq2_s", 0),
        ("f8_e4m3", -1),
    ],
)
def test_a_nan_in_a_weight_is_refused_at_load(family, tmp_path, name, at):
    path = family("qwen2")[0]
    tensor = "blk.1.ffn_gate.weight"
    data = blocks.random_blocks(np.random.default_rng(0), name, 256, 256)
    sound = edited_copy(path, tmp_path / "sound.gguf", tensors={tensor: (name, (256, 256), data)})
    syclama.load(sound)
    data[-1, at - FORMATS[name].block_bytes :][:2] = 0xFF, 0x7F
    with pytest.raises(syclama.Error, match=f"{tensor}.* holds NaN"):
        syclama.load(edited_copy(path, tmp_path / "nan.gguf", tensors={tensor: (name, (256, 256), data)}))


def test_a_huge_prompt_is_refused_after_reading_little_of_it(cli, tiny, tmp_path, monkeypatch):
    text = "It was a day. " * ((16 << 20) // 14)
    encode = Tokenizer.encode
    read = []
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text, *a, **k: read.append(len(text)) or encode(self, text, *a, **k)
    )
    (tmp_path / "huge.txt").write_text(text)
    said = [cli("run", "-m", tiny.path, "-c", 512, "-f", tmp_path / "huge.txt").err]
    with (tmp_path / "huge.txt").open() as piped:
        monkeypatch.setattr("sys.stdin", piped)
        said.append(cli("chat", "-m", tiny.path, "-c", 512, "--chat-template-file", TEMPLATE).err)
    with syclama.LLM(tiny.model, n_ctx=512, chat_template_file=TEMPLATE) as llm:
        for call in (llm.complete, llm.chat):
            with pytest.raises(syclama.Error) as refusal:
                call(text)
            said.append(str(refusal.value))
    assert all("more than 512 tokens" in each for each in said) and sum(read) < 100_000


@pytest.mark.parametrize("last_n", [64, 5000, -1])
def test_penalties_count_each_token_once_and_still_equal_a_fresh_count(last_n):
    class Watched(list):
        read = 0

        def __getitem__(self, part):
            found = super().__getitem__(part)
            self.read += len(found)
            return found

    options = {"temperature": 0, "repeat_penalty": 1.3, "frequency_penalty": 0.3, "repeat_last_n": last_n}
    history = Watched(random_tokens(100_000))
    sampler = Sampler(**options)
    rng = np.random.default_rng(0)
    sampler.sample(np.zeros(320, np.float32), history)
    history.read = 0
    for _ in range(20):
        logits = rng.standard_normal(320, np.float32)
        history.append(sampler.sample(logits, history))
        assert history.copy()[-1] == Sampler(**options).sample(logits, history.copy()[:-1])
    assert history.read <= 40


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/", "", ("memory.max", "memory.current", "")),
        ("0::/user.slice/app", "user.slice", ("memory.max", "memory.current", "")),
        ("4:memory:/docker/abc", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")),
    ],
    ids=["v2", "v2 ancestor", "v1"],
)
def test_a_containers_limit_and_what_is_in_use_count(cli, tiny, tmp_path, monkeypatch, line, folder, files):
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:cpu:/other\n{line}\n")
    (group / files[0]).write_text(f"{100 << 20}\n"), (group / files[1]).write_text(f"{90 << 20}\n")
    (group / "memory.stat").write_text(f"{files[2]}active_file {5 << 20}\n{files[2]}inactive_file {15 << 20}\n")
    room = host_os.available_memory(tmp_path)
    assert room == 30 << 20
    monkeypatch.setattr(host_os, "available_memory", lambda: room)
    assert [json.loads(cli("plan", "-m", tiny.path, "-c", n, "--json").out)["fits"] for n in (512, 40000)] == [
        True,
        False,
    ]
    assert "has 30.0 MiB free; the largest" in cli("run", "-m", tiny.path, "-p", "It", "-c", 40000).err
    (group / files[0]).write_text("max\n")
    monkeypatch.undo()
    assert host_os.available_memory(tmp_path) > 100 << 20


def test_a_killed_writers_partial_file_goes_at_the_next_try_and_a_living_ones_stays(tmp_path):
    program = (
        "import gguf_io, sys\n"
        "waiting = gguf_io.LazyTensor('t', 'f32', (1,), lambda: print(flush=True) or sys.stdin.read())\n"
        "gguf_io.write(sys.argv[1], {'general.architecture': 'test'}, [waiting])"
    )

    def partial_files():
        gguf_io.write(tmp_path / "model.gguf", {"general.architecture": "test"}, [])
        return len(list(tmp_path.glob(".*.part")))

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path / "model.gguf"], **pipes) as writer:
        try:
            writer.stdout.readline()
            assert partial_files() == 1
        finally:
            writer.kill()
    assert partial_files() == 0


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&-"])
def test_a_stream_that_is_closed_before_we_start(cli, tiny, closed):
    flags = ["run", "-m", str(tiny.path), "-p", "It", "-n", "2", "--temp", "0"]
    command = ["sh", "-c", f'"$@" {closed}', "sh", sys.executable, "-m", "syclama", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if closed == ">&-":
        assert result.returncode == 1 and result.stderr.startswith("error: standard output is closed")
        assert result.stderr.count("\n") == 1
    else:
        assert (result.returncode, result.stdout) == (0, cli(*flags).out)


def test_importing_loads_next_to_nothing():
    program = (
        "import sys, syclama; print(sorted({'numpy', 'dpctl', 'tokenizers', 'jinja2', 'graphs'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_the_commands_start_without_the_slow_libraries():
    slow = {"ml_dtypes", "gguf", "huggingface_hub", "llguidance", "markdown_it", "PIL", "pydantic", "rich"}
    commands = "syclama.cli.run, syclama.cli.chat, syclama.cli.plan"
    program = f"import sys, {commands}; print(sorted({slow} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
