"""Converts the input items of OpenAI's Responses API to messages in the format of chat completions."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field, model_validator

from syclama.server.bodies import MAX_TOOLS, Json, LenientBody, ListOf, name_set
from syclama.server.chat_completions import ImageUrl
from syclama.server.chats import Reasoning
from syclama.server.errors import HttpError
from syclama.server.images import NON_TEXT_PLACEHOLDER, ImageReader, Piece, content_of
from syclama.server.responses.tools import Tool, full_name

_TEXT_TYPES = name_set("input_text output_text text reasoning_text summary_text refusal")
_IMAGE_TYPES = name_set("input_image computer_screenshot image_url image")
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
    image_url: str | ImageUrl = ""  # Some clients send the object of chat completions here too.

    def image_texts(self) -> Sequence[str]:
        if self.type not in _IMAGE_TYPES:
            return ()
        return [self.image_url if isinstance(self.image_url, str) else self.image_url.url]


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
                screenshot = output if isinstance(output, dict) else {}
                part = {"type": "computer_screenshot", "image_url": screenshot.get("image_url")}
                return {"type": "function_call_output", "call_id": call_id, "output": [part]}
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


def _piece(part: Content, role: str, images: ImageReader) -> Piece:
    if part.type in _TEXT_TYPES:
        return part.text or part.refusal
    if urls := part.image_texts():
        return images.read(urls[0], role, part.type)
    if role == "tool":
        return NON_TEXT_PLACEHOLDER
    raise HttpError(400, f"this server reads only text and images, and no part of the type {part.type[:40]}", "input")


def _content(content: str | Sequence[Content], role: str, images: ImageReader) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return content_of((_piece(part, role, images) for part in content), "\n")


def _assistant_text(content: str | Sequence[Content], images: ImageReader) -> str:
    text = _content(content, "assistant", images)
    assert isinstance(text, str)  # The reader refuses an image from the assistant.
    return text


def _assistant_message(items: Sequence[Item], images: ImageReader) -> Json:
    """Merge the items of one assistant turn, whose reasoning, text and calls each are an item of their own."""
    words = []
    thoughts = []
    calls = []
    for item in items:
        if item.type == "message":
            words.append(_assistant_text(item.content, images))
        elif item.type == "reasoning":
            thoughts.append(_assistant_text(item.content or item.summary, images))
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


def to_chat_messages(items: Sequence[Item], images: ImageReader) -> list[Json]:
    messages = []
    turn: list[Item] = []
    for item in items:
        if item.type in ("function_call_output", "custom_tool_call_output"):
            message = {"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output, "tool", images)}
        elif item.type == "current_time_reminder":
            message = {"role": "system", "content": f"The current time is {item.current_time}."}
        elif item.type == "message" and item.role != "assistant":
            message = {"role": item.role, "content": _content(item.content, item.role, images)}
        else:
            if item.type in ("message", "reasoning", "function_call", "custom_tool_call"):
                turn.append(item)
            continue
        if turn:
            messages.append(_assistant_message(turn, images))
            turn = []
        messages.append(message)
    if turn:
        messages.append(_assistant_message(turn, images))
    return messages
