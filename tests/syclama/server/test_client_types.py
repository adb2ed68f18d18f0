"""Tests all that the `openai` and `anthropic` packages may send, and all that we answer, against their types."""

import json
import re

import anthropic.types
import openai.types
import pytest
from anthropic.types.beta import message_create_params as beta_message_params
from openai.types import chat, responses
from pydantic import TypeAdapter

from tests.support.client_types import requests
from tests.support.server import serving
from tests.support.templates import ONE_SYSTEM

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
PARAMETERS = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
PARAMETERS["additionalProperties"] = False
NO_MATCH = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
PATCH = 'say "é"\n\\ 🦙'
GRAMMAR = {"syntax": "regex", "definition": r'say "é"\n\\ 🦙'}
N_CTX = 1024


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    template = tmp_path_factory.mktemp("served") / "template"
    template.write_text(ONE_SYSTEM)
    with serving(
        "-m", tiny.path, "--chat-template-file", template, "-c", N_CTX, "--temp", 0, "--pooling", "mean"
    ) as running:
        yield running


def validated(kind, value):
    return TypeAdapter(kind).validate_json(json.dumps(value), strict=True)


def validated_events(kind, events):
    adapter = TypeAdapter(kind)
    return [adapter.validate_json(json.dumps(each), strict=True) for each in events if each.get("type") != "ping"]


