"""How each family of templates marks reasoning and tool calls."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Schemas = Mapping[str, Any]  # each tool's parameters, by its name
Calls = list[tuple[str, Any]]  # names and arguments


@dataclass(frozen=True)
class Dialect:
    name: str
    sign: str  # by which its templates are known
    call: tuple[str, str] | None = None  # the text before and after a call; none after it if the reply ends there
    parse: Callable[[str, Schemas], Calls] | None = None  # what lies between; ValueError if it is no call
    around_name: tuple[str, str] = ("", "")  # what a call has before and after its tool's name
    json_arguments: bool = True
    thinking: tuple[str, str] = ("<think>", "</think>")
    others: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.thinking, *(self.call or ()), *self.others)))


def _named(value: Any) -> tuple[str, Any]:
    match value:
        case {"name": str(name), **rest}:
            arguments = rest.get("arguments", rest.get("parameters", {}))
            return name, json.loads(arguments) if isinstance(arguments, str) else arguments
    raise ValueError("no name")


def _parse_json(text: str, schemas: Schemas) -> Calls:
    value = json.loads(text)
    return [_named(each) for each in (value if isinstance(value, list) else [value])]


def _parse_llama3(text: str, schemas: Schemas) -> Calls:
    # Any JSON answer may start like a call, so only a known tool makes it one.
    if (call := _named(json.loads('{"name":' + text)))[0] not in schemas:
        raise ValueError("no such tool")
    return [call]


def _parse_mistral(text: str, schemas: Schemas) -> Calls:
    name, marker, arguments = text.partition("[ARGS]")
    return [(name.partition("[CALL_ID]")[0].strip(), json.loads(arguments))] if marker else _parse_json(text, schemas)


def _parse_xml(text: str, schemas: Schemas) -> Calls:
    if not (function := re.match(r"\s*<function=([^>\s]+)>(.*)</function>\s*$", text, re.S)):
        raise ValueError("no function")
    arguments = {}
    for name, value in re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", function[2], re.S):
        match schemas.get(function[1]):
            case {"properties": {**known}} if "string" in str(_types(known.get(name))):
                arguments[name] = value
            case _:
                arguments[name] = _typed(value)
    return [(function[1], arguments)]


def _types(schema: Any) -> Any:
    return [schema.get("type"), *map(_types, schema.get("anyOf") or [])] if isinstance(schema, dict) else None


def _typed(text: str) -> Any:
    """Templates write values as JSON does, or as Python does."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _parse_gemma4(text: str, schemas: Schemas) -> Calls:
    """Its arguments are JSON with bare keys, and with a token for a quotation mark."""
    if not (call := re.fullmatch(r"\s*call:([^{]+)(\{.*\})\s*", text, re.S)):
        raise ValueError("no call")
    pieces = call[2].split('<|"|>')
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[::2] = (re.sub(r"(?<=[{,])\s*([^\s{}\[\],:\"][^{}\[\],:\"]*):", r'"\1":', bare) for bare in pieces[::2])
    return [(call[1].strip(), json.loads("".join(pieces)))]


def _parse_harmony(text: str, schemas: Schemas) -> Calls:
    header, _, arguments = text.partition("<|message|>")
    if not (recipient := re.search(r"to=functions\.([^\s<]+)", header)):
        raise ValueError("no recipient")
    return [(recipient[1], json.loads(arguments))]


HARMONY = Dialect(
    "gpt-oss",
    "<|channel|>",
    ("", "<|end|>"),
    _parse_harmony,
    ("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>"),
    thinking=("", "<|channel|>final<|message|>"),
    others=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"),
)
LLAMA3 = Dialect("Llama 3", '"parameters": ', ('{"name":', ""), _parse_llama3, (' "', '", "parameters": '))
_TAGS = "<tool_call>", "</tool_call>"
_MISTRAL = "[TOOL_CALLS]", ""
_THINK = "[THINK]", "[/THINK]"
DIALECTS = (
    HARMONY,
    Dialect(
        "Gemma 4",
        "<|tool_call>",
        ("<|tool_call>", "<tool_call|>"),
        _parse_gemma4,
        ("call:", "{"),
        json_arguments=False,
        thinking=("<|channel>thought", "<channel|>"),
        others=("<|channel>", '<|"|>'),
    ),
    Dialect("Qwen 3.5", "<function=", _TAGS, _parse_xml, ("\n<function=", ">\n"), json_arguments=False),
    Dialect("Qwen 2.5 and 3", "<tool_call>", _TAGS, _parse_json, ('\n{"name": "', '", "arguments": ')),
    Dialect("Mistral Small", "[ARGS]", _MISTRAL, _parse_mistral, ("", "[ARGS]"), True, _THINK, ("[ARGS]", "[CALL_ID]")),
    Dialect("Mistral", "[TOOL_CALLS]", _MISTRAL, _parse_mistral, ('[{"name": "', '", "arguments": '), True, _THINK),
    LLAMA3,
)


def dialect_of(template: str) -> Dialect:
    return next((dialect for dialect in DIALECTS if dialect.sign in template), Dialect("plain", ""))


def closing_of(opening: str) -> str:
    """The brackets that the start of a call leaves open."""
    return "".join({"{": "}", "[": "]"}[bracket] for bracket in reversed(re.findall(r"\[(?=\{)|\{", opening)))
