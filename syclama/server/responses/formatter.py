"""Writes responses in the format of OpenAI's Responses API.

A `Delta` is the output that is new since the last one. A `BlockBuilder` sorts it into blocks of content, of reasoning
and of tool calls, and reports when a block starts, gains a piece, or ends. Each block becomes one output item.

A custom tool takes free text. The model calls it as a function with one argument, from which the text is unwrapped.
"""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from syclama.llm.answer import Delta
from syclama.server.blocks import Block, BlockBuilder
from syclama.server.bodies import Json
from syclama.server.custom_tools import InputStream, input_of
from syclama.server.errors import HttpError
from syclama.server.formatter import Formatter, sse_event, timings, with_whole_calls
from syclama.server.openai import logprobs_entry
from syclama.server.responses.body import Responses
from syclama.server.responses.tools import callable_tools
from syclama.server.service import Service


def _echoed_settings(body: Responses) -> Json:
    """A response repeats the settings of its request."""
    always = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p", "top_logprobs"}
    always |= {"metadata", "truncation"}
    as_given = {"tools", "tool_choice", "text", "reasoning"}
    echoed = {"tools": [], "tool_choice": "auto"} | body.model_dump(include=always)
    return echoed | body.model_dump(include=as_given, exclude_unset=True, by_alias=True)


