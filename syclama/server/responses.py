"""OpenAI's responses, with nothing stored: each request brings its whole conversation."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from syclama.llm import request as asked
from syclama.llm.answer import Delta
from syclama.server.blocks import UNSEEN, Block, Blocks
from syclama.server.bodies import Body, Json, Many, Sampling
from syclama.server.errors import Refusal
from syclama.server.service import Service
from syclama.server.shapes import Shapes, event, timings

_TEXTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
# A custom tool takes free text, which the model is asked for as a function's one argument.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Content(Body):
    HARMLESS = "annotations logprobs parsed"
    type: str
    text: str = ""
    refusal: str = ""


class Item(Body):
    HARMLESS = "id status phase encrypted_content parsed_arguments internal_chat_message_metadata_passthrough"
    type: Literal[
        "message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"
    ] = "message"
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: str | Many[Content] = ""
    summary: Many[Content] = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = "{}"
    input: str = ""
    output: str | Many[Content] = ""


class Tool(Body):
    HARMLESS = "strict defer_loading"
    type: str
    name: str = ""
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}}
    tools: "Many[Tool]" = Field(default=[], max_length=512)  # of a namespace

    def unheeded(self) -> Iterator[str]:
        return (
            super().unheeded() if self.type in ("function", "custom", "namespace") else iter([f"type={self.type[:30]}"])
        )


class ChosenTool(Body):
    type: Literal["function", "custom"]
    name: str


class Format(Body):
    HARMLESS = "name strict description"
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Json = Field({"type": "object"}, alias="schema")


class Text(Body):
    format: Format = Format.model_validate({})


class Reasoning(Body):
    HARMLESS = "summary generate_summary"
    effort: str | None = None


class Responses(Sampling):
    input: str | Many[Item]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: Many[Tool] = Field([], max_length=512)
    tool_choice: Literal["none", "auto", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    truncation: Literal["disabled", "auto"] = "disabled"

    def unheeded(self) -> Iterator[str]:
        yield from super().unheeded()
        yield from ["truncation"] * (self.truncation == "auto")

    def functions(self) -> dict[str, tuple[Tool, str]]:
        """Each with its namespace, by the name that the model sees."""
        pairs = [(inner, tool.name * (inner is not tool)) for tool in self.tools for inner in tool.tools or [tool]]
        return {
            _full_name(space, tool.name): (tool, space) for tool, space in pairs if tool.type in ("function", "custom")
        }

    def request(self) -> asked.Chat:
        for name in (self.model_extra or {}).keys() & {"previous_response_id", "conversation", "background", "prompt"}:
            if getattr(self, name):
                raise Refusal(400, f"this server stores nothing, so it cannot take {name}; send the whole input", name)
        items, choice, effort = (
            [Item(content=self.input)] if isinstance(self.input, str) else self.input,
            self.tool_choice,
            self.reasoning.effort,
        )
        functions = (
            {
                "name": name,
                "description": tool.description,
                "parameters": _FREE_TEXT if tool.type == "custom" else tool.parameters,
            }
            for name, (tool, _) in self.functions().items()
        )
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return asked.Chat(
            messages=[{"role": "system", "content": self.instructions}] * bool(self.instructions) + _messages(items),
            tools=[{"function": function} for function in functions],
            tool_choice=choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            parallel_tool_calls=self.parallel_tool_calls,
            template_variables=variables | self.chat_template_kwargs,
            **self.common(
                self.max_output_tokens, None, None if self.text.format.type == "text" else self.text.format.schema_
            ),
        )


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _text(content: str | Sequence[Content], is_result: bool = False) -> str:
    """An agent cannot take a tool's image back, so that gets a note in place of a refusal."""
    if isinstance(content, str):
        return content
    if not is_result and any(part.type not in _TEXTS for part in content):
        raise Refusal(400, "this model reads text, and no images or files", "input")
    return "\n".join(part.text or part.refusal if part.type in _TEXTS else UNSEEN for part in content)


def _messages(items: Sequence[Item]) -> list[Json]:
    """The reasoning, words and calls of one turn are items of their own."""
    messages: list[Json] = []
    for item in items:
        if item.type.endswith("_output"):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output, True)})
            continue
        if item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": _text(item.content)})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        if item.type in ("message", "reasoning"):
            key, text = (
                "content" if item.type == "message" else "reasoning_content",
                _text(item.content or item.summary),
            )
            messages[-1][key] = "\n".join(filter(None, (messages[-1].get(key), text)))
        else:
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            function = {"name": _full_name(item.namespace, item.name), "arguments": arguments}
            messages[-1]["tool_calls"].append({"id": item.call_id, "function": function})
    return messages


