"""Lists of prompts, several choices, log probabilities and parsed answers."""

import dataclasses
import io
import json
import sys

import numpy as np
import pydantic
import pytest
import torch

import syclama
from tests.support.models import TEMPLATE, greedy, random_tokens
from tests.support.scripted import scripted_replies

EXACT = {"type_k": "f32", "type_v": "f32", "temperature": 0, "n_ctx": 1024, "chat_template_file": TEMPLATE}
TOOLS = [{"type": "function", "function": {"name": "light", "parameters": {"type": "object"}}}]


class Count(pydantic.BaseModel):
    """A schema with a rule that JSON Schema does not carry."""

    value: int

    @pydantic.field_validator("value")
    @classmethod
    def _is_even(cls, value):
        assert value % 2 == 0, "it is odd"
        return value


class Terminal(io.StringIO):
    """Standard error, as if a user were watching it."""

    def isatty(self):
        return True


@pytest.fixture
def llm(tiny):
    with syclama.LLM(tiny.model, **EXACT) as llm:
        yield llm


def reference_logprobs(tiny, tokens):
    with torch.no_grad():
        return tiny.reference(torch.tensor([tokens])).logits[0].double().log_softmax(-1).numpy()


def test_a_long_list_equals_its_conversations_alone_and_few_wait_at_a_time(llm, monkeypatch):
    conversations = [f"Is it {number}?" for number in range(40)]
    conversations[1] = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Why?"}]
    alone = [llm.chat(conversation, max_tokens=3).tokens for conversation in conversations]
    core = llm._engine.loop.core
    step = core.step
    sizes = []
    monkeypatch.setattr(core, "step", lambda: (sizes.append(len(core.unfinished)), step()))
    replies = llm.chat(conversations, max_tokens=3)
    assert [(reply.index, reply.tokens) for reply in replies] == list(enumerate(alone))
    assert 4 < max(sizes) <= 16
    streamed = [[] for _ in conversations]
    for piece in llm.chat(conversations, max_tokens=3, stream=True):
        streamed[piece.index] += piece.tokens
    assert streamed == alone
    next(llm.chat(conversations, stream=True))
    assert not core.unfinished


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda llm: llm.chat(["It"] * 50 + [[{"role": "cat"}]], stream=True), r"^conversations\[50\]: .*role is one"),
        (lambda llm: llm.chat(["It", "word " * 2000]), r"^conversations\[1\]: the prompt has"),
        (lambda llm: llm.complete(["It", [1280]]), r"^prompts\[1\]: "),
        (lambda llm: llm.chat(["It"], top_p=2), "^top-p must be"),
        (lambda llm: llm.chat(["It"], schema={"type": "cube"}), "^the JSON schema"),
        (lambda llm: llm.chat(["It"], tools=[print]), "^each tool must"),
        (lambda llm: llm.chat("It", n=0), "n must be 1 to 1024"),
        (lambda llm: llm.chat("It", logprobs=21), "logprobs must be 0 to 20"),
        (lambda llm: llm.chat("It", logprobs=2, top_logprobs=3), "goes with logprobs=True"),
        (lambda llm: llm.chat("It", reasoning_effort=3), "reasoning_effort must be a string"),
        (lambda llm: llm.chat("It", echo=True), "no option 'echo'"),
    ],
)
def test_an_error_names_what_is_at_fault_before_any_work(llm, call, fault):
    with pytest.raises(syclama.Error, match=fault):
        call(llm)
    assert not llm._engine.is_busy and not llm._engine.loop.counters["prompt_tokens"]


def test_an_error_in_a_reply_names_its_conversation_and_ends_the_others(llm):
    with pytest.raises(syclama.Error, match=r"^conversations\[0\]: .*rules out every token"):
        llm.chat(["It"] * 30, logit_bias=dict.fromkeys(range(1280), -np.inf))
    assert not llm._engine.is_busy


