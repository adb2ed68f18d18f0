"""Tests what a request's history and fields do to the prompt and the answer, in each protocol."""

import json
import random
import select

import numpy as np
import pytest

import syclama
from tests.support.models import random_tokens
from tests.support.server import serving
from tests.support.templates import ONE_SYSTEM

CHAT = "/v1/chat/completions"
COMPLETE = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
HELLO = [{"role": "user", "content": "Hi"}]
ASKED = "<s>user\nHi</s>"
BEGUN = "<s>assistant\n"
LEAST = {
    CHAT: {"messages": HELLO, "max_tokens": 12},
    COMPLETE: {"prompt": "Hi", "max_tokens": 12},
    RESPONSES: {"input": "Hi", "max_output_tokens": 12},
    MESSAGES: {"messages": HELLO, "max_tokens": 12},
    "/completion": {"prompt": "Hi", "n_predict": 12},
}
SHOW = {"show": True}
N_CTX = 512


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "template"
    path.write_text(ONE_SYSTEM)
    return path


@pytest.fixture(scope="module")
def server(tiny, template):
    flags = "--chat-template-file", template, "-c", N_CTX, "--temp", 0, "--pooling", "mean", "--max-queue", 0
    with serving("-m", tiny.path, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def llm(tiny, template):
    return syclama.LLM(tiny.model, chat_template_file=template, pooling="mean", temperature=0)


def shown(refusal):
    start = "the chat template refused the messages: "
    assert str(refusal).startswith(start), refusal
    return str(refusal).removeprefix(start)


def prompt(server, path, **fields):
    return shown(server.refusal(path, LEAST[path] | fields | {"chat_template_kwargs": SHOW}))


def prompt_in_python(tiny, template, messages):
    llm = syclama.LLM(tiny.model, chat_template_file=template, chat_template_kwargs=SHOW)
    with pytest.raises(syclama.Error) as refusal:
        llm.chat(messages)
    return shown(refusal.value)


def text_of(answer):
    """Return the text of any protocol's answer."""
    if "choices" in answer:
        choice = answer["choices"][0]
        return choice["text"] if "text" in choice else choice["message"]["content"]
    if "output" in answer:
        return answer["output"][-1]["content"][0]["text"]
    return answer["content"] if isinstance(answer["content"], str) else answer["content"][-1]["text"]


def calling(arguments, **more):
    return {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": arguments}}]} | more


def called(arguments, thought=""):
    call = json.dumps({"name": "f", "arguments": arguments}, ensure_ascii=False)
    return f"{BEGUN}{f'<think>{thought}</think>' if thought else ''}<tool_call>{call}</tool_call></s>"


@pytest.mark.parametrize(
    ("cut", "kept"),
    [
        ('{"text": "first half', {"text": "first half"}),
        ('{"text": "a\\u00', {"text": "a"}),
        ('{"text": "a\\ud83c', {"text": "a\ufffd"}),
        ('{"a": [1, {"b": tru', {"a": [1, {}]}),
        ('{"a": "}", "te', {"a": "}"}),
        ("{", {}),
        ("no JSON", {"arguments": "no JSON"}),
        ("[1]", {"arguments": "[1]"}),
    ],
)
def test_a_cut_call_is_accepted_in_the_history(server, tiny, template, cut, kept):
    expected = ASKED + called(kept) + BEGUN
    assert prompt(server, CHAT, messages=[*HELLO, calling(cut)]) == expected
    item = {"type": "function_call", "call_id": "a", "name": "f", "arguments": cut}
    assert prompt(server, RESPONSES, input=[*HELLO, item]) == expected
    assert prompt_in_python(tiny, template, [*HELLO, calling(cut)]) == expected


def test_a_call_may_be_cut_anywhere(server):
    arguments = json.dumps({"a": 'q"\\é🦙', "b": [-1.5e-7, None, {"c": [True]}], "d": {}})
    for length in range(1, len(arguments)):
        assert '"arguments": {"arguments"' not in prompt(server, CHAT, messages=[*HELLO, calling(arguments[:length])])


def test_half_an_emoji_becomes_the_replacement_character(server, tiny, template):
    draw = random.Random(0)
    for _ in range(40):
        text = "".join(draw.choices(["\ud83c", "\udf89", "\\", "ud83c", "🦙", "a"], k=5))
        mended = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert prompt(server, RESPONSES, input=text) == f"<s>user\n{mended}</s>{BEGUN}"

    history = [*HELLO, calling({"\udc00": 1}), {"role": "tool", "content": "done \ud83c"}]
    expected = ASKED + called({"\ufffd": 1}) + f"<s>tool\ndone \ufffd</s>{BEGUN}"
    assert prompt(server, CHAT, messages=history) == prompt_in_python(tiny, template, history) == expected
    unescaped = '{"content": "a\ud83c"}'.encode(errors="surrogatepass")
    assert json.loads(server.call("/tokenize", unescaped)[1]) == server.post("/tokenize", {"content": "a\ufffd"})


def test_a_reminder_after_a_result_keeps_the_loops_reasoning(server):
    reminder = "<system-reminder>Mind</system-reminder>"
    expected = ASKED + called({}, "So") + f"<s>tool\ndone\n\n{reminder}</s>{BEGUN}"
    history = [*HELLO, calling("{}", reasoning_content="So"), {"role": "tool", "content": "done"}]
    assert prompt(server, CHAT, messages=[*history, {"role": "system", "content": reminder}]) == expected
    before = [*history[:2], {"role": "developer", "content": "done"}, {"role": "tool", "content": reminder}]
    assert prompt(server, CHAT, messages=before) == expected

    turn = [{"type": "thinking", "thinking": "So", "signature": "a"}, {"type": "tool_use", "id": "a", "name": "f"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": "done"}
    start = [*HELLO, {"role": "assistant", "content": turn}]
    for rest in (
        [{"role": "user", "content": [result]}, {"role": "system", "content": reminder}],
        [{"role": "user", "content": [result, {"type": "text", "text": reminder}]}],
    ):
        assert prompt(server, MESSAGES, messages=start + rest) == expected
    spoken = [{"role": "user", "content": [result, {"type": "text", "text": "Stop"}]}]
    assert prompt(server, MESSAGES, messages=start + spoken).endswith(f"<s>user\nStop</s>{BEGUN}")


def test_other_spellings_of_a_history(server, tiny, template):
    expected = ASKED + called({"input": "x"}, "So") + f"<s>tool\ndone</s>{BEGUN}No</s><s>user\nHi</s>{BEGUN}"
    custom = {"role": "assistant", "tool_calls": [{"id": "a", "type": "custom", "custom": {"name": "f", "input": "x"}}]}
    older = {"role": "assistant", "function_call": {"name": "f", "arguments": '{"input": "x"}'}}
    for call, result, refusal in (
        (custom, {"role": "tool"}, {"content": [{"type": "refusal", "refusal": "No"}]}),
        (older, {"role": "function", "name": "f"}, {"content": None, "refusal": "No"}),
    ):
        history = [*HELLO, call | {"reasoning": "So"}, result | {"content": "done"}, {"role": "assistant"} | refusal]
        body = {"messages": history + HELLO, "chat_template_kwargs": {"keep": True}}
        assert server.post("/apply-template", body)["prompt"] == expected
        assert prompt_in_python(tiny, template, history) == expected.partition("No")[0]


def test_the_calls_of_hosted_tools_are_passed_over(server):
    expected = f"{ASKED}{BEGUN}Found</s>{ASKED}{BEGUN}"
    search = {"type": "web_search_call", "id": "a", "status": "completed", "action": {"type": "search", "query": "q"}}
    assert (
        prompt(server, RESPONSES, input=[*HELLO, search, {"role": "assistant", "content": "Found"}, *HELLO]) == expected
    )
    blocks = [
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": {"type": "web_search_tool_result_error"}},
        {"type": "text", "text": "Found"},
    ]
    assert prompt(server, MESSAGES, messages=[*HELLO, {"role": "assistant", "content": blocks}, *HELLO]) == expected


@pytest.mark.parametrize(
    ("block", "text"),
    [
        ({"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Words"}}, "Words"),
        ({"type": "document", "title": "T", "context": "C", "source": {"type": "content", "content": "W"}}, "T\nC\nW"),
        ({"type": "search_result", "title": "T", "source": "S", "content": [{"type": "text", "text": "W"}]}, "T\nS\nW"),
    ],
)
def test_a_documents_text_reaches_the_model(server, block, text):
    assert prompt(server, MESSAGES, messages=[{"role": "user", "content": [block]}]) == f"<s>user\n{text}</s>{BEGUN}"
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [block]}]}
    assert prompt(server, MESSAGES, messages=[*HELLO, result]) == f"{ASKED}<s>tool\n{text}</s>{BEGUN}"