class ResponsesFormatter(Formatter):
    """Writes the response of /v1/responses, which has one choice."""

    def __init__(self, service: Service, body: Responses) -> None:
        self._tokenizer = service.tokenizer
        # This maps each name that the model may call to the client's tool and its namespace.
        self._tools = callable_tools(body.all_tools())
        self._builder = BlockBuilder()
        self._sequence_numbers = count()
        self._inputs: dict[int, InputStream] = defaultdict(InputStream)  # Each call of a custom tool has one.
        self._logprobs: dict[int, list[Json]] = defaultdict(list)  # Each block of text has those of its tokens.
        self._unplaced_logprobs: list[Json] = []  # The text of these tokens has not come yet.
        self._common_fields = _echoed_settings(body) | {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.name,
            "store": False,
            "error": None,
            "incomplete_details": None,
        }

    def _is_custom(self, block: Block) -> bool:
        return block.name in self._tools and self._tools[block.name].tool.type == "custom"

    def _part(self, block: Block, done: bool) -> Json:
        text = block.text if done else ""
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        logprobs = self._logprobs[block.index] if done else []
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _item(self, block: Block, done: bool) -> Json:
        item: Json = {"id": f"item_{block.id}", "status": "in_progress"}
        if done:
            item["status"] = "completed" if block.is_complete else "incomplete"
        if block.kind != "call":
            item["content"] = [self._part(block, done)] if done else []
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        item |= {"call_id": block.id, "name": block.name}
        known = self._tools.get(block.name)
        if known and known.namespace:
            item |= {"name": known.tool.name, "namespace": known.namespace}
        if not self._is_custom(block):
            return item | {"type": "function_call", "arguments": block.text if done else ""}
        text = input_of(block.text) if done and block.is_complete else self._inputs[block.index].text
        return item | {"type": "custom_tool_call", "input": text}

    def _usage(self) -> Json:
        sequence = self.sequences[0]
        n_cached = sequence.n_cached or 0
        return {
            "input_tokens": sequence.n_prompt,
            "input_tokens_details": {"cached_tokens": n_cached, "cache_write_tokens": sequence.n_prompt - n_cached},
            "output_tokens": sequence.n_generated,
            "output_tokens_details": {"reasoning_tokens": self.answers[0].n_reasoning_tokens},
            "total_tokens": sequence.n_prompt + sequence.n_generated,
        }

    def _response(self, finish: str | None) -> Json:
        if not finish:
            return self._common_fields | {"status": "in_progress", "output": []}
        ending: Json = {"status": "completed"}
        if finish == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        output = [self._item(block, done=True) for block in self._builder.blocks]
        return (
            self._common_fields
            | ending
            | {"output": output, "usage": self._usage(), "timings": timings(self.sequences[0])}
        )

    def _place_logprobs(self, block: Block) -> list[Json]:
        """Return the log probabilities of the tokens that made the block's latest piece."""
        logprobs = self._unplaced_logprobs
        self._unplaced_logprobs = []
        if block.kind != "content":
            return []
        if len(block.pieces) == 1:  # The tokens before the text, such as the end of the reasoning, are not its own.
            n_spare = sum(len(each["bytes"]) for each in logprobs) - len(block.text.encode())
            while len(logprobs) > 1 and len(logprobs[0]["bytes"]) <= n_spare:
                n_spare -= len(logprobs.pop(0)["bytes"])
        self._logprobs[block.index] += logprobs
        return logprobs

    def _changes(self, delta: Delta) -> Iterator[tuple[str, Block, list[Json]]]:
        """Yield each change to the blocks, with the log probabilities of the text that it adds."""
        self._unplaced_logprobs += [logprobs_entry(self._tokenizer, scores) for scores in delta.logprobs]
        for change, block in self._builder.add(delta):
            logprobs = self._place_logprobs(block) if change == "piece" else []
            yield change, block, logprobs

    def full_response(self, deltas_by_choice: Sequence[Sequence[Delta]]) -> Json:
        for delta in deltas_by_choice[0]:
            for _ in self._changes(with_whole_calls(delta)):
                pass
        return self._response(deltas_by_choice[0][-1].finish)

    def _event(self, kind: str, **fields: Any) -> str:
        body = {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}
        return sse_event(body, named=True)

    def start_events(self) -> Iterator[str]:
        return (self._event(kind, response=self._response(None)) for kind in ("created", "in_progress"))

    def _text_events(self, change: str, block: Block, logprobs: list[Json], location: Json) -> Iterator[str]:
        location = location | {"content_index": 0}
        if change == "start":
            yield self._event("content_part.added", **location, part=self._part(block, done=False))
        elif change == "piece" and block.kind == "content":
            yield self._event("output_text.delta", **location, delta=block.pieces[-1], logprobs=logprobs)
        elif change == "piece":
            yield self._event("reasoning_text.delta", **location, delta=block.pieces[-1])
        else:
            if block.kind == "content":
                yield self._event("output_text.done", **location, text=block.text, logprobs=self._logprobs[block.index])
            else:
                yield self._event("reasoning_text.done", **location, text=block.text)
            yield self._event("content_part.done", **location, part=self._part(block, done=True))

    def _function_events(self, change: str, block: Block, location: Json) -> Iterator[str]:
        if change == "piece":
            yield self._event("function_call_arguments.delta", **location, delta=block.pieces[-1])
        elif change == "end":
            name = self._item(block, done=False)["name"]
            yield self._event("function_call_arguments.done", **location, arguments=block.text, name=name)

    def _custom_tool_events(self, change: str, block: Block, location: Json) -> Iterator[str]:
        stream = self._inputs[block.index]
        text = ""
        if change == "piece":
            text = stream.push(block.pieces[-1])
        elif change == "end" and block.is_complete:
            text = stream.finish(block.text)
        if text:
            yield self._event("custom_tool_call_input.delta", **location, delta=text)
        if change == "end":
            yield self._event("custom_tool_call_input.done", **location, input=stream.text)

    def delta_events(self, delta: Delta) -> Iterator[str]:
        for change, block, logprobs in self._changes(delta):
            location = {"output_index": block.index, "item_id": f"item_{block.id}"}
            if change == "start":
                yield self._event("output_item.added", output_index=block.index, item=self._item(block, done=False))
            if block.kind != "call":
                yield from self._text_events(change, block, logprobs, location)
            elif self._is_custom(block):
                yield from self._custom_tool_events(change, block, location)
            else:
                yield from self._function_events(change, block, location)
            if change == "end":
                yield self._event("output_item.done", output_index=block.index, item=self._item(block, done=True))
        if delta.finish:
            response = self._response(delta.finish)
            yield self._event(response["status"], response=response)

    def keep_alive(self, progress: Json | None) -> str:
        """Send a real event, because Codex times out on the last event and does not count a comment as one."""
        return self._event("in_progress", response=self._response(None), **(progress or {}))

    def error_event(self, http_error: HttpError) -> str:
        """The protocol has a fixed list of codes, so our own goes into the type."""
        code = (
            "invalid_prompt" if http_error.status == 400 and http_error.code != "schema_violation" else "server_error"
        )
        error = {"code": code, "type": http_error.code or http_error.error_type, "message": str(http_error)}
        return self._event("failed", response=self._response(None) | {"status": "failed", "error": error})
