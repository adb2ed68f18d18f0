"""Answers and errors in the shapes of Anthropic's messages."""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from syclama.llm.answer import Delta
from syclama.server.anthropic.body import Messages
from syclama.server.anthropic.history import signature
from syclama.server.blocks import Block, Blocks
from syclama.server.bodies import Json
from syclama.server.errors import HttpError
from syclama.server.service import Service
from syclama.server.shapes import Shapes, event, filled_context, joined, timings

_ERROR_TYPES = {408: "timeout_error", 500: "api_error", 501: "invalid_request_error", 503: "overloaded_error"}
# For each kind of block, these are the type of its deltas and the field that holds their text.
_PIECES = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(refusal: HttpError) -> Json:
    message = str(refusal)
    if refusal.code == "context_length_exceeded" and (sizes := re.findall(r"\d+", message))[1:]:
        # By these words Claude Code knows to shorten its conversation.
        message = f"prompt is too long: {max(int(sizes[0]), int(sizes[1]) + 1)} tokens > {sizes[1]} maximum ({message})"
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(refusal.status, refusal.kind), "message": message}}


class MessageShapes(Shapes):
    """The answer of /v1/messages."""

    def __init__(self, service: Service, body: Messages) -> None:
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": service.name,
        }
        self._n_ctx = service.input_processor.n_ctx
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._blocks = Blocks()

    def _usage(self) -> Json:
        sequence = self.sequences[0]
        return {
            "input_tokens": sequence.n_prompt - (sequence.n_cached or 0),
            "cache_read_input_tokens": sequence.n_cached or 0,
            "cache_creation_input_tokens": 0,
            "output_tokens": sequence.n_generated,
            "output_tokens_details": {"thinking_tokens": self.answers[0].n_reasoning_tokens},
        }

    def _ending(self, delta: Delta) -> Json:
        if filled_context(self.sequences[0], delta, self._n_ctx):
            reason = "model_context_window_exceeded"
        elif delta.finish == "length":
            reason = "max_tokens"
        elif delta.finish == "tool_calls":
            reason = "tool_use"
        else:
            reason = "end_turn" if delta.stop is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": delta.stop if reason == "stop_sequence" else None}

    def _content(self, block: Block, whole: bool) -> Json:
        text = block.text if whole else ""
        if block.kind == "call":
            return {"type": "tool_use", "id": block.id, "name": block.name, "input": json.loads(text or "{}")}
        if block.kind == "content":
            return {"type": "text", "text": text}
        signed = signature(text, self._omits_thinking) if whole else ""
        return {"type": "thinking", "thinking": "" if self._omits_thinking else text, "signature": signed}

    def whole(self, gathered: Sequence[Sequence[Delta]]) -> Json:
        delta = joined(gathered[0])
        content = [self._content(block, whole=True) for block in Blocks.of(delta)]
        totals = {"usage": self._usage(), "timings": timings(self.sequences[0])}
        return self._head | {"content": content} | self._ending(delta) | totals

    def _event(self, kind: str, **fields: Any) -> str:
        return event({"type": kind, **fields}, named=True)

    def opening(self) -> Iterator[str]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        yield self._event("message_start", message=self._head | empty)

    def _changed(self, change: str, block: Block) -> Iterator[str]:
        if change == "start":
            content = self._content(block, whole=False)
            yield self._event("content_block_start", index=block.index, content_block=content)
        elif change == "end":
            if block.kind == "reasoning":
                signed = {"type": "signature_delta", "signature": signature(block.text, self._omits_thinking)}
                yield self._event("content_block_delta", index=block.index, delta=signed)
            yield self._event("content_block_stop", index=block.index)
        elif block.kind != "reasoning" or not self._omits_thinking:
            kind, key = _PIECES[block.kind]
            yield self._event("content_block_delta", index=block.index, delta={"type": kind, key: block.pieces[-1]})

    def events(self, delta: Delta) -> Iterator[str]:
        for change, block in self._blocks.add(delta):
            yield from self._changed(change, block)
        if delta.finish:
            ending = self._ending(delta)
            yield self._event("message_delta", delta=ending, usage=self._usage(), timings=timings(self.sequences[0]))
            yield self._event("message_stop")

    def sign_of_life(self, news: Json | None) -> str:
        return self._event("ping", **news or {})

    def failure(self, refusal: HttpError) -> str:
        return event(error_body(refusal), named=True)