def test_instructions_that_come_as_fields(server):
    assert prompt(server, CHAT, verbosity="low") == f"<s>system\nKeep your answers brief.</s>{ASKED}{BEGUN}"
    clock = {"type": "current_time_reminder", "id": "a", "current_time": "noon"}
    assert "time is noon" in prompt(server, RESPONSES, input=[*HELLO, clock])
    passing = [*HELLO, {"role": "system", "content": "Mind", "clear_at": "next_user_message"}]
    assert "Mind" in prompt(server, MESSAGES, messages=passing)
    assert "Mind" not in prompt(server, MESSAGES, messages=[*passing, {"role": "assistant", "content": "So"}, *HELLO])


def test_tools_that_the_history_adds_or_removes(server):
    def count(path, **fields):
        return server.post(path, fields)["input_tokens"]

    path = f"{RESPONSES}/input_tokens"
    tool = {"type": "function", "name": "f"}
    added = {"type": "additional_tools", "role": "developer", "tools": [tool]}
    assert count(path, input=[*HELLO, added]) == count(path, input=HELLO, tools=[tool]) > count(path, input=HELLO)

    path = f"{MESSAGES}/count_tokens"
    tool = {"name": "f", "input_schema": {"type": "object"}}
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}}
    added, removed = ([*HELLO, {"role": "system", "content": [block]}] for block in (addition, removal))
    assert count(path, messages=added) == count(path, messages=HELLO, tools=[tool]) > count(path, messages=HELLO)
    assert count(path, messages=removed, tools=[tool]) == count(path, messages=HELLO)


