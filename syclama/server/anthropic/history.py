"""Converts the content blocks of Anthropic's messages to messages in the format of OpenAI's chat completions."""

import base64
import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field, model_validator

from syclama.llm.messages import without_billing
from syclama.server.bodies import Json, LenientBody, ListOf
from syclama.server.chats import NON_TEXT_PLACEHOLDER
from syclama.server.errors import HttpError

# These blocks tell of what Anthropic's own server did. What the model made of it is in the text that follows them.
_SKIPPED_TYPES = re.compile(r"\w+_tool_(use|result|listing)|redacted_thinking|fallback")
_TEXT_SIGNATURE_PREFIX = "syclama:"


def signature(thinking: str, is_omitted: bool) -> str:
    """Clients keep a block of thinking only if it is signed. If its text is omitted, the signature carries it."""
    if is_omitted:
        return _TEXT_SIGNATURE_PREFIX + base64.b64encode(thinking.encode()).decode()
    return base64.b64encode(hashlib.sha256(thinking.encode()).digest()).decode()


def _decode_base64(data: str) -> str:
    try:
        return base64.b64decode(data).decode(errors="replace")
    except ValueError:
        raise HttpError(400, "a document or a signature is not valid base64", "messages") from None


class Source(LenientBody):
    """Where a document's content is."""

    type: str
    media_type: str = ""
    data: str = ""
    content: "str | ListOf[Content]" = ""


class Content(LenientBody):
    """A block of any type. Each type uses a few of the fields."""

    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: "str | ListOf[Content]" = ""
    is_error: bool = False
    status: str = ""
    source: str | Source = ""
    title: str = ""
    context: str = ""
    tool_name: str = ""
    tool: Json = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _drop_fields_if_skipped(cls, given: Any) -> Any:
        match given:
            case {"type": str(kind)} if _SKIPPED_TYPES.fullmatch(kind):
                return {"type": kind}
        return given

    @property
    def reasoning(self) -> str:
        if self.signature.startswith(_TEXT_SIGNATURE_PREFIX):
            return _decode_base64(self.signature.removeprefix(_TEXT_SIGNATURE_PREFIX))
        return self.thinking


class SystemOutput(LenientBody):
    """The settings that a system message changes from there on."""

    effort: str | None = None


class Message(LenientBody):
    """A message of the conversation."""

    role: Literal["user", "assistant", "system"]
    content: str | ListOf[Content] = ""
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: SystemOutput | None = None

    @property
    def blocks(self) -> list[Content]:
        return [Content(type="text", text=self.content)] if isinstance(self.content, str) else self.content


def _document_text(source: str | Source, role: str) -> str | None:
    """Return a document's text, or None if it is not text."""
    if isinstance(source, str):
        return None
    if source.type == "text":
        return source.data
    if source.type == "content":
        return text_of(source.content, role)
    if source.type == "base64" and source.media_type.startswith("text/"):
        return _decode_base64(source.data)
    return None


def _block_text(block: Content, role: str) -> str:
    if block.type == "text":
        # Claude Code's billing line differs in each request, and would leave no prefix to reuse.
        return without_billing(block.text) if role == "system" else block.text
    if block.type == "search_result" and isinstance(block.source, str):
        return "\n".join(filter(None, (block.title, block.source, text_of(block.content, role))))
    if block.type == "document":
        text = _document_text(block.source, role)
        if text is not None:
            return "\n".join(filter(None, (block.title, block.context, text)))
    if block.type == "tool_reference":
        return f"The tool {block.tool_name} is available."
    if role == "tool":
        return NON_TEXT_PLACEHOLDER
    message = f"this model reads only text, and cannot take this block of the type {block.type[:40]}"
    raise HttpError(400, message, "messages")


def text_of(content: str | Sequence[Content], role: str) -> str:
    if isinstance(content, str):
        return content
    return "\n\n".join(filter(None, (_block_text(block, role) for block in content)))


def _tool_message(block: Content) -> Json:
    text = text_of(block.content, "tool")
    if block.is_error or block.status == "failed":
        text = f"Error: {text}"
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": text}


def _is_message_text(block: Content) -> bool:
    is_elsewhere = block.type in ("tool_result", "tool_use", "thinking", "tool_addition", "tool_removal")
    return not is_elsewhere and not _SKIPPED_TYPES.fullmatch(block.type)


def _is_reminder(block: Content) -> bool:
    text = block.text.strip()
    return text.startswith("<system-reminder>") and text.endswith("</system-reminder>")


def _convert_message(message: Message) -> Iterator[Json]:
    """Yield the messages for one of Anthropic's. Each tool result in it becomes a message of its own."""
    blocks = message.blocks
    results = [_tool_message(block) for block in blocks if block.type == "tool_result"]
    text_blocks = [block for block in blocks if _is_message_text(block)]
    text = text_of(text_blocks, message.role)
    if message.role == "assistant":
        calls = [block for block in blocks if block.type == "tool_use"]
        yield from results
        yield {
            "role": "assistant",
            "content": text,
            "tool_calls": [{"id": call.id, "function": {"name": call.name, "arguments": call.input}} for call in calls],
            "reasoning_content": "".join(block.reasoning for block in blocks) or None,
        }
    elif results and all(_is_reminder(block) for block in text_blocks):
        # Claude Code puts its reminders after the results. As the user's words they would start a new turn, and
        # templates drop the reasoning of earlier turns.
        results[-1]["content"] = "\n\n".join(filter(None, (results[-1]["content"], text)))
        yield from results
    else:
        yield from results
        if text or message.role == "user":
            yield {"role": message.role, "content": text}


def to_chat_messages(messages: Sequence[Message]) -> list[Json]:
    """Convert a conversation. A message that is cleared at the next user message is dropped once there is one."""
    last_of_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    converted: list[Json] = []
    for index, message in enumerate(messages):
        if message.clear_at == "never" or index > last_of_user:
            converted += _convert_message(message)
    return converted
