"""Anthropic's messages."""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from syclama.llm import request as asked
from syclama.llm.answer import Delta
from syclama.llm.messages import without_billing
from syclama.server.blocks import UNSEEN, Block, Blocks
from syclama.server.bodies import Body, Json, Many, Name, Sampling, Stop
from syclama.server.errors import Refusal
from syclama.server.service import Service, as_json
from syclama.server.shapes import Shapes, event, timings


class Content(Body):
    HARMLESS = "cache_control signature citations data caller source title context tool_name"
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: "str | Many[Content]" = ""
    is_error: bool = False

    def unheeded(self) -> Iterator[str]:
        yield from super().unheeded()
        if self.type not in ("text", "thinking", "tool_use", "tool_result"):
            yield f"type={self.type[:20]}"


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Content]


class Tool(Body):
    HARMLESS = "cache_control strict defer_loading eager_input_streaming allowed_callers"
    type: str = "custom"
    name: Name
    description: str = ""
    input_schema: Json = {"type": "object", "properties": {}}

    def unheeded(self) -> Iterator[str]:
        return super().unheeded() if self.type == "custom" else iter([f"type={self.type[:30]}"])


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    HARMLESS = "display"
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"


class Format(Body):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class Output(Body):
    format: Format | None = None
    effort: str | None = None


class Messages(Sampling):
    messages: Many[Message] = Field(min_length=1, max_length=10_000)
    system: str | Many[Content] = ""
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: Annotated[Many[Stop], Field(max_length=32)] = []
    tools: Many[Tool] = Field([], max_length=512)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: Output = Output()
    output_format: Format | None = None

    def request(self) -> asked.Chat:
        system, choice = _text(self.system, "system"), self.tool_choice
        messages = [{"role": "system", "content": system}] * bool(system)
        functions = (
            {"name": t.name, "description": t.description, "parameters": t.input_schema}
            for t in self.tools
            if t.type == "custom"
        )
        variables: Json = {"enable_thinking": self.thinking.type != "disabled"}
        variables |= {"reasoning_effort": self.output_config.effort} if self.output_config.effort else {}
        wanted = self.output_config.format or self.output_format
        return asked.Chat(
            messages=messages + [each for message in self.messages for each in _translated(message)],
            tools=[{"function": function} for function in functions],
            tool_choice={"any": "required", "tool": {"function": {"name": choice.name}}}.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            template_variables=variables | self.chat_template_kwargs,
            **self.common(self.max_tokens, self.stop_sequences, wanted.schema_ if wanted else None),
        )


def _text(content: str | Sequence[Content], role: str) -> str:
    """An agent cannot take a tool's image back, so that gets a note in place of a refusal."""
    if isinstance(content, str):
        return content
    if role != "tool" and any(block.type != "text" for block in content):
        raise Refusal(
            400, "this model reads text, tool calls and their results, and no images or documents", "messages"
        )
    texts = (block.text if block.type == "text" else UNSEEN for block in content)
    return "\n\n".join(filter(None, map(without_billing, texts) if role == "system" else texts))


def _translated(message: Message) -> Iterator[Json]:
    blocks = [Content(type="text", text=message.content)] if isinstance(message.content, str) else message.content
    for block in (block for block in blocks if block.type == "tool_result"):
        result = "Error: " * block.is_error + _text(block.content, "tool")
        yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": result}
    said = [block for block in blocks if block.type not in ("tool_result", "tool_use", "thinking", "redacted_thinking")]
    calls = [{"id": b.id, "function": {"name": b.name, "arguments": b.input}} for b in blocks if b.type == "tool_use"]
    if said or message.role == "assistant" or not blocks:
        reasoning = "".join(block.thinking for block in blocks) or None
        yield {
            "role": message.role,
            "content": _text(said, message.role),
            "tool_calls": calls,
            "reasoning_content": reasoning,
        }


def error_body(refusal: Refusal) -> Json:
    message, kind = str(refusal), {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
    if refusal.code == "context_length_exceeded" and (sizes := re.findall(r"\d+", message))[1:]:
        # By these words Claude Code knows to shorten its conversation.
        message = f"prompt is too long: {max(int(sizes[0]), int(sizes[1]) + 1)} tokens > {sizes[1]} maximum ({message})"
    return {"type": "error", "error": {"type": kind.get(refusal.status, refusal.kind), "message": message}}


def _content(block: Block, whole: bool) -> Json:
    text = block.text * whole
    if block.kind == "call":
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": json.loads(text or "{}")}
    return (
        {"type": "text", "text": text}
        if block.kind == "content"
        else {"type": "thinking", "thinking": text, "signature": ""}
    )


_PIECES = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageShapes(Shapes):
    def __init__(self, model: str) -> None:
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
        self._blocks = Blocks()

    def _usage(self) -> Json:
        job = self.jobs[0]
        counts = {"input_tokens": job.n_prompt - (job.n_cached or 0), "output_tokens": job.n_generated}
        return {"usage": counts | {"cache_read_input_tokens": job.n_cached or 0, "cache_creation_input_tokens": 0}}

    def _ending(self, delta: Delta) -> Json:
        usual = "end_turn" if delta.stop is None else "stop_sequence"
        reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(delta.finish or "", usual)
        return {"stop_reason": reason, "stop_sequence": delta.stop}

    def whole(self, deltas: Sequence[Delta]) -> Json:
        content = {"content": [_content(block, whole=True) for block in Blocks.of(deltas[0])]}
        return self._head | content | self._ending(deltas[0]) | self._usage() | {"timings": timings(self.jobs[0])}

    def _event(self, kind: str, **fields: Any) -> str:
        return event({"type": kind, **fields}, named=True)

    def opening(self) -> Iterator[str]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield self._event("message_start", message=self._head | empty | self._usage())

    def events(self, delta: Delta) -> Iterator[str]:
        for change, block in self._blocks.add(delta):
            if change == "start":
                yield self._event("content_block_start", index=block.index, content_block=_content(block, whole=False))
            elif change == "piece":
                kind, key = _PIECES[block.kind]
                yield self._event("content_block_delta", index=block.index, delta={"type": kind, key: block.pieces[-1]})
            else:
                yield self._event("content_block_stop", index=block.index)
        if delta.finish:
            yield self._event(
                "message_delta", delta=self._ending(delta), timings=timings(self.jobs[0]), **self._usage()
            )
            yield self._event("message_stop")

    def sign_of_life(self, news: Json | None) -> str:
        return self._event("ping", **news or {})

    def failure(self, refusal: Refusal) -> str:
        return event(error_body(refusal), named=True)


async def messages(service: Service, request: Request) -> Response:
    body = await service.read(request, Messages)
    return await service.answer(request, body, lambda: service.chat(body.request()), MessageShapes(service.name))


async def count_tokens(service: Service, request: Request) -> Response:
    body = await service.read(request, Messages)

    def count() -> int:
        service.check_template()
        template, prompt, _ = service.responder.rendered(body.request())
        return len(template.tokenize(prompt))

    return as_json({"input_tokens": await service.aside(request, count)})


POSTS = {"/v1/messages": messages, "/v1/messages/count_tokens": count_tokens}