def test_where_the_prompt_ends(server):
    history = [*HELLO, {"role": "assistant", "content": "So"}]
    for messages, fields, expected in (
        (HELLO, {"add_generation_prompt": False}, ASKED),
        (history, {"add_generation_prompt": False}, f"{ASKED}{BEGUN}So</s>"),
        (history, {"add_generation_prompt": False, "continue_final_message": True}, f"{ASKED}{BEGUN}So"),
        (history, {"continue_final_message": False}, f"{ASKED}{BEGUN}So</s>{BEGUN}"),
    ):
        assert server.post("/apply-template", {"messages": messages} | fields)["prompt"] == expected


def test_a_request_overrules_the_servers_reasoning_only_if_it_says_so(server, tiny, template):
    assert not prompt(server, MESSAGES).endswith("<think>")
    with serving("-m", tiny.path, "--chat-template-file", template, "--reasoning", "on") as thinking:
        for path in (CHAT, RESPONSES, MESSAGES):
            assert prompt(thinking, path) == f"{ASKED}{BEGUN}<think>"
        for path, fields in (
            (CHAT, {"reasoning_effort": "none"}),
            (CHAT, {"enable_thinking": False}),
            (RESPONSES, {"reasoning": {"effort": "none"}}),
            (MESSAGES, {"thinking": {"type": "disabled"}}),
            (MESSAGES, {"thinking": {"type": "between_tools"}}),
        ):
            assert prompt(thinking, path, **fields) == ASKED + BEGUN


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_each_name_of_the_reasoning_budget(server, path):
    body = LEAST[path] | {"chat_template_kwargs": {"enable_thinking": True}, "grammar": 'root ::= "Y"'}
    body["max_output_tokens" if path == RESPONSES else "max_tokens"] = 30  # The closing mark takes several tokens.
    budgets = [{"thinking": {"type": "enabled", "budget_tokens": 2}}, {"reasoning": {"max_tokens": 2}}]
    for name in ("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"):
        budgets.append({name: 2})
    for budget in budgets:
        answer = server.post(path, body | budget)
        assert text_of(answer) == "Y"
        details = answer["usage"]["completion_tokens_details" if path == CHAT else "output_tokens_details"]
        assert details["thinking_tokens" if path == MESSAGES else "reasoning_tokens"] == 2


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_strict_tool_is_refused_if_no_call_could_fit_it(server, path):
    schema = {"type": "object", "properties": {"a": False}, "required": ["a"]}

    def body(strict):
        function = {"name": "f", "strict": strict, "input_schema" if path == MESSAGES else "parameters": schema}
        tools = {CHAT: {"type": "function", "function": function}, RESPONSES: {"type": "function"} | function}
        return LEAST[path] | {"tools": [tools.get(path, function)]}

    assert "no object fits" in server.refusal(path, body(strict=True))
    assert server.call(path, body(strict=False))[0] == 200


