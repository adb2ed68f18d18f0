"""Checks that a template's syntax is inferred, that replies in it are parsed, and that calls fit their schemas."""

import functools
import json
from itertools import chain
from typing import Literal

import pydantic
import pytest

import gguf_io
import syclama
from syclama.chat import ChatTemplate, ReplyParser, Tool
from syclama.grammar.schema import Schema
from syclama.llm.request import ChatRequest
from syclama.tokenizer import Tokenizer
from tests.support.models import edited_copy
from tests.support.templates import HEADED, TEMPLATES

SOURCES = TEMPLATES | {"headed": HEADED}
USER = {"role": "user", "content": "Go"}
KINDS = {"text": {"type": "string"}, "n": {"$ref": "#/$defs/n"}, "days": {"items": {"type": "string"}}}
KINDS |= {"warm": {"enum": [True, False]}, "note": {"type": ["string", "null"]}, "code": {"oneOf": [{"enum": ["7"]}]}}
SCHEMA = {"type": "object", "properties": KINDS, "$defs": {"n": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("write", "write_all")]
# A string argument may hold any syntax's closing markers.
MARKERS = '</tool_call> </function> </parameter> </value> </arg> <tool_call|> [TOOL_CALLS] <|done|> "}} é🦙\n\\n '
ARGUMENTS = {"text": f"end it with {MARKERS}", "n": None, "days": ["a", "b"], "warm": True, "note": "12", "code": "7"}
JSON = '{"text": "12", "n": 3}'
CALL = ("call", JSON, "write")
THOUGHT = ("reasoning", "Hm,\nso.", "")
SAID = ("content", "Let me <see>.", "")
XML = "<function=write>\n<parameter=text>\n12\n</parameter>\n<parameter=n>\n3\n</parameter>\n</function>"
OBJECT = f'{{"name": "write", "arguments": {JSON}}}'
# Each case has the name of a template, a reply, and the parts that the reply must be parsed into.
REPLIES = [
    ("object", f"<think>\nHm,\nso.\n</think>\n\nLet me <see>.\n<tool_call>{OBJECT}</tool_call>", [THOUGHT, SAID, CALL]),
    ("object", "<tool_call>{oops}</tool_call>", [("content", "<tool_call>{oops}</tool_call>", "")]),
    ("object", " Write <think> here ", [("content", " Write <think> here ", "")]),
    ("object", f"<think>Hm,\nso.<tool_call>{OBJECT}</tool_call>", [THOUGHT, CALL]),
    ("object", f"<think><tool_call>{OBJECT}</think>Let me <see>.", [("reasoning", f"<tool_call>{OBJECT}", ""), SAID]),
    ("object", f' \n<tool_call> {{"type": "function", "name": "write", "parameters": {JSON}, "id": 1}}', [CALL]),
    ("object", "<tool_call>{'arguments': {'text': '12', 'n': 3}, 'name': 'write'}</tool_call>", [CALL]),
    ("object", f'<tool_call>{{"function": {{"name": "write", "arguments": {json.dumps(JSON)}}}}}</tool_call>', [CALL]),
    ("object", f"Let me <see>.\n{OBJECT}", [SAID, CALL]),
    ("object", f"<tool_call>{OBJECT[:-9]}", [("content", f"<tool_call>{OBJECT[:-9]}", "write")]),
    ("bare", '{"name": "Ada"}', [("content", '{"name": "Ada"}', "")]),
    ("bare", '{"name": "write"}', [("content", '{"name": "write"}', "")]),
    ("named", f"Let me <see>.[TOOL_CALLS]write[CALL_ID]a[ARGS]{JSON}", [SAID, CALL]),
    ("xml", f"Let me <see>. {XML}\n</tool_call>{XML}", [SAID, CALL, CALL]),
    ("xml", f"<think>Hm,\nso.\n<tool_call>{XML.replace(chr(10), '')}", [THOUGHT, CALL]),
    (
        "headed",
        "<|channel|>analysis<|message|>Hm,\nso.<|end|><|start|>assistant<|channel|>final<|message|>Let me <see>.",
        [THOUGHT, SAID],
    ),
    ("headed", f"<|channel|>commentary to=functions.write <|constrain|>json<|message|>{JSON}", [CALL]),
]


@pytest.fixture(scope="module")
def template(tiny):
    file = gguf_io.read(tiny.path)
    return functools.cache(lambda name: ChatTemplate(file, Tokenizer(file), SOURCES.get(name, name)))


def pieces_of(template, text, step):
    """Push a reply `step` characters at a time. Return the parts that came while it streamed, and those at its end."""
    parser = ReplyParser(template.syntax, tools=dict.fromkeys(("write", "write_all"), Tool(Schema(SCHEMA))))
    streamed = []
    for start in range(0, len(text), step):
        streamed += parser.push(text[start : start + step])
    return streamed, parser.finish()


def parsed(template, text, step):
    """Return a reply's complete calls, and its reasoning and content with consecutive pieces joined."""
    parts = []
    for kind, piece, name in chain(*pieces_of(template, text, step)):
        if kind in ("begin", "arguments"):
            continue
        if kind != "call" and parts and parts[-1][0] == kind:
            piece = parts.pop()[1] + piece
        parts.append((kind, piece, name))
    return parts


def written(template, *calls):
    """Return the text that the template renders for calls, which are given as (name, arguments)."""
    message = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "abcdefghi", "function": {"name": n, "arguments": a}} for n, a in calls],
    }
    before, after = (template.render(messages, TOOLS).text for messages in ([USER], [USER, message, USER]))
    return after[len(before) :].partition("</s>")[0]


