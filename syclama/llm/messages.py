"""From messages and tools in OpenAI's shapes to what templates expect."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from syclama.llm.request import BadRequest

_ROLES = ("system", "developer", "user", "assistant", "tool")
# Claude Code starts its system text with this line, which differs in each request and would leave nothing to reuse.
_BILLING = re.compile(r"\A\s*x-anthropic-billing-header:(?:(?: *\w+=[^;\s]*;)+|.*)\s*", re.IGNORECASE)
_PASSED_ON = ("name", "reasoning_content", "tool_call_id")


def without_billing(system: str) -> str:
    return _BILLING.sub("", system)


def _text_of(content: Any) -> str:
    match content:
        case str() | None:
            return content or ""
        case [*parts] if all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
            return "\n".join(part["text"] for part in parts)
    raise BadRequest("a message's content must be text, or a list of parts that are text", "messages")


def _call(given: Any, number: int) -> dict[str, Any]:
    # A reply's own calls may be passed back as they are. Mistral's templates want ids of nine characters.
    if hasattr(given, "arguments"):
        given = {"id": f"{number:09}", "function": {"name": given.name, "arguments": given.arguments}}
    match given:
        case {"function": {"name": str(name), **rest}}:
            arguments = rest.get("arguments") or {}
        case _:
            raise BadRequest("each of a message's tool_calls needs a function with a name", "messages")
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise BadRequest("the arguments of a call are not JSON", "messages", detail=name) from None
    return {"id": given.get("id", ""), "type": "function", "function": {"name": name, "arguments": arguments}}


def _message(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
        raise BadRequest(f"each message must be a dict whose role is one of {', '.join(_ROLES)}", "messages")
    message = {key: given[key] for key in _PASSED_ON if given.get(key) is not None}
    message["role"] = "system" if given["role"] == "developer" else given["role"]
    message["content"], calls = _text_of(given.get("content")), given.get("tool_calls") or ()
    if message["role"] == "system":
        message["content"] = without_billing(message["content"])
    if message.get("reasoning_content") and not (calls and message["content"]):
        message["thinking"] = message["reasoning_content"]  # gpt-oss's name for it
    return message | ({"tool_calls": [_call(call, number) for number, call in enumerate(calls)]} if calls else {})


def plain_messages(given: Any) -> list[dict[str, Any]]:
    """With content as one string, and arguments as an object."""
    if not isinstance(given, Sequence) or not given:
        raise BadRequest("messages must be a string, or a list of one message or more", "messages")
    return [_message(message) for message in given]


def plain_tool(given: Any) -> dict[str, Any]:
    match given:
        case {"function": {"name": str(name), **rest}}:
            parameters = rest.get("parameters", {"type": "object", "properties": {}})
            function = {"name": name, "description": rest.get("description", ""), "parameters": parameters}
            return {"type": "function", "function": function}
    raise BadRequest('each tool must look like {"type": "function", "function": {"name": ...}}', "tools")


def forced_call(choice: Any, names: Collection[str]) -> str | None:
    """The tool that must be called, "" if it may be any, or None if no call is needed."""
    match choice:
        case "auto" | "none":
            return None
        case "required" if names:
            return next(iter(names)) if len(names) == 1 else ""
        case {"function": {"name": str(name)}} if name in names:
            return name
    raise BadRequest("tool_choice must be none, auto or required, or ask for a tool that is in tools", "tool_choice")
