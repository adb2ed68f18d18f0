"""Checks messages and tools in OpenAI's shapes, and converts them to the plain form that chat templates expect."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from syclama.llm.cut_json import read_cut_object
from syclama.llm.image_parts import ImageData, image_of, is_image_part
from syclama.llm.request import BadRequest

# Each role that a message may have, and the one by which templates know it.
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
# Claude Code starts its system text with this line, which differs in each request and would leave nothing to reuse.
_BILLING = re.compile(r"\A\s*x-anthropic-billing-header:(?:(?: *\w+=[^;\s]*;)+|.*)\s*", re.IGNORECASE)
_MAX_DEPTH = 300


def without_billing(system: str) -> str:
    return _BILLING.sub("", system)


def well_formed(value: Any, depth: int = 0) -> Any:
    """Replaces each lone surrogate in a value's strings with U+FFFD. Cutting an emoji in half leaves one."""
    if depth > _MAX_DEPTH:
        raise BadRequest(f"a message or a tool is nested more than {_MAX_DEPTH} levels deep")
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, Mapping):
        return {well_formed(key): well_formed(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [well_formed(item, depth + 1) for item in value]
    return value


def _text_of_part(part: Any) -> str:
    match part:
        case {"text": str(text)} | {"refusal": str(text)}:
            return text
    raise BadRequest("a message's content must be text, or a list of parts that are text or images", "messages")


def _text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, Sequence) else [None]
    return "\n".join(_text_of_part(part) for part in parts)


def _has_images(content: Any) -> bool:
    return isinstance(content, list | tuple) and any(map(is_image_part, content))


def _parts_of(content: Sequence[Any]) -> list[dict[str, str]]:
    """Return the parts of a content that has images, without their data. Texts in a row become one."""
    parts = []
    for are_images, run in groupby(content, is_image_part):
        if are_images:
            parts += [{"type": "image"} for _ in run]
        else:
            parts.append({"type": "text", "text": _text_of(list(run))})
    return parts


def _arguments(given: Any) -> Mapping[str, Any]:
    """Templates need an object. A client cannot take a bad call out of its history, so none is refused."""
    if not given:
        return {}
    value = given
    if isinstance(given, str):
        try:
            value = json.loads(given)
        except (ValueError, RecursionError):
            value = read_cut_object(given)
    return value if isinstance(value, Mapping) else {"arguments": given}


def _call_id(number: int) -> str:
    """Mistral's templates want ids of nine characters."""
    return f"{number:09}"


def _call(given: Any, number: int) -> dict[str, Any]:
    if hasattr(given, "arguments"):  # A reply's own calls may be passed back as they are.
        given = {"id": _call_id(number), "function": {"name": given.name, "arguments": given.arguments}}
    match given:
        case {"function": {"name": str(name), **rest}}:
            arguments = _arguments(rest.get("arguments"))
        case {"custom": {"name": str(name), "input": str(text)}}:
            arguments = {"input": text}
        case _:
            raise BadRequest("each of a message's tool_calls needs a function with a name", "messages")
    return {"id": given.get("id", ""), "type": "function", "function": {"name": name, "arguments": arguments}}


def _message(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str) or given["role"] not in _ROLES:
        raise BadRequest(f"each message must be a dict whose role is one of {', '.join(_ROLES)}", "messages")
    message = {key: given[key] for key in ("name", "reasoning_content", "tool_call_id") if given.get(key) is not None}
    message["role"] = _ROLES[given["role"]]
    if not _has_images(given.get("content")):
        message["content"] = _text_of(given.get("content") or given.get("refusal"))
    elif message["role"] in ("user", "tool"):
        message["content"] = _parts_of(given["content"])
    else:
        role = given["role"]
        raise BadRequest(f"a message of the role {role} cannot hold an image; put it in a user's message", "messages")
    if message["role"] == "system":
        message["content"] = without_billing(message["content"])

    # The older form of calls has one in a message, and no ids.
    calls = given.get("tool_calls") or []
    if not calls and given.get("function_call"):
        calls = [{"id": _call_id(0), "function": given["function_call"]}]
    if given["role"] == "function":
        message.setdefault("tool_call_id", _call_id(0))
    if calls:
        message["tool_calls"] = [_call(call, number) for number, call in enumerate(calls)]

    if not message.get("reasoning_content") and isinstance(given.get("reasoning"), str):
        message["reasoning_content"] = given["reasoning"]  # This is vLLM's and OpenRouter's name for it.
    # gpt-oss's template refuses a message that has calls, content and reasoning all together.
    if message.get("reasoning_content") and not (calls and message["content"]):
        message["thinking"] = message["reasoning_content"]  # This is gpt-oss's name for it.
    return message


def plain_messages(given: Any) -> list[dict[str, Any]]:
    """Returns the messages with arguments as an object, and content as one string unless it has images."""
    if not isinstance(given, Sequence) or not given:
        raise BadRequest("messages must be a string, or a list of one message or more", "messages")
    return [well_formed(_message(message)) for message in given]


def images_of(given: Sequence[Any]) -> list[ImageData]:
    """Returns the data of each image, in order, from messages that `plain_messages` has accepted."""
    contents = [message["content"] for message in given if _has_images(message.get("content"))]
    return [image_of(part) for content in contents for part in content if is_image_part(part)]


def text_in(message: Mapping[str, Any]) -> str:
    """Returns the content of one of `plain_messages`, without its images."""
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def plain_tool(given: Any) -> dict[str, Any]:
    """Returns what the template is to show of a tool."""
    match given:
        case {"function": {"name": str(name), **rest}}:
            parameters = rest.get("parameters", {"type": "object", "properties": {}})
            function = {"name": name, "description": rest.get("description", ""), "parameters": parameters}
            return {"type": "function", "function": well_formed(function)}
    raise BadRequest('each tool must look like {"type": "function", "function": {"name": ...}}', "tools")