class ResponseShapes(Shapes):
    def __init__(self, service: Service, body: Responses) -> None:
        self._tokenizer, model = service.tokenizer, service.name
        self._functions, self._blocks, self._numbers = body.functions(), Blocks(), count()
        self._head = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
        }
        self._head |= body.model_dump(
            include={"parallel_tool_calls", "tool_choice", "temperature", "top_p", "max_output_tokens"}
        )
        self._head |= {"tools": [], "store": False, "error": None, "incomplete_details": None}

    def _item(self, block: Block, done: bool) -> Json:
        status = "in_progress" if not done else "completed" if block.is_complete else "incomplete"
        item, parts = {"id": f"item_{block.id}", "status": status}, [self._part(block, block.text)] * done
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": parts}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": parts}
        tool, namespace = self._functions.get(block.name, (Tool(type="function", name=block.name), ""))
        item |= {"call_id": block.id, "name": tool.name} | ({"namespace": namespace} if namespace else {})
        if tool.type == "custom":
            text = json.loads(block.text).get("input", "") if done and block.is_complete else ""
            return item | {"type": "custom_tool_call", "input": text}
        return item | {"type": "function_call", "arguments": block.text * done}

    def _part(self, block: Block, text: str) -> Json:
        return (
            {"type": "output_text", "text": text, "annotations": []}
            if block.kind == "content"
            else {"type": "reasoning_text", "text": text}
        )

    def _response(self, blocks: Sequence[Block], finish: str | None) -> Json:
        if not finish:
            return self._head | {"status": "in_progress", "output": []}
        job, is_cut = self.jobs[0], finish == "length"
        thought = sum(len(self._tokenizer.encode(b.text, bos=False)) for b in blocks if b.kind == "reasoning")
        usage: Json = {"input_tokens": job.n_prompt, "output_tokens": job.n_generated, "total_tokens": len(job.tokens)}
        usage |= {
            "input_tokens_details": {"cached_tokens": job.n_cached or 0},
            "output_tokens_details": {"reasoning_tokens": thought},
        }
        ending = (
            {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
            if is_cut
            else {"status": "completed"}
        )
        return (
            self._head
            | ending
            | {"output": [self._item(b, done=True) for b in blocks], "usage": usage, "timings": timings(job)}
        )

    def whole(self, deltas: Sequence[Delta]) -> Json:
        return self._response(Blocks.of(deltas[0]), deltas[0].finish)

    def _event(self, kind: str, **fields: Any) -> str:
        return event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}, named=True)

    def opening(self) -> Iterator[str]:
        return (self._event(kind, response=self._response((), None)) for kind in ("created", "in_progress"))

    def _changed(self, change: str, block: Block) -> Iterator[str]:
        place: Json = {"output_index": block.index, "item_id": f"item_{block.id}"}
        if change == "start":
            yield self._event("output_item.added", output_index=block.index, item=self._item(block, done=False))
        if block.kind != "call":
            place |= {"content_index": 0}
            kind, more = (
                ("output_text", {"logprobs": list[Json]()}) if block.kind == "content" else ("reasoning_text", {})
            )
            if change == "start":
                yield self._event("content_part.added", **place, part=self._part(block, ""))
            elif change == "piece":
                yield self._event(f"{kind}.delta", **place, delta=block.pieces[-1], **more)
            else:
                yield self._event(f"{kind}.done", **place, text=block.text, **more)
                yield self._event("content_part.done", **place, part=self._part(block, block.text))
        elif change != "start" and self._item(block, done=False)["type"] == "function_call":
            news = {"delta": block.pieces[-1]} if change == "piece" else {"arguments": block.text, "name": block.name}
            yield self._event(f"function_call_arguments.{'delta' if change == 'piece' else 'done'}", **place, **news)
        if change == "end":
            yield self._event("output_item.done", output_index=block.index, item=self._item(block, done=True))

    def events(self, delta: Delta) -> Iterator[str]:
        for change in self._blocks.add(delta):
            yield from self._changed(*change)
        if delta.finish:
            response = self._response(self._blocks.all, delta.finish)
            yield self._event(response["status"], response=response)

    def sign_of_life(self, news: Json | None) -> str:
        """Codex counts the time since the last event, and a comment is none."""
        return self._event("in_progress", response=self._response((), None), **news or {})

    def failure(self, refusal: Refusal) -> str:
        error = {"code": refusal.code or refusal.kind, "message": str(refusal)}
        return self._event("failed", response=self._response((), None) | {"status": "failed", "error": error})


async def respond(service: Service, request: Request) -> Response:
    body = await service.read(request, Responses)
    return await service.answer(request, body, lambda: service.chat(body.request()), ResponseShapes(service, body))


POSTS = {"/v1/responses": respond, "/responses": respond}
