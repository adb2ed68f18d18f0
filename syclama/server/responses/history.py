"""Converts the input items of OpenAI's Responses API to messages in the format of chat completions."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field, model_validator

from syclama.server.bodies import MAX_TOOLS, Json, LenientBody, ListOf, name_set
from syclama.server.chats import NON_TEXT_PLACEHOLDER, Reasoning
from syclama.server.errors import HttpError
from syclama.server.responses.tools import Tool, full_name

_TEXT_TYPES = name_set("input_text output_text text reasoning_text summary_text refusal")
_SUPPORTED_TYPES = name_set(
    "message reasoning function_call function_call_output custom_tool_call custom_tool_call_output "
    "current_time_reminder configuration_update additional_tools tool_search_output"
)
# These items tell of what OpenAI's own server did. What the model made of it is in the text that follows them.
_SKIPPED_TYPES = name_set(
    "web_search_call file_search_call code_interpreter_call image_generation_call tool_search_call "
    "mcp_list_tools mcp_approval_request mcp_approval_response mcp_call clock_call clock_call_output "
    "program program_output reasoning_deadline "
    "video_metadata_call video_metadata_call_output video_read_call video_read_call_output"
)
# The client ran these tools for another model. They are shown as calls of functions.
_CLIENT_CALLS = name_set("local_shell_call shell_call apply_patch_call computer_call")
_CLIENT_OUTPUTS = frozenset(f"{kind}_output" for kind in _CLIENT_CALLS)


class Content(LenientBody):
    """A part of a message, of reasoning or of a tool's result."""

    type: str
    text: str = ""
    refusal: str = ""


class Item(LenientBody):
    """An item of any type. Each type uses a few of the fields."""

    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: str | ListOf[Content] = ""
    summary: ListOf[Content] = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = "{}"
    input: str = ""
    output: str | ListOf[Content] = ""
    current_time: str = ""
    reasoning: Reasoning | None = None
    tools: ListOf[Tool] | Json = Field(default_factory=list, max_length=MAX_TOOLS)

    @model_validator(mode="before")
    @classmethod
    def _normalize_type(cls, given: Any) -> Any:
        """Rewrite the calls of OpenAI's client tools as function calls, and keep only the type of unread items."""
        if not isinstance(given, dict):
            return given
        if not given.get("type") and given.get("role") is None and given.get("content") is None:
            return {"type": "item_reference"}  # A reference is the one item that may be only an id.
        kind = given.get("type") or "message"
        if not isinstance(kind, str) or kind in _SUPPORTED_TYPES:
            return given
        call_id = given.get("call_id") or given.get("id") or ""
        if kind in _CLIENT_CALLS:
            arguments = json.dumps(given.get("action") or given.get("operation") or given.get("actions") or {})
            name = kind.removesuffix("_call")
            return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}
        if kind in _CLIENT_OUTPUTS:
            output = given.get("output") or given.get("status") or ""
            if kind == "computer_call_output":
                output = NON_TEXT_PLACEHOLDER
            text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
            return {"type": "function_call_output", "call_id": call_id, "output": text}
        return {"type": kind}

    def unsupported(self) -> Iterator[str]:
        if self.type not in _SUPPORTED_TYPES and self.type not in _SKIPPED_TYPES:
            yield f"type={self.type}"
        if isinstance(self.tools, dict):
            yield "tools"
        if self.type == "configuration_update" and "text" in (self.model_extra or {}):
            yield "text"
        yield from super().unsupported()


def _text(content: str | Sequence[Content], is_result: bool = False) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content:
        if part.type not in _TEXT_TYPES and not is_result:
            raise HttpError(400, f"this model reads only text, and no part of the type {part.type[:40]}", "input")
        texts.append((part.text or part.refusal) if part.type in _TEXT_TYPES else NON_TEXT_PLACEHOLDER)
    return "\n".join(texts)


def _assistant_message(items: Sequence[Item]) -> Json:
    """Merge the items of one assistant turn, whose reasoning, text and calls each are an item of their own."""
    words = []
    thoughts = []
    calls = []
    for item in items:
        if item.type == "message":
            words.append(_text(item.content))
        elif item.type == "reasoning":
            thoughts.append(_text(item.content or item.summary))
        else:
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            function = {"name": full_name(item.namespace, item.name), "arguments": arguments}
            calls.append({"id": item.call_id, "function": function})
    return {
        "role": "assistant",
        "content": "\n".join(filter(None, words)),
        "reasoning_content": "\n".join(filter(None, thoughts)) or None,
        "tool_calls": calls,
    }


def to_chat_messages(items: Sequence[Item]) -> list[Json]:
    messages = []
    turn: list[Item] = []
    for item in items:
        if item.type in ("function_call_output", "custom_tool_call_output"):
            message = {"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output, is_result=True)}
        elif item.type == "current_time_reminder":
            message = {"role": "system", "content": f"The current time is {item.current_time}."}
        elif item.type == "message" and item.role != "assistant":
            message = {"role": item.role, "content": _text(item.content)}
        else:
            if item.type in ("message", "reasoning", "function_call", "custom_tool_call"):
                turn.append(item)
            continue
        if turn:
            messages.append(_assistant_message(turn))
            turn = []
        messages.append(message)
    if turn:
        messages.append(_assistant_message(turn))
    return messages
