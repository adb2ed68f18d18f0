"""Reasoning stays apart from the answer: stop strings and schemas leave it alone, and a budget ends it."""

import functools
import json

import pytest

import syclama
from tests.support.scripted import SOURCES, call_in, scripted_replies

# One model opens its own reasoning, one's template opens it, and one has a channel for it.
STYLES = {
    "own": (SOURCES["object"], "<think>\n{}\n</think>\n\n"),
    "opened": (SOURCES["object"] + "{{ '<think>' if enable_thinking is not false }}", "{}\n</think>\n\n"),
    "headed": (
        SOURCES["headed"],
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
}
THOUGHT = "Step: one 🦙, two, three, four, five, six, seven, eight, nine, ten"


@pytest.fixture(scope="module")
def llm_with(tiny, tmp_path_factory):
    @functools.cache
    def make(style):
        (path := tmp_path_factory.mktemp("template") / "template").write_text(STYLES[style][0])
        return syclama.LLM(tiny.model, chat_template_file=path, max_tokens=400, seed=0)

    return make


@pytest.mark.parametrize("style", STYLES)
def test_stop_strings_apply_to_the_answer_alone(llm_with, style):
    llm = llm_with(style)
    with scripted_replies(llm, STYLES[style][1].format(THOUGHT) + "Yes.\n\n\nStep: two"):
        for stop, text in (("Step:", "Yes.\n\n\n"), ("\n", "Yes."), ("think", "Yes.\n\n\nStep: two")):
            reply = llm.chat("Go", stop=[stop])
            assert (reply.reasoning, reply.text, reply.finish_reason) == (THOUGHT, text, "stop")


def test_stop_strings_leave_a_call_alone(llm_with):
    llm = llm_with("own")
    tools = [{"function": {"name": "act", "parameters": {"type": "object"}}}]
    with scripted_replies(llm, "St" + call_in("object", "act", {"text": "Step: one"})):
        reply = llm.chat("Go", tools=tools, stop=["Step:"])
    assert (reply.text, reply.tool_calls) == ("St", [syclama.ToolCall("act", {"text": "Step: one"})])


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("rules", [{"schema": {"type": "array"}}, {"grammar": 'root ::= "[" [0-9] "]"'}])
def test_reasoning_comes_before_an_answer_in_a_format(llm_with, style, rules):
    llm = llm_with(style)
    thought = STYLES[style][1].format(THOUGHT)
    with scripted_replies(llm, thought + "No", thought + "[1]"):
        reply = llm.chat("Go", **rules)
    assert (reply.reasoning, reply.text) == (THOUGHT, "[1]")


def test_a_reply_that_would_end_in_its_reasoning_still_gets_its_answer(llm_with):
    llm = llm_with("own")
    with scripted_replies(llm, "<think>Hm"):
        reply = llm.chat("Go", schema={"type": "boolean"})
    assert reply.reasoning == "Hm" and isinstance(json.loads(reply.text), bool)


def test_a_grammar_may_cover_the_reasoning_itself(llm_with):
    reply = llm_with("own").chat("Go", grammar='root ::= "<think>a</think>b"')
    assert (reply.reasoning, reply.text) == ("a", "b")


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("budget", [0, 1, 6, 7, 8, 20])
def test_at_the_budget_the_reasoning_is_closed_and_the_answer_follows(llm_with, style, budget):
    llm = llm_with(style)
    form = STYLES[style][1].replace("<think>\n", "<think>")
    cuts = [form.format(THOUGHT[:size]) for size in range(len(THOUGHT), -1, -1)]

    if (style, budget) == ("opened", 0):
        with scripted_replies(llm, "Yes"):
            assert llm.chat("Go", reasoning_budget=0).text == "Yes"
        return
    # Wherever it is cut off, the model would rather reason again than answer.
    again = "<|channel|>analysis<|message|>more" if style == "headed" else "<think>more"
    reopened = [cut.removesuffix("<|channel|>final<|message|>") + again for cut in cuts]
    answered = [cut + ("" if style == "headed" else "<think>\n</think>\n\n") + "Yes" for cut in cuts]
    with scripted_replies(llm, cuts[0] + "Yes", *reopened, *answered):
        limited = llm.chat("Go", max_tokens=120, reasoning_budget=budget)
    assert limited.text == "Yes"
    with scripted_replies(llm, cuts[0] + "Yes"):
        whole = llm.chat("Go").tokens
    texts = [llm.model.detokenize(whole[:count]) for count in range(len(whole))]
    first = next(count for count, text in enumerate(texts) if text.endswith("S")) - 1
    # A character is never cut in two.
    count = next(count for count in range(first + budget, len(whole)) if "\ufffd" not in texts[count])
    assert limited.reasoning == llm.model.detokenize(whole[first:count]).strip()


def test_the_token_that_opens_reasoning_is_refused_after_the_budget(llm_with):
    llm = llm_with("own")
    (mark,) = llm.model.tokenize("<think>", special=True, bos=False)
    reply = llm.chat("Go", reasoning_budget=0, logit_bias={mark: 100, 65: 50}, max_tokens=30)
    assert reply.tokens[0] == mark and reply.text.startswith(llm.model.detokenize([65]))


def test_no_limit_leaves_the_reasoning_whole(llm_with):
    llm = llm_with("own")
    with scripted_replies(llm, STYLES["own"][1].format(THOUGHT) + "Yes"):
        assert [llm.chat("Go", reasoning_budget=budget).reasoning for budget in (None, -1, 300)] == [THOUGHT] * 3