@pytest.mark.parametrize("path", LEAST)
def test_vllms_ways_to_hold_an_answer(server, path):
    choices = ["a.b (1)", "é|\\"]
    for fields, allowed in (
        ({"guided_choice": choices}, choices),
        ({"structured_outputs": {"choice": choices[1:]}}, choices[1:]),
        ({"guided_regex": "[xy]z"}, ["xz", "yz"]),
        ({"structured_outputs": {"regex": "z{2}"}}, ["zz"]),
        ({"guided_json": '{"const": 7}'}, ["7"]),
        ({"structured_outputs": {"json": {"const": 8}}}, ["8"]),
        ({"guided_grammar": 'root ::= "ok"'}, ["ok"]),
    ):
        assert text_of(server.post(path, LEAST[path] | fields)) in allowed
    assert "guided_regex and guided_choice" in server.refusal(
        path, LEAST[path] | {"guided_choice": ["a"], "guided_regex": "b"}
    )


@pytest.mark.parametrize("path", LEAST)
def test_a_field_that_would_change_the_answer_is_refused_by_name(server, path):
    for name, value in {
        "mirostat": 2,
        "typical_p": 0.5,
        "xtc_probability": 0.5,
        "min_tokens": 5,
        "stop_token_ids": [5],
        "bad_words": ["a"],
        "skip_special_tokens": False,
        "include_stop_str_in_output": True,
        "lora": [{"id": 0, "scale": 0}],
        "samplers": ["temperature", "top_k"],
        "structured_outputs": {"structural_tag": "a"},
    }.items():
        assert name in server.refusal(path, LEAST[path] | {name: value})
    idle = {"mirostat": 0, "mirostat_tau": 5.0, "typical_p": 1.0, "min_tokens": 0, "lora": [], "id_slot": -1}
    idle |= {"samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]}
    assert text_of(server.post(path, LEAST[path] | idle)) == text_of(server.post(path, LEAST[path]))


def test_an_unknown_field_is_refused_unless_its_sender_cannot_leave_it_out(server):
    for path in (CHAT, COMPLETE, RESPONSES, MESSAGES):
        assert "do_sample" in server.refusal(path, LEAST[path] | {"do_sample": False})
    assert server.call("/completion", LEAST["/completion"] | {"rep_pen": 1.1})[0] == 200
    assert server.call(CHAT, {"messages": [HELLO[0] | {"timestamp": 5}], "max_tokens": 1})[0] == 200
    for path, agent in ((MESSAGES, "claude-cli/2.1.358 (external, cli)"), (RESPONSES, "codex_exec/0.150.0")):
        headers = {"x-api-key": "key", "User-Agent": agent}
        assert server.call(path, LEAST[path] | {"next_years": {"a": 1}}, headers)[0] == 200
        assert server.call(path, LEAST[path] | {"mirostat": 2}, headers)[0] == 400


def test_what_the_coding_agents_send(server):
    server.post(
        f"{MESSAGES}?beta=true",
        LEAST[MESSAGES]
        | {
            "system": [{"type": "text", "text": "Code", "cache_control": {"type": "ephemeral", "scope": "global"}}],
            "tools": [{"name": "Read", "input_schema": {"type": "object"}, "defer_loading": True}],
            "metadata": {"user_id": "a"},
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
        },
    )
    server.post(
        RESPONSES,
        LEAST[RESPONSES]
        | {
            "tools": [{"type": "web_search", "external_web_access": False}, {"type": "tool_search"}],
            "reasoning": {"effort": "medium", "summary": "auto"},
            "include": ["reasoning.encrypted_content"],
            "text": {"verbosity": "low"},
            "store": False,
            "prompt_cache_key": "a",
            "client_metadata": {"a": "b"},
        },
    )


def test_cache_prompt_false_evaluates_the_whole_prompt(server):
    body = {"prompt": random_tokens(100, 3), "n_predict": 1}
    cached = [
        server.post("/completion", body | {"cache_prompt": each})["tokens_cached"] for each in (True, True, False)
    ]
    assert cached[1:] == [99, 0]


def test_llama_cpps_spellings(server, llm):
    def text(**fields):
        return server.post("/completion", {"prompt": "It", "n_predict": 8} | fields)["content"]

    bare = {"response_format": {"type": "json_schema", "schema": {"const": 7}}}
    assert text_of(server.post(CHAT, LEAST[CHAT] | bare)) == text(**bare) == "7"
    assert text(logit_bias=[["z", 100]]) == text(logit_bias={"z": 100}) == "z" * 8
    assert text(temperature=5, top_k=1.0, n_predict=8.0) == text()
    assert "top_k" in server.refusal("/completion", {"prompt": "It", "top_k": 1.5})
    assert text(temperature=5, seed=7) == text(temperature=5, seed=7)
    assert text(temperature=5, seed=4294967295) != text(temperature=5, seed=4294967295)
    unfiltered = llm.complete("It", max_tokens=8, temperature=2, seed=1, top_k=0, top_p=1, min_p=0).text
    assert text(temperature=2, seed=1, top_k=1, samplers=["temperature"]) == unfiltered
    penalized = llm.complete("It", max_tokens=8, logit_bias={5: 9}, repeat_penalty=50).text
    assert text(logit_bias=[[5, 9]], repetition_penalty=50) == penalized != text(logit_bias=[[5, 9]])
    for n_predict, truncated in ((2, False), (9, True)):
        body = {"prompt": random_tokens(N_CTX - 4), "n_predict": n_predict, "ignore_eos": True}
        assert server.post("/completion", body)["truncated"] is truncated


def test_an_editors_completion_ends_before_a_line_with_less_indentation(server):
    body = {"prompt": "a", "grammar": r'root ::= "if a:\n    b\n  c\n d\n  e"', "n_indent": 2}
    assert "".join(piece["content"] for piece in server.post("/completion", body | {"stream": True})) == (
        "if a:\n    b\n  c\n "
    )
    chosen = server.post("/completion", body | {"response_fields": ["content", "stop_type", "timings/cache_n", "none"]})
    assert chosen.keys() == {"content", "stop_type", "timings/cache_n"}
    assert (chosen["content"], chosen["stop_type"]) == ("if a:\n    b\n  c\n ", "limit")


def test_embeddings_in_llama_cpps_shape_and_without_normalizing(server, llm):
    texts = ["It was night", "Day"]
    raw = llm.embed(texts, normalize=False)
    for path, field in (("/embedding", "content"), ("/embeddings", "input")):
        found = server.post(path, {field: texts})
        assert [each["index"] for each in found] == [0, 1]
        assert np.allclose([each["embedding"] for each in found], llm.embed(texts)[:, None], atol=1e-4)
    for fields, expected in (
        ({"normalize": False}, raw),
        ({"embd_normalize": -1}, raw),
        ({"embd_normalize": 1}, raw / np.abs(raw).sum(axis=1, keepdims=True)),
    ):
        found = server.post("/v1/embeddings", {"input": texts} | fields)["data"]
        assert np.allclose([each["embedding"] for each in found], expected, rtol=1e-3, atol=1e-5)


def test_many_texts_leave_room_for_another_request(server):
    """With no queue, a request is refused unless a slot is free when it comes."""
    server.idle()
    embedding = server.send("/v1/embeddings", {"input": [random_tokens(100, seed) for seed in range(300)]})
    while not server.metrics()["requests_running"]:
        assert not select.select([embedding.sock], [], [], 0)[0], "the texts were done before they were seen running"
    statuses = [server.call(COMPLETE, {"prompt": "a", "max_tokens": 1})[0] for _ in range(5)]
    assert statuses == [200] * 5
    assert len(json.loads(embedding.getresponse().read())["data"]) == 300
    embedding.close()


def test_limits_are_named(server):
    for path, name in ((CHAT, "stop"), (COMPLETE, "stop"), ("/completion", "stop"), (MESSAGES, "stop_sequences")):
        assert server.refusal(path, LEAST[path] | {name: ["a"] * 33}).startswith(f"{name}: List should have at most 32")
        assert "at most 256" in server.refusal(path, LEAST[path] | {name: ["a" * 257]})
    assert "at most 10000" in server.refusal(RESPONSES, {"input": [{"role": "assistant", "content": "a"}] * 50_000})
    parts = [{"type": "text", "text": "a"}] * 50_001
    assert "50000 parts" in server.refusal(MESSAGES, {"messages": [{"role": "user", "content": parts}]})
    results = [{"type": "tool_result", "tool_use_id": "a"}] * 10_001
    assert "at most 10" in server.refusal(MESSAGES, {"messages": [*HELLO, {"role": "user", "content": results}]})