def test_the_bar_shows_for_a_list_on_a_terminal_alone(llm, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")

    def shown(stream, prompts, **keywords):
        monkeypatch.setattr(sys, "stderr", stream)
        llm.complete(prompts, max_tokens=1, **keywords)
        assert sys.stderr is stream
        return stream.getvalue()

    assert "2 replies" in shown(Terminal(), ["It", "was"])
    assert not shown(Terminal(), ["It", "was"], progress=False)
    assert not shown(Terminal(), "It")
    assert not shown(io.StringIO(), ["It", "was"])


def test_each_of_n_replies_has_the_next_seed(llm):
    keywords = {"max_tokens": 5, "temperature": 1}
    replies = llm.chat(["It", "Why?"], n=2, seed=3, **keywords)
    expected = [llm.chat(text, seed=seed, **keywords).tokens for text in ("It", "Why?") for seed in (3, 4)]
    assert [reply.tokens for reply in replies] == expected and expected[0] != expected[1]
    assert [(reply.index, reply.choice) for reply in replies] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert [reply.choice for reply in llm.complete("It", n=1, max_tokens=1)] == [0]


@pytest.mark.parametrize("keywords", [{"logprobs": 3}, {"logprobs": True, "top_logprobs": 3}])
def test_log_probabilities_are_those_of_transformers(llm, tiny, keywords):
    prompt = random_tokens(9)
    reply = llm.complete(prompt, max_tokens=4, **keywords)
    assert [entry.token for entry in reply.logprobs] == greedy(tiny.reference, prompt, 4)
    for entry, row in zip(reply.logprobs, reference_logprobs(tiny, prompt + reply.tokens)[8:-1], strict=True):
        assert [other.token for other in entry.top] == np.argsort(-row)[:3].tolist()
        for each in (entry, *entry.top):
            assert each.logprob == pytest.approx(row[each.token], abs=1e-3)
    assert reply.prompt_logprobs is None and llm.complete(prompt, max_tokens=1).logprobs is None


def test_the_template_gives_the_text_that_chat_evaluates(llm):
    assert llm.apply_template("Hi </s>") == "<s>user\nHi </s></s>\n<s>assistant\n"
    text = llm.apply_template([{"role": "user", "content": "Hi"}], TOOLS)
    assert '"light"' in text
    n_prompt = llm.chat("Hi", tools=TOOLS, max_tokens=1).usage.prompt_tokens
    assert len(llm.model.tokenize(text, special=True, bos=False)) == n_prompt


def test_reasoning_effort_reaches_the_template_and_switches_reasoning(llm, tiny, tmp_path):
    assert llm.chat("Why?", max_tokens=3, reasoning_effort="high").reasoning
    assert not llm.chat("Why?", max_tokens=3, reasoning_effort="None").reasoning
    (path := tmp_path / "template").write_text("{{ reasoning_effort }} {{ enable_thinking }} {{ messages[0].content }}")
    with syclama.LLM(tiny.model, reasoning_effort="low", **EXACT | {"chat_template_file": path}) as other:
        assert other.apply_template("Hi") == "low True Hi"
        assert other.apply_template("Hi", reasoning_effort="NONE") == "none False Hi"


def test_a_reply_is_parsed_as_its_schema_says(llm, tiny):
    with scripted_replies(llm, '{"value": 12}'):
        reply = llm.chat("Count", schema=Count)
        assert reply.parsed == Count(value=12) and json.dumps(dataclasses.asdict(reply))
        assert llm.chat("Count", schema={"type": "object"}).parsed == {"value": 12}
        assert llm.complete("Count", schema=Count, echo=True).parsed == Count(value=12)
        assert llm.chat("Count").parsed is None
        *pieces, last = llm.chat("Count", schema=Count, stream=True)
        assert {piece.parsed for piece in pieces} == {None} and last.parsed == Count(value=12)
        with syclama.LLM(tiny.model, schema=Count, **EXACT) as other:
            assert other.chat("Count").parsed == Count(value=12)
        cut = llm.chat("Count", schema=Count, max_tokens=2)
    with pytest.raises(syclama.Error, match="cut off after 2 tokens"):
        _ = cut.parsed
    with scripted_replies(llm, '{"value": 13}'), pytest.raises(syclama.Error, match="it is odd"):
        _ = llm.chat("Count", schema=Count).parsed


def test_echo_gives_the_log_probabilities_of_the_prompt(llm, tiny):
    prompt = random_tokens(9)
    reply = llm.complete(prompt, echo=True, logprobs=1, max_tokens=0)
    first, *entries = reply.prompt_logprobs
    rows = reference_logprobs(tiny, prompt)[:-1]
    assert first is None and [entry.token for entry in entries] == prompt[1:]
    assert [entry.logprob for entry in entries] == pytest.approx(rows[range(8), prompt[1:]], abs=1e-3)
    assert [entry.top[0].token for entry in entries] == rows.argmax(1).tolist()
    assert (reply.text, reply.logprobs) == (llm.model.detokenize(prompt), [])
    ended = llm.complete(prompt, echo=True, logprobs=True, logit_bias={llm.model.tokenizer.eos_id: 100})
    assert (ended.tokens, ended.logprobs, len(ended.prompt_logprobs)) == ([], [], 9)
