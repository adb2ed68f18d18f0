"""Writes responses and errors in the format of Anthropic's Messages API.

A `Delta` is the output that is new since the last one. A `BlockBuilder` sorts it into blocks of content, of reasoning
and of tool calls, and reports when a block starts, gains a piece, or ends.
"""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from syclama.llm.answer import Delta
from syclama.server.anthropic.body import Messages
from syclama.server.anthropic.history import signature
from syclama.server.blocks import Block, BlockBuilder, blocks_of
from syclama.server.bodies import Json
from syclama.server.errors import HttpError
from syclama.server.formatter import Formatter, hit_context_limit, join_deltas, sse_event, timings
from syclama.server.service import Service

_ERROR_TYPES = {408: "timeout_error", 500: "api_error", 501: "invalid_request_error", 503: "overloaded_error"}
# For each kind of block, these are the type of its deltas and the field that holds their text.
_PIECES = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: HttpError) -> Json:
    message = str(error)
    # That error's first two numbers are the prompt's tokens and the context's size.
    numbers = [int(digits) for digits in re.findall(r"\d+", message)] if error.code == "context_length_exceeded" else []
    if len(numbers) >= 2:
        # By these words Claude Code knows to shorten its conversation.
        n_tokens, limit = numbers[:2]
        message = f"prompt is too long: {max(n_tokens, limit + 1)} tokens > {limit} maximum ({message})"
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(error.status, error.error_type), "message": message}}


class MessageFormatter(Formatter):
    """Writes the response of /v1/messages, which has one choice."""

    def __init__(self, service: Service, body: Messages) -> None:
        self._common_fields = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": service.name,
        }
        self._n_ctx = service.input_processor.n_ctx
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._builder = BlockBuilder()

    def _usage(self) -> Json:
        sequence = self.sequences[0]
        return {
            "input_tokens": sequence.n_prompt - (sequence.n_cached or 0),
            "cache_read_input_tokens": sequence.n_cached or 0,
            "cache_creation_input_tokens": 0,
            "output_tokens": sequence.n_generated,
            "output_tokens_details": {"thinking_tokens": self.answers[0].n_reasoning_tokens},
        }

    def _stop_fields(self, delta: Delta) -> Json:
        if hit_context_limit(self.sequences[0], delta, self._n_ctx):
            reason = "model_context_window_exceeded"
        elif delta.finish == "length":
            reason = "max_tokens"
        elif delta.finish == "tool_calls":
            reason = "tool_use"
        else:
            reason = "end_turn" if delta.stop is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": delta.stop if reason == "stop_sequence" else None}

    def _content(self, block: Block, is_full_response: bool) -> Json:
        """Return a content block. In a stream it starts out empty."""
        text = block.text if is_full_response else ""
        if block.kind == "call":
            return {"type": "tool_use", "id": block.id, "name": block.name, "input": json.loads(text or "{}")}
        if block.kind == "content":
            return {"type": "text", "text": text}
        signed = signature(text, self._omits_thinking) if is_full_response else ""
        return {"type": "thinking", "thinking": "" if self._omits_thinking else text, "signature": signed}

    def full_response(self, deltas_by_choice: Sequence[Sequence[Delta]]) -> Json:
        delta = join_deltas(deltas_by_choice[0])
        content = [self._content(block, is_full_response=True) for block in blocks_of(delta)]
        totals = {"usage": self._usage(), "timings": timings(self.sequences[0])}
        return self._common_fields | {"content": content} | self._stop_fields(delta) | totals

    def _event(self, kind: str, **fields: Any) -> str:
        return sse_event({"type": kind, **fields}, named=True)

    def start_events(self) -> Iterator[str]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        yield self._event("message_start", message=self._common_fields | empty)

    def _block_events(self, change: str, block: Block) -> Iterator[str]:
        if change == "start":
            content = self._content(block, is_full_response=False)
            yield self._event("content_block_start", index=block.index, content_block=content)
        elif change == "end":
            if block.kind == "reasoning":
                signed = {"type": "signature_delta", "signature": signature(block.text, self._omits_thinking)}
                yield self._event("content_block_delta", index=block.index, delta=signed)
            yield self._event("content_block_stop", index=block.index)
        elif block.kind != "reasoning" or not self._omits_thinking:
            kind, key = _PIECES[block.kind]
            yield self._event("content_block_delta", index=block.index, delta={"type": kind, key: block.pieces[-1]})

    def delta_events(self, delta: Delta) -> Iterator[str]:
        for change, block in self._builder.add(delta):
            yield from self._block_events(change, block)
        if delta.finish:
            ending = self._stop_fields(delta)
            yield self._event("message_delta", delta=ending, usage=self._usage(), timings=timings(self.sequences[0]))
            yield self._event("message_stop")

    def keep_alive(self, progress: Json | None) -> str:
        return self._event("ping", **(progress or {}))

    def error_event(self, error: HttpError) -> str:
        return sse_event(error_body(error), named=True)
