"""Rewrites a conversation so that all of its text reaches the model, even if the chat template supports little.

If a template knows no tools, for example, a system message describes them, and their results become the user's words.
Each step does nothing where the template needs no help.
"""

import json
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from syclama.chat.capabilities import TemplateCapabilities
from syclama.chat.message import Message, text_message
from syclama.chat.syntax import BracketedSyntax, CallSyntax

# This key marks a user's message that had another role. It merges with the user's messages next to it.
_CONVERTED = "_converted"


def apply_polyfills(
    template: TemplateCapabilities, messages: Sequence[Message], tools: list[Any] | None
) -> list[Message]:
    """Return messages that the template can render. The caller's are not changed."""
    result = [dict(message) for message in messages]
    result = _fold_system_into_tool_results(template, result)
    result = _place_calls_and_results(template, result)
    if tools and not template.supports_tools:
        system_text = result.pop(0)["content"] if result[0]["role"] == "system" else ""
        description = _describe_tools(template.syntax.calls, tools)
        result.insert(0, text_message("system", _join(system_text, description)))
    result = _convert_system_messages(template, result)
    return _merge_user_messages(template, result)


def _fold_system_into_tool_results(template: TemplateCapabilities, messages: list[Message]) -> list[Message]:
    """Move each system message of a tool loop into the result beside it, if the template cannot render it there.

    As the user's words it would start a new turn, and templates drop the reasoning of earlier turns.
    """
    result: list[Message] = []
    for message in messages:
        follows_tool_result = bool(result) and result[-1]["role"] == "tool"
        if message["role"] == "system" and follows_tool_result and not template.supports_later_system:
            result[-1]["content"] = _join(result[-1]["content"], message["content"])
            continue
        if message["role"] == "tool":
            while len(result) > 1 and result[-1]["role"] == "system" and not template.supports_later_system:
                message["content"] = _join(result.pop()["content"], message["content"])
        result.append(message)
    return result


def _place_calls_and_results(template: TemplateCapabilities, messages: list[Message]) -> list[Message]:
    """Put each tool's result where the template renders it. If it has no syntax for calls, write them as content."""
    result: list[Message] = []
    name_by_call_id: dict[Any, str] = {}
    unanswered_names: list[str] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            name_by_call_id |= {call.get("id"): call["function"]["name"] for call in calls}
            unanswered_names = [call["function"]["name"] for call in calls]
            if template.syntax.is_generic:
                _write_calls_as_content(template.syntax.calls, message)
        if message["role"] != "tool":
            result.append(message)
            continue

        # A result that has neither a name nor a known id answers the calls in their order.
        next_in_order = unanswered_names.pop(0) if unanswered_names else ""
        name = message.get("name") or name_by_call_id.get(message.get("tool_call_id") or None, next_in_order)
        if template.tool_result_place == "tool message":
            if name:
                message["name"] = name
            result.append(message)
        elif template.tool_result_place == "calling message" and result and result[-1].get("tool_calls"):
            result[-1].setdefault("tool_responses", []).append({"name": name, "response": message["content"]})
        else:
            result.append(_as_user_message(f"The tool {name} returned:\n{message['content']}"))
    return result


def _write_calls_as_content(syntax: CallSyntax, message: Message) -> None:
    functions = [call["function"] for call in message.pop("tool_calls")]
    text = syntax.render([(function["name"], function["arguments"]) for function in functions])
    message["content"] = _join(message["content"], text, separator="\n")


def _describe_tools(syntax: CallSyntax, tools: list[Any]) -> str:
    """Return the text of a system message that offers the tools to the model."""
    listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    how_to_call = ""
    if syntax.arguments == BracketedSyntax():  # We can write an example only if the arguments are plain JSON.
        example = syntax.render([("TOOL_NAME", {"PARAMETER": "VALUE"})]).strip()
        how_to_call = f" To call, reply in exactly this form:\n{example}"
    return (
        f"You have these tools, which you can call as functions:\n<tools>\n{listed}\n</tools>\n\n"
        f"Whenever one of them can do what the user asks, call it, and add no other text.{how_to_call}\n"
        "You will be given the result. If no tool suits the request, answer in your own words."
    )


def _convert_system_messages(template: TemplateCapabilities, messages: list[Message]) -> list[Message]:
    """Merge the leading system messages if only one is allowed, and turn those that cannot be rendered into user's."""
    leading = list(takewhile(_is_system, messages))
    rest = messages[len(leading) :]
    has_later_system = len(leading) > 1 or any(map(_is_system, rest))
    if has_later_system and not template.supports_later_system:
        if leading:
            leading = [text_message("system", "\n\n".join(message["content"] for message in leading))]
        rest = [_as_user_message(message["content"]) if _is_system(message) else message for message in rest]
    if leading and not template.supports_system:
        leading = [_as_user_message(message["content"]) for message in leading]
    return leading + rest


def _merge_user_messages(template: TemplateCapabilities, messages: list[Message]) -> list[Message]:
    """Merge two user's messages in a row if one of them had another role, or if roles must alternate."""
    result: list[Message] = []
    previous_is_converted = False
    for message in messages:
        is_converted = message.pop(_CONVERTED, False)
        repeats_user = bool(result) and result[-1]["role"] == message["role"] == "user"
        if repeats_user and (is_converted or previous_is_converted or template.requires_alternating_roles):
            result[-1] = text_message("user", _join(result[-1]["content"], message["content"]))
        else:
            result.append(message)
        previous_is_converted = is_converted
    return result


def _is_system(message: Message) -> bool:
    return message["role"] == "system"


def _as_user_message(content: str) -> Message:
    return text_message("user", content) | {_CONVERTED: True}


def _join(first: str, second: str, separator: str = "\n\n") -> str:
    """Join two texts, leaving out one that is empty."""
    return separator.join(text for text in (first, second) if text)
