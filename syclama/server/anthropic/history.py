"""Converts the content blocks of Anthropic's messages to messages in the format of OpenAI's chat completions."""

import base64
import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field, model_validator

from syclama.llm.messages import without_billing
from syclama.server.bodies import Json, LenientBody, ListOf
from syclama.server.errors import HttpError
from syclama.server.images import NON_TEXT_PLACEHOLDER, ImageReader, Piece, content_of, joined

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
    """Where a document's or an image's content is."""

    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""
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

    def unsupported(self) -> Iterator[str]:
        match self.model_extra:
            case {"transformations": {"oversized_image": "error"}}:  # We always scale an image to suit the model.
                yield "transformations.oversized_image"

    def image_texts(self) -> Sequence[str]:
        if self.type != "image":
            return ()
        if isinstance(self.source, str):
            return [self.source]
        return [self.source.data if self.source.type == "base64" else self.source.url]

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


def _document_pieces(source: str | Source, role: str, images: ImageReader) -> list[Piece] | None:
    """Return a document's texts and images, or None if it is of another kind, such as PDF."""
    if isinstance(source, str):
        return None
    if source.type == "text":
        return [source.data]
    if source.type == "content":
        return _pieces(source.content, role, images)
    if source.type == "base64" and source.media_type.startswith("text/"):
        return [_decode_base64(source.data)]
    return None


def _block_pieces(block: Content, role: str, images: ImageReader) -> list[Piece]:
    if block.type == "text":
        # Claude Code's billing line differs in each request, and would leave no prefix to reuse.
        return [without_billing(block.text) if role == "system" else block.text]
    if block.type == "image":
        is_base64 = isinstance(block.source, Source) and block.source.type == "base64"
        return [images.read(text, role, block.type, is_base64) for text in block.image_texts()]
    if block.type == "search_result" and isinstance(block.source, str):
        return joined(filter(None, [block.title, block.source, *_pieces(block.content, role, images)]), "\n")
    if block.type == "document":
        pieces = _document_pieces(block.source, role, images)
        if pieces is not None:
            return joined(filter(None, [block.title, block.context, *pieces]), "\n")
    if block.type == "tool_reference":
        return [f"The tool {block.tool_name} is available."]
    if role == "tool":
        return [NON_TEXT_PLACEHOLDER]
    message = f"this server reads only text and images, and cannot take this block of the type {block.type[:40]}"
    raise HttpError(400, message, "messages")


def _pieces(content: str | Sequence[Content], role: str, images: ImageReader) -> list[Piece]:
    if isinstance(content, str):
        return [content]
    return joined((piece for block in content for piece in _block_pieces(block, role, images) if piece), "\n\n")


def to_content(content: str | Sequence[Content], role: str, images: ImageReader) -> str | list[Json]:
    return content_of(_pieces(content, role, images), "\n\n")


def _tool_message(block: Content, images: ImageReader, reminders: str = "") -> Json:
    pieces = _pieces(block.content, "tool", images)
    if block.is_error or block.status == "failed":
        pieces = joined(["Error: ", *pieces], "")
    content = content_of(filter(None, [*pieces, reminders]), "\n\n")
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


def _is_message_content(block: Content) -> bool:
    is_elsewhere = block.type in ("tool_result", "tool_use", "thinking", "tool_addition", "tool_removal")
    return not is_elsewhere and not _SKIPPED_TYPES.fullmatch(block.type)


def _is_reminder(block: Content) -> bool:
    text = block.text.strip()
    return block.type == "text" and text.startswith("<system-reminder>") and text.endswith("</system-reminder>")


def _convert_message(message: Message, images: ImageReader) -> Iterator[Json]:
    """Yield the messages for one of Anthropic's. Each tool result in it becomes a message of its own."""
    blocks = message.blocks
    results = [block for block in blocks if block.type == "tool_result"]
    own_blocks = [block for block in blocks if _is_message_content(block)]
    if message.role != "assistant" and results and all(_is_reminder(block) for block in own_blocks):
        # Claude Code puts its reminders after the results. As the user's words they would start a new turn, and
        # templates drop the reasoning of earlier turns.
        yield from (_tool_message(block, images) for block in results[:-1])
        yield _tool_message(results[-1], images, "\n\n".join(block.text for block in own_blocks))
        return
    yield from (_tool_message(block, images) for block in results)
    content = to_content(own_blocks, message.role, images)
    if message.role == "assistant":
        calls = [block for block in blocks if block.type == "tool_use"]
        yield {
            "role": "assistant",
            "content": content,
            "tool_calls": [{"id": call.id, "function": {"name": call.name, "arguments": call.input}} for call in calls],
            "reasoning_content": "".join(block.reasoning for block in blocks) or None,
        }
    elif content or message.role == "user":
        yield {"role": message.role, "content": content}


def to_chat_messages(messages: Sequence[Message], images: ImageReader) -> list[Json]:
    """Convert a conversation. A message that is cleared at the next user message is dropped once there is one."""
    last_of_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    converted: list[Json] = []
    for index, message in enumerate(messages):
        if message.clear_at == "never" or index > last_of_user:
            converted += _convert_message(message, images)
    return converted
