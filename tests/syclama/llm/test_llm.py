"""syclama.LLM, against transformers."""

import gc
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydantic
import pytest
import torch
import transformers

import sycl_backend
import syclama
from syclama import options
from tests.support.models import PROSE, TEMPLATE, greedy, random_tokens

ROOT = PROSE.parents[2]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
EXACT = {"type_k": "f32", "type_v": "f32", "temperature": 0, "n_ctx": 1024}
TOOLS = [{"type": "function", "function": {"name": "light", "parameters": {"type": "object", "properties": {}}}}]
TOOLS[0]["function"]["parameters"] |= {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}
TOOLS[0]["function"]["parameters"] |= {"additionalProperties": False}


class City(pydantic.BaseModel):
    """A schema for answers."""

    name: str = pydantic.Field(max_length=20)
    is_capital: bool


@pytest.fixture(scope="module")
def smol(smollm_gguf):
    with syclama.LLM(smollm_gguf("f16"), n_parallel=8, n_ctx=2048, temperature=0) as llm:
        yield llm


@pytest.fixture
def llm(tiny):
    with syclama.LLM(tiny.model, chat_template_file=TEMPLATE, **EXACT) as llm:
        yield llm


def running(llm):
    return llm._engine.loop.core.unfinished


def test_chat_equals_transformers_whole_and_streamed(smol, smollm_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm_folder)
    reference = transformers.AutoModelForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32)
    prompt = tokenizer.encode(tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False))
    *expected, end = reference.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[
        0, len(prompt) :
    ].tolist()
    assert end == tokenizer.eos_token_id
    usage = syclama.Usage(len(prompt), 0, len(expected))
    assert smol.chat(QUESTION) == syclama.Reply(tokenizer.decode(expected), "", [], expected, "stop", usage)

    *pieces, last = smol.chat(QUESTION[0]["content"], stream=True)
    assert [(piece.text, piece.tokens) for piece in pieces] == [(tokenizer.decode([t]), [t]) for t in expected]
    assert {piece.finish_reason for piece in pieces} == {None} and last.finish_reason == "stop"
    assert last.usage == syclama.Usage(len(prompt), len(prompt) - 1, len(expected))


def test_stop_strings_lists_and_schemas(smol):
    assert smol.complete("The capital of France is", max_tokens=8, temperature=0, stop=["."]).text == " Paris"
    replies = smol.complete(["One", "Two"], max_tokens=8, temperature=0.8)
    assert [(reply.index, len(reply.tokens) <= 8) for reply in replies] == [(0, True), (1, True)]
    for schema in (City, City.model_json_schema() | {"additionalProperties": False}):
        city = json.loads(smol.chat("Name a city", schema=schema, max_tokens=60).text)
        assert City(**city).model_dump() == city
    assert smol.complete([]) == []


def test_eight_prompts_or_threads_get_what_each_would_get_alone(smol):
    words = smol.model.tokenize(PROSE.read_text(encoding="utf-8"))
    prompts = [words[150 * index :][: 5 + 9 * index] for index in range(8)]
    together = smol.complete(prompts, max_tokens=16)
    start = threading.Barrier(8)
    sizes = []
    executor = smol._engine.executor
    forward = executor.forward
    executor.forward = lambda batch, *outputs: (sizes.append(len(batch)), forward(batch, *outputs))
    with ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(lambda prompt: (start.wait(), smol.complete(prompt, max_tokens=16))[1], prompts))
    del executor.forward
    context = smol.model.context(128)
    alone = [(context.truncate(0), list(context.generate(prompt, 16, temperature=0)))[1] for prompt in prompts]
    assert [reply.tokens for reply in together] == [reply.tokens for reply in threaded] == alone
    assert max(sizes) >= 6


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_documented_examples_run(page, smollm_gguf, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    for block in blocks:
        exec(block.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(str(smollm_gguf("q8_0")))), {})
    assert blocks and "Paris" in capsys.readouterr().out


def test_tokens_text_and_defaults(llm, tiny):
    prompt = random_tokens(30)
    expected = greedy(tiny.reference, prompt, 6)
    for given in (prompt, tuple(prompt), np.array(prompt)):
        assert llm.complete(given, max_tokens=6).tokens == expected
    assert [reply.tokens for reply in llm.complete([prompt, np.array(prompt)], max_tokens=6)] == [expected] * 2
    with syclama.LLM(tiny.model, max_tokens=2, logit_bias={7: 50}, **EXACT) as biased:
        assert biased.complete("It").tokens == [7, 7]
        assert biased.complete("It", max_tokens=1, logit_bias={8: 99}).tokens == [8]
    sampled = [llm.complete("It", max_tokens=9, temperature=1, seed=seed).tokens for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]
    assert llm.complete([5] * 1024).finish_reason == "length" and llm.plans


def test_a_tool_is_called_and_its_result_goes_back(llm):
    reply = llm.chat("Turn it on", tools=TOOLS, tool_choice="required")
    (call,) = reply.tool_calls
    assert (call.name, list(call.arguments), reply.finish_reason) == ("light", ["on"], "tool_calls")
    said = {"role": "assistant", "content": None, "tool_calls": reply.tool_calls}
    messages = [{"role": "user", "content": "Turn it on"}, said, {"role": "tool", "content": "done"}]
    assert llm.chat(messages, tools=TOOLS, max_tokens=1).usage.prompt_tokens > reply.usage.prompt_tokens
    thought = llm.chat("Why?", max_tokens=3, chat_template_kwargs={"enable_thinking": True})
    assert thought.reasoning and not thought.text


