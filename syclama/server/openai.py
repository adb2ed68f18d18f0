"""OpenAI's completions, chat completions and models."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

from pydantic import Field, model_validator
from starlette.requests import Request
from starlette.responses import Response

from syclama.llm import request as asked
from syclama.llm.answer import Answer, Delta, Scores
from syclama.server.bodies import MAX_CHOICES, Body, Json, Many, Name, Sampling, Stops, Token
from syclama.server.errors import Refusal
from syclama.server.service import Service, as_json
from syclama.server.shapes import Shapes, call_id, event, streamed, timings


class StreamOptions(Body):
    HARMLESS = "include_obfuscation"
    include_usage: bool = False


class Schema(Body):
    HARMLESS = "name strict description"
    schema_: Json = Field({"type": "object"}, alias="schema")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class Generating(Sampling):
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=-1)
    stop: Stops = []
    response_format: ResponseFormat = ResponseFormat.model_validate({"type": "text"})

    def fields(self, max_tokens: int | None, n_best: int | None) -> Json:
        wanted = self.response_format
        if wanted.type == "json_schema" and not wanted.json_schema:
            raise Refusal(400, "response_format has the type json_schema, and no json_schema")
        schema = None if wanted.type == "text" else (wanted.json_schema or wanted).schema_
        return self.common(max_tokens, self.stop, schema) | {"n": self.n, "n_best": n_best}


class Completion(Generating):
    prompt: str | Many[Token] | Many[str] | Many[Many[Token]]
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    suffix: Literal[""] = ""
    best_of: Literal[1] = 1


class TextPart(Body):
    type: Literal["text"]
    text: str


class CalledFunction(Body):
    HARMLESS = "parsed_arguments"
    name: Name
    arguments: str | Json = "{}"


class ToolCall(Body):
    HARMLESS = "type index"
    id: str = ""
    function: CalledFunction


class ChatMessage(Body):
    HARMLESS = "cache_control annotations parsed refusal"
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[TextPart] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Many[ToolCall] = []
    tool_call_id: str | None = None


class Function(Body):
    HARMLESS = "strict"
    name: Name
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}}


class Tool(Body):
    type: Literal["function"]
    function: Function


class Chat(Generating):
    messages: Many[ChatMessage] = Field(min_length=1, max_length=10_000)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: Many[Tool] = Field([], max_length=512)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None

    @model_validator(mode="after")
    def _chosen_tool_exists(self) -> Self:
        names, choice = [tool.function.name for tool in self.tools], self.tool_choice
        if choice.function.name not in names if isinstance(choice, Tool) else choice == "required" and not names:
            raise ValueError("tool_choice asks for a tool that is not in tools")
        return self

    def request(self) -> asked.Chat:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return asked.Chat(
            messages=[message.model_dump() for message in self.messages],
            tools=[tool.model_dump() for tool in self.tools],
            tool_choice=self.tool_choice.model_dump() if isinstance(self.tool_choice, Tool) else self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            template_variables=self.model_dump(include={"reasoning_effort"}, exclude_none=True)
            | self.chat_template_kwargs,
            **self.fields(limit, self.top_logprobs if self.logprobs else None),
        )


class TextShapes(Shapes):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, body: Generating, logprobs: bool) -> None:
        self._tokenizer, self._body, self._logprobs, self._sent = service.tokenizer, body, logprobs, Counter[int]()
        self._head = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": service.name,
        }

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        jobs, prompts = self.jobs, self.jobs[:: self._body.n]
        prompt, completion = sum(job.n_prompt for job in prompts), sum(job.n_generated for job in jobs)
        drafted, accepted = sum(job.n_drafted for job in jobs), sum(job.n_accepted for job in jobs)
        guesses = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": drafted - accepted}
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        cached = {"cached_tokens": sum(job.n_cached or 0 for job in prompts)}
        details = {"prompt_tokens_details": cached, "completion_tokens_details": guesses}
        return {"usage": usage | details, "timings": timings(jobs[0])}

    def whole(self, deltas: Sequence[Delta]) -> Json:
        choices = [self._choice(delta, whole=True) for delta in deltas]
        return self._head | {"object": self.whole_object, "choices": choices} | self._usage()

    def _chunk(self, choices: list[Json], more: Json) -> str:
        return event(self._head | {"object": self.chunk_object, "choices": choices} | more)

    def events(self, delta: Delta) -> Iterator[str]:
        if any(part.kind != "call" for part in delta.parts) or delta.scores or delta.finish:
            is_timed = delta.finish or self._body.timings_per_token
            yield self._chunk(
                [self._choice(delta, whole=False)], {"timings": timings(self.jobs[delta.choice])} if is_timed else {}
            )

    def sign_of_life(self, news: Json | None) -> str:
        return self._chunk([self._choice(Delta(0, [], []), whole=False)], news) if news else super().sign_of_life(news)

    def closing(self) -> Iterator[str]:
        if self._body.stream_options.include_usage:
            yield self._chunk([], self._usage())
        yield "data: [DONE]\n\n"

    def _choice(self, delta: Delta, whole: bool) -> Json:
        logprobs = self._scores(delta) if self._logprobs else None
        return {"index": delta.choice, **self._text(delta, whole), "logprobs": logprobs, "finish_reason": delta.finish}

    def _text(self, delta: Delta, whole: bool) -> Json:
        return {"text": "".join(part.text for part in delta.parts)}

    def _spelled(self, token: int) -> str:
        return self._tokenizer.piece(token).decode(errors="backslashreplace")

    def _scores(self, delta: Delta) -> Json:
        tokens, offsets = [self._spelled(scores[0][0]) for scores in delta.scores], []
        for token in tokens:
            offsets.append(self._sent[delta.choice])
            self._sent[delta.choice] += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [scores[0][1] for scores in delta.scores],
            "top_logprobs": [{self._spelled(t): value for t, value in (*s[1:], s[0])} for s in delta.scores],
            "text_offset": offsets,
        }


class ChatShapes(TextShapes):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _text(self, delta: Delta, whole: bool) -> Json:
        message: Json = {} if delta.choice in self._sent else {"role": "assistant"}
        calls: list[Json] = []
        self._sent[delta.choice] += 0
        for kind, text, name in filter(streamed, delta.parts):
            if kind == ("call" if whole else "begin"):
                calls.append({"id": call_id(), "type": "function", "function": {"name": name, "arguments": text}})
                calls[-1] |= {} if whole else {"index": self._sent[delta.choice]}
                self._sent[delta.choice] += 1
            elif kind == "arguments":
                calls = calls or [{"index": self._sent[delta.choice] - 1, "function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += text
            elif kind != "call":
                key = "content" if kind == "content" else "reasoning_content"
                message[key] = message.get(key, "") + text
        message |= {"tool_calls": calls} if calls else {}
        return {"message": {"content": None if calls else ""} | message} if whole else {"delta": message}

    def _scores(self, delta: Delta) -> Json:
        return {"content": [scored(self._tokenizer, scores) for scores in delta.scores]}


def scored(tokenizer: Any, scores: Scores, with_ids: bool = False) -> Json:
    def entry(token: int, value: float) -> Json:
        piece = tokenizer.piece(token)
        spelled = {"token": piece.decode(errors="backslashreplace"), "logprob": value, "bytes": list(piece)}
        return spelled | ({"id": token} if with_ids else {})

    return entry(*scores[0]) | {"top_logprobs": [entry(*each) for each in scores[1:]]}


def listed_prompts(given: Any, n_each: int) -> list[Any]:
    prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
    if len(prompts) * n_each > MAX_CHOICES:
        raise Refusal(400, f"a request may ask for at most {MAX_CHOICES} answers", "prompt")
    return prompts


async def complete(service: Service, request: Request) -> Response:
    body = await service.read(request, Completion)
    if body.echo and body.logprobs is not None:
        raise Refusal(400, "the prompt's own log probabilities are not computed, so echo cannot have logprobs", "echo")

    def prepare() -> list[Answer]:
        prompts, common = listed_prompts(body.prompt, body.n), body.fields(body.max_tokens, body.logprobs)
        return service.responder.complete(asked.Completion(prompts=prompts, echo=body.echo, **common))

    return await service.answer(request, body, prepare, TextShapes(service, body, body.logprobs is not None))


async def chat(service: Service, request: Request) -> Response:
    body = await service.read(request, Chat)
    return await service.answer(
        request, body, lambda: service.chat(body.request()), ChatShapes(service, body, body.logprobs)
    )


def _card(service: Service) -> Json:
    card = {"id": service.name, "object": "model", "created": service.started, "owned_by": "syclama"}
    return card | {"max_model_len": service.responder.n_ctx}


async def models(service: Service, request: Request) -> Response:
    return as_json({"object": "list", "data": [_card(service)]})


async def model(service: Service, request: Request) -> Response:
    if request.path_params["name"] != service.name:
        raise Refusal(404, f"the only model here is {service.name}", "model", "model_not_found")
    return as_json(_card(service))


POSTS = {"/v1/chat/completions": chat, "/chat/completions": chat, "/v1/completions": complete}
GETS = {"/v1/models": models, "/models": models, "/v1/models/{name:path}": model}