# For each route: the type of its requests, the least body, and the labels of the variants that must be refused.
# A refusal must have the first group that matched in its message. Every other variant must be accepted.
MESSAGES_REFUSED = (
    r"messages\[\w+\]\.content\[(image|document|container_upload|compaction)\]"
    r"|(container|mcp_servers|compaction)|(resumption)\[enabled|(thread)\[continue|output_config\.(task_budget)"
    r"|(context_management)\.edits\[(?:clear_tool_uses|compact)"
    r"|tools\[((?:bash|text_editor|memory|computer|browser|mcp)\w+)\]|tools\[custom\]\.(allowed_callers)=code"
)
ROUTES = {
    "chat": (
        "/apply-template",
        chat.completion_create_params.CompletionCreateParamsBase,
        {"messages": HELLO},
        r"(audio|moderation|web_search_options)|(modalities)=audio|messages\[assistant\]\.(audio)"
        r"|messages\[user\]\.(content)\[(?:image_url|input_audio|file)\]",
    ),
    "completions": (
        "/v1/completions",
        openai.types.completion_create_params.CompletionCreateParamsBase,
        {"prompt": "a", "max_tokens": 1},
        r"(suffix)",
    ),
    "embeddings": ("/v1/embeddings", openai.types.EmbeddingCreateParams, {"input": "a"}, r"(?!)"),
    "responses": (
        f"{RESPONSES}/input_tokens",
        responses.response_create_params.ResponseCreateParamsBase,
        {"input": HELLO},
        r"(background|context_management|conversation|moderation|previous_response_id|prompt)\b"
        r"|reasoning\.(experimental|mode(?!=standard))|input\[(compaction|compaction_trigger|item_reference)\]"
        r"|input\[configuration_update\]\.(text|tools)"
        r"|input\[\w+\]\.content\[(input_(?:image|file|audio|video))"
        r"|(?:input\[\w+\]\.)?tools\[(computer|local_shell|shell|apply_patch|video_read)"
        r"|.*tools\[(?:function|custom)\]\.(async|allowed_callers(?==programmatic))"
        r"|(tool_choice)\[(?!function|custom|allowed_tools)",
    ),
    "messages": (
        f"{MESSAGES}/count_tokens",
        anthropic.types.message_create_params.MessageCreateParamsBase,
        {"messages": HELLO},
        MESSAGES_REFUSED,
    ),
    "beta messages": (
        f"{MESSAGES}/count_tokens",
        beta_message_params.MessageCreateParamsBase,
        {"messages": HELLO},
        MESSAGES_REFUSED,
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_all_that_a_client_may_send_is_accepted_or_refused_by_name(server, route):
    path, kind, least, refused = ROUTES[route]
    wrong = []
    for label, fields in requests(kind, depth=1):
        if label.startswith("tool_choice[allowed_tools]"):  # Its type leaves the tools open. Another test has them.
            continue
        body = least | fields
        for name in ("messages", "input"):  # An item comes after a question, as it would in a conversation.
            if isinstance(least.get(name), list) and isinstance(fields.get(name), list):
                body[name] = HELLO + fields[name]
        status, text = server.call(path, body)
        if match := re.match(refused, label):
            named = next(filter(None, match.groups()))
            is_right = status == 400 and named in json.loads(text)["error"]["message"]
        else:
            is_right = status == 200
        if not is_right:
            wrong.append((label, status, text[:200]))
    assert not wrong


def test_models_and_errors(server):
    listed = json.loads(server.call("/v1/models")[1])
    (card,) = listed["data"]
    assert validated(openai.types.Model, card).id == validated(anthropic.types.ModelInfo, card).id == listed["last_id"]
    assert (card["max_input_tokens"], listed["has_more"]) == (N_CTX, False)
    headers = {"x-api-key": "key", "anthropic-version": "2023-06-01"}
    for request in (
        ("/v1/models/other", None, headers),
        ("/v1/models", None, headers | {"x-api-key": "wrong"}),
        (MESSAGES, {}, headers),
        (MESSAGES, b"", headers | {"Content-Length": str(65 << 20)}),
    ):
        status, text = server.call(*request)
        assert status >= 400 and validated(anthropic.types.ErrorResponse, json.loads(text)).error.message


def test_completions_and_embeddings(server):
    body = {"prompt": "It was", "max_tokens": 3, "logprobs": 2, "n": 2}
    assert len(validated(openai.types.Completion, server.post("/v1/completions", body)).choices) == 2
    # The package has no type for the chunks before the last, which have no finish_reason at OpenAI either.
    last = server.post("/v1/completions", body | {"stream": True})[-1]
    assert validated(openai.types.Completion, last).choices[0].finish_reason == "length"
    embedded = validated(openai.types.CreateEmbeddingResponse, server.post("/v1/embeddings", {"input": ["a", "b"]}))
    assert [each.index for each in embedded.data] == [0, 1]


def chat_both_ways(server, **fields):
    """Return the whole answer, and the deltas and the last reason of its stream."""
    body = {"messages": HELLO, "max_tokens": 80, "stream_options": {"include_usage": True}} | fields
    whole = validated(chat.ChatCompletion, server.post(CHAT, body))
    *chunks, totals = validated_events(chat.ChatCompletionChunk, server.post(CHAT, body | {"stream": True}))
    assert totals.usage.completion_tokens_details == whole.usage.completion_tokens_details
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    return whole, [chunk.choices[0].delta for chunk in chunks]


def test_chat_reasoning_tokens(server):
    whole, deltas = chat_both_ways(server, reasoning_effort="low", max_tokens=6, logprobs=True, top_logprobs=2)
    assert whole.usage.completion_tokens_details.reasoning_tokens == 6
    assert (
        "".join(getattr(each, "reasoning_content", "") for each in deltas) == whole.choices[0].message.reasoning_content
    )


def test_chat_custom_tool(server):
    tool = {"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}}
    choice = {"type": "custom", "custom": {"name": "patch"}}
    whole, deltas = chat_both_ways(server, tools=[tool], tool_choice=choice)
    (call,) = whole.choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", PATCH)
    assert "".join(piece.custom["input"] for each in deltas for piece in each.tool_calls or ()) == PATCH


def test_chat_allowed_tools(server):
    tools = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("lamp", "fan")]
    prompts = set()
    for tool in tools:
        name = tool["function"]["name"]
        allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": name}}]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        whole, _ = chat_both_ways(server, tools=tools, tool_choice=choice, parallel_tool_calls=False)
        assert [call.function.name for call in whole.choices[0].message.tool_calls] == [name]
        prompts.add(
            server.post("/apply-template", {"messages": HELLO, "tools": tools, "tool_choice": choice})["prompt"]
        )
    assert len(prompts) == 1


def test_chat_with_the_older_functions(server):
    functions = [{"name": "lamp", "parameters": PARAMETERS}]
    whole, deltas = chat_both_ways(server, functions=functions, function_call={"name": "lamp"})
    (choice,) = whole.choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, choice.message.tool_calls) == ("function_call", "lamp", None)
    assert list(json.loads(call.arguments)) == ["on"]
    assert "".join(each.function_call.arguments for each in deltas if each.function_call) == call.arguments


def response_both_ways(server, **fields):
    """Return the whole response, and the events of its stream."""
    body = {"input": "Hello", "max_output_tokens": 80} | fields
    whole = validated(responses.Response, server.post(RESPONSES, body))
    events = validated_events(responses.ResponseStreamEvent, server.post(RESPONSES, body | {"stream": True}))
    assert [item.type for item in events[-1].response.output] == [item.type for item in whole.output]
    return whole, events


def test_a_response_echoes_its_request_and_counts_its_tokens(server):
    tools = [{"type": "function", "name": "lamp", "parameters": PARAMETERS, "strict": True}, {"type": "web_search"}]
    fields = {"instructions": "Be brief", "tools": tools, "tool_choice": "none", "metadata": {"a": "b"}}
    whole, _ = response_both_ways(server, **fields, max_output_tokens=4, reasoning={"effort": "low"})
    assert whole.model_dump(include=set(fields), exclude_unset=True) == fields
    usage = whole.usage
    assert (
        usage.input_tokens_details.cached_tokens + usage.input_tokens_details.cache_write_tokens == usage.input_tokens
    )
    assert usage.output_tokens_details.reasoning_tokens == 4
    counted = server.post(f"{RESPONSES}/input_tokens", fields | {"input": "Hello", "reasoning": {"effort": "low"}})
    assert validated(responses.InputTokenCountResponse, counted).input_tokens == usage.input_tokens


@pytest.mark.parametrize("thinking", [{}, {"reasoning": {"effort": "low"}, "reasoning_budget": 3}])
def test_a_responses_log_probabilities_are_those_of_its_text(server, thinking):
    fields = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "grammar": 'root ::= "It is é 🦙"'}
    whole, events = response_both_ways(server, **fields, **thinking)
    (part,) = whole.output[-1].content
    assert b"".join(bytes(each.bytes) for each in part.logprobs).decode().strip() == part.text == "It is é 🦙"
    assert all(len(each.top_logprobs) == 2 for each in part.logprobs)
    streamed = [each.token for event in events if event.type == "response.output_text.delta" for each in event.logprobs]
    assert streamed == [each.token for each in part.logprobs]