def test_leaving_a_stream_frees_its_sequence_and_streams_may_interleave(llm, tiny):
    for _ in llm.complete("It was", stream=True, ignore_eos=True):
        assert running(llm)
        break
    assert not running(llm) and llm._engine.count_pages()["free"] == llm._engine.cache.n_pages
    prompts = [random_tokens(9, seed) for seed in range(6)]  # more than run at once
    streams = [llm.complete(prompt, stream=True, max_tokens=4) for prompt in prompts]
    tokens = [[t for piece in pieces for t in piece.tokens] for pieces in zip(*zip(*streams, strict=True), strict=True)]
    assert tokens == [greedy(tiny.reference, prompt, 4) for prompt in prompts]


def test_an_interrupt_or_a_fault_in_one_call_leaves_the_others_right(llm, tiny, monkeypatch):
    prompt = random_tokens(9)
    other = llm.complete(prompt, stream=True, max_tokens=9)
    tokens = list(next(other).tokens)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(llm._engine.loop.core, "_sample", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        llm.complete("It")
    with pytest.raises(syclama.Error, match="rules out every token"):
        llm.complete("It", logit_bias=dict.fromkeys(range(1280), -np.inf))
    assert tokens + [token for piece in other for token in piece.tokens] == greedy(tiny.reference, prompt, 9)
    assert not running(llm)


@pytest.mark.parametrize("keywords", ["spec_type", "model_draft", "n_gpu_layers", "ranks"])
def test_drafts_and_placement_change_no_token(tiny, keywords):
    given = {"spec_type": "ngram", "model_draft": tiny.path, "n_gpu_layers": 1, "ranks": 2}
    given = EXACT | {keywords: given[keywords], "draft_p_min": 0}
    prompt = random_tokens(5) * 8
    opening = f"syclama.LLM({str(tiny.path)!r}, **{given | {'model_draft': None}})"
    program = f"print({opening}.complete({prompt}, max_tokens=12).tokens)"
    if keywords == "ranks":  # they take over their process
        printed = subprocess.check_output([sys.executable, "-c", f"import syclama; {program}"], text=True, timeout=200)
        assert printed == f"{greedy(tiny.reference, prompt, 12)}\n"
        return
    with syclama.LLM(tiny.path, **given) as llm:
        assert llm.complete(prompt, max_tokens=12).tokens == greedy(tiny.reference, prompt, 12)
        assert (llm._engine.loop.counters["accepted_tokens"] > 5) == (keywords == "model_draft")
        assert len(llm._engine.executor.runners) == 1 + (keywords == "n_gpu_layers")


def test_closing_saves_the_prompt_cache_and_gives_back_the_memory(tiny, tmp_path):
    device = sycl_backend.open_device()
    prompt = random_tokens(100)
    device.wait(), gc.collect()
    before = device.allocated_bytes
    for cached in (0, 99):
        with syclama.LLM(tiny.path, prompt_cache=tmp_path / "cache", **EXACT) as llm:
            assert llm.complete(prompt, max_tokens=2).usage.cached_tokens == cached
        assert device.allocated_bytes == before
    llm.close()
    with pytest.raises(syclama.Error, match="closed"):
        llm.complete("It")
    with syclama.LLM(tiny.model) as llm:
        next(unfinished := llm.complete("It", stream=True, ignore_eos=True))
    with pytest.raises(syclama.Error, match="closed"):
        list(unfinished)


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda llm: llm.complete("It", temperatur=1), "no option 'temperatur'; did you mean temperature"),
        (lambda llm: llm.complete("It", top_p=2, stream=True), "top-p must be 0 to 1"),
        (lambda llm: llm.complete("It", stop=[3]), "stop must be"),
        (lambda llm: llm.complete(None), "not NoneType"),
        (lambda llm: llm.complete(b"It"), "not bytes"),
        (lambda llm: llm.complete([1280]), "0 to 1279"),
        (lambda llm: llm.complete(["It", [5] * 1025]), "1025 tokens, and the context holds 1024"),
        (lambda llm: llm.complete("It", schema="city"), "schema must be"),
        (lambda llm: llm.complete("It", schema={"type": "cube"}), "schema cannot be used"),
        (lambda llm: llm.chat([]), "one message or more"),
        (lambda llm: llm.chat([*QUESTION, "Hello"]), "role is one of"),
        (lambda llm: llm.chat([{"role": "user", "content": 5}]), "must be text"),
        (lambda llm: llm.chat([{"role": "user", "name": object()}]), "only what JSON can"),
        (lambda llm: llm.chat("It", tools=[print]), "each tool must"),
        (lambda llm: llm.chat("It", tool_choice="required"), "tool_choice"),
        (lambda llm: syclama.LLM(llm.model, n_parallel=0), "n_parallel must be 1 to 256"),
        (lambda llm: syclama.LLM(llm.model, device="cpu"), "cannot take device"),
        (lambda llm: syclama.LLM(llm.model, type_k="q4_k"), "not a cache type"),
        (lambda llm: syclama.LLM(llm.model).chat("It"), "has no chat template"),
    ],
)
def test_a_bad_call_is_named_and_starts_nothing(llm, call, fault):
    with pytest.raises(syclama.Error, match=fault):
        call(llm)
    assert not running(llm)


def test_every_option_is_a_flag_and_is_documented(cli):
    flags = cli("serve", "--help").out
    page = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    for name, option in options.LLMOptions.declarations().items():
        assert all(re.search(rf"(?<![\w-]){flag}\b", flags) for flag in option.flags) and f"`{name}" in page