@pytest.mark.parametrize(("name", "text", "expected"), REPLIES)
def test_replies_parse_alike_however_they_are_cut(template, name, text, expected):
    assert [parsed(template(name), text, step) for step in (1, 3, 7, 999)] == [expected] * 4


@pytest.mark.parametrize("name", SOURCES)
def test_what_a_template_writes_is_read_back_typed_and_as_it_comes(template, name):
    chat_template = template(name)
    calls = [("write_all", ARGUMENTS)]
    if name not in ("bare", "headed"):  # These two render only one call in a message.
        calls.append(("write", {}))
    assert chat_template.syntax.is_generic == (name == "generic")
    text = written(chat_template, *calls).replace(chat_template.render([USER]).guard, "")
    for step in (1, 999):
        assert [(tool, json.loads(arguments)) for _, arguments, tool in parsed(chat_template, text, step)] == calls

    # A string argument streams before it has ended.
    early, _ = pieces_of(chat_template, text[: text.index("it with") + 7], 1)
    assert early[0] == ("begin", "", "write_all")
    assert "".join(part.text for part in early).endswith('"end it with')


class Place(pydantic.BaseModel):
    """A part of an order."""

    model_config = {"extra": "forbid"}
    floor: int = pydantic.Field(ge=-1, le=9)
    room: Literal["hall", "den"] | None = None


class Order(pydantic.BaseModel):
    """A tool's arguments."""

    model_config = {"extra": "forbid"}
    on: bool
    colour: Literal["red", "12"]
    places: list[Place] = pydantic.Field(min_length=1, max_length=2)
    code: str = pydantic.Field("ab", pattern="^[a-c]{2}$")
    level: int | None = pydantic.Field(None, ge=0, le=5)


@pytest.mark.parametrize("name", SOURCES)
def test_a_random_model_keeps_to_a_tools_schema(tiny, tmp_path, name):
    (tmp_path / "template").write_text(SOURCES[name])
    llm = syclama.LLM(tiny.model, chat_template_file=tmp_path / "template", max_tokens=900, top_k=0, min_p=0)
    tools = [{"function": {"name": each, "parameters": Order.model_json_schema()}} for each in ("lamp", "lamps")]
    for seed, choice in enumerate(["required", tools[0], tools[1]]):
        reply = llm.chat("Go", tools=tools, tool_choice=choice, parallel_tool_calls=False, seed=seed)
        assert len(reply.tool_calls) == 1, llm.model.detokenize(reply.tokens)[:300]
        Order.model_validate_json(json.dumps(reply.tool_calls[0].arguments), strict=True)


# This template needs the user and the assistant to alternate, and takes no other role.
FUSSY = """{% for m in messages %}{% if m.role != ["user", "assistant"][loop.index0 % 2] %}{{ raise_exception("No") }}
{% endif %}{{ m.role }}: {{ m.content }}{% endfor %}"""
# Like Gemma 4's first template, this one renders a tool's result only inside the message that called it.
RESPONSES = (
    TEMPLATES["quoted"]
    .replace("in messages", 'in messages if m.role != "tool"')
    .replace(
        "</s>{% endfor %}",
        "{% for r in m.tool_responses %}<|result>{{ r.name }}={{ r.response }}{% endfor %}</s>{% endfor %}",
    )
)


@pytest.mark.parametrize("source", ["headed", "generic", "xml", FUSSY, RESPONSES])
def test_every_message_reaches_the_model(tiny, tmp_path, source):
    (tmp_path / "template").write_text(SOURCES.get(source, source))
    call = {
        "role": "assistant",
        "tool_calls": [{"id": "a", "function": {"name": "write", "arguments": {"text": "w4"}}}],
    }
    roles = "system", "developer", "user", "user", None, "tool", "assistant", "system", "user"
    messages = [
        {"role": role, "content": f"w{n}", "tool_call_id": "a"} if role else call for n, role in enumerate(roles)
    ]
    input_processor = syclama.LLM(tiny.model, chat_template_file=tmp_path / "template")._engine.input_processor
    text = input_processor.render(ChatRequest(messages=messages, tools=TOOLS)).text
    places = [text.index(f"w{n}") for n in range(len(roles))]
    assert places == sorted(places)
    assert "write_all" in text
    assert source != RESPONSES or "<|result>write=w5" in text


def test_a_files_template_for_tools_and_a_last_message_to_continue(tiny, tmp_path):
    keys = {"tokenizer.chat_template": TEMPLATES["generic"], "tokenizer.chat_template.tool_use": TEMPLATES["xml"]}
    llm = syclama.LLM(edited_copy(tiny.path, tmp_path / "model.gguf", keys), temperature=0, max_tokens=6)
    assert "<s>tools" in llm._engine.input_processor.render(ChatRequest(messages=[USER], tools=TOOLS)).text
    billed = {"role": "system", "content": "x-anthropic-billing-header: cc_version=2.1; cch=f00;\nBe brief"}
    reply = llm.chat([billed, USER, {"role": "assistant", "content": "It was"}])
    assert reply.text == llm.complete("system\nBe brief</s><s>user\nGo</s><s>assistantIt was").text