@pytest.mark.parametrize(
    "grammar", [GRAMMAR, {"syntax": "lark", "definition": f"start: {json.dumps(PATCH, ensure_ascii=False)}"}]
)
def test_a_responses_custom_tool(server, grammar):
    tools = [{"type": "custom", "name": "patch", "format": {"type": "grammar"} | grammar}]
    whole, events = response_both_ways(server, tools=tools, tool_choice={"type": "custom", "name": "patch"})
    *pieces, done = (event for event in events if event.type.startswith("response.custom_tool_call_input"))
    assert whole.output[0].input == done.input == "".join(piece.delta for piece in pieces) == PATCH
    assert len(pieces) > 1


def test_a_responses_allowed_tools(server):
    functions = [{"type": "function", "name": name, "parameters": PARAMETERS} for name in ("lamp", "fan")]
    tools = [{"type": "namespace", "name": "home", "description": "", "tools": functions}]
    for name in ("lamp", "fan"):
        choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": name}]}
        whole, _ = response_both_ways(server, tools=tools, tool_choice=choice, parallel_tool_calls=False)
        assert [(call.namespace, call.name) for call in whole.output] == [("home", name)]


def message_both_ways(server, **fields):
    """Return the whole message, and the deltas of the blocks in its stream."""
    body = {"messages": HELLO, "max_tokens": 80} | fields
    whole = validated(anthropic.types.Message, server.post(MESSAGES, body))
    events = validated_events(anthropic.types.RawMessageStreamEvent, server.post(MESSAGES, body | {"stream": True}))
    assert events[-2].delta.stop_reason == whole.stop_reason
    return whole, [event.delta for event in events if event.type == "content_block_delta"]


def test_thinking_is_signed_and_keeps_to_its_budget(server):
    thinking = {"type": "enabled", "budget_tokens": 5}
    whole, deltas = message_both_ways(server, thinking=thinking, grammar='root ::= "Yes"')
    thought, said = whole.content
    assert thought.thinking and thought.signature and said.text == "Yes"
    assert whole.usage.output_tokens_details.thinking_tokens == 5
    kinds = [delta.type for delta in deltas]
    assert deltas[kinds.index("text_delta") - 1].signature == thought.signature


def test_omitted_thinking_comes_back_in_its_signature(server):
    shown, _ = message_both_ways(server, thinking={"type": "adaptive"}, max_tokens=5)
    omitted, deltas = message_both_ways(server, thinking={"type": "adaptive", "display": "omitted"}, max_tokens=5)
    assert omitted.content[0].thinking == "" and [delta.type for delta in deltas] == ["signature_delta"]

    def count(blocks):
        history = [*HELLO, {"role": "assistant", "content": [block.to_dict() for block in blocks]}]
        return server.post(f"{MESSAGES}/count_tokens", {"messages": history})["input_tokens"]

    assert count(omitted.content) == count(shown.content) > count([])


def test_a_message_tells_a_full_context_from_max_tokens(server):
    size = server.post(f"{MESSAGES}/count_tokens", {"messages": HELLO})["input_tokens"]
    long = [{"role": "user", "content": "Hello" + "\x01" * (N_CTX - size - 4)}]
    for max_tokens, reason in ((3, "max_tokens"), (9, "model_context_window_exceeded")):
        whole, _ = message_both_ways(server, messages=long, max_tokens=max_tokens, ignore_eos=True)
        assert whole.stop_reason == reason


def test_a_messages_tool_use(server):
    tools = [{"name": "lamp", "input_schema": PARAMETERS, "strict": True}]
    whole, deltas = message_both_ways(server, tools=tools, tool_choice={"type": "tool", "name": "lamp"})
    assert json.loads("".join(delta.partial_json for delta in deltas)) == whole.content[0].input


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": {"schema": NO_MATCH}}}),
        (MESSAGES, {"messages": HELLO, "output_config": {"format": {"type": "json_schema", "schema": NO_MATCH}}}),
        (RESPONSES, {"input": "a", "text": {"format": {"type": "json_schema", "name": "a", "schema": NO_MATCH}}}),
        ("/completion", {"prompt": "a", "json_schema": NO_MATCH}),
    ],
)
def test_an_answer_that_breaks_its_schema_is_an_error(server, path, fields):
    assert "uniqueItems" in server.refusal(path, fields)
    last = server.post(path, fields | {"stream": True})[-1]
    if path == RESPONSES:
        message = validated(responses.ResponseFailedEvent, last).response.error.message
    elif path == MESSAGES:
        message = validated(anthropic.types.ErrorResponse, last).error.message
    else:
        message = validated(openai.types.ErrorObject, last["error"]).message
    assert "uniqueItems" in message
