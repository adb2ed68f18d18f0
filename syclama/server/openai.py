"""OpenAI's completions, and what its chat completions share with them."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from syclama.llm import request as asked
from syclama.llm.answer import Answer, Delta, Logprobs
from syclama.server.bodies import MAX_CHOICES, Body, Json, Many, Stops, Token, names
from syclama.server.errors import HttpError
from syclama.server.sampling import Sampling
from syclama.server.service import Service
from syclama.server.shapes import Shapes, event, joined, timings
from syclama.tokenizer import Tokenizer

MAX_LOGPROBS = 20


class StreamOptions(Body):
    """What a stream carries beside the answer."""

    HARMLESS = names("include_obfuscation")
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Schema(Body):
    """A JSON schema for the answer. It is held strictly, whatever `strict` says."""

    HARMLESS = names("name strict description")
    schema_: Json | None = Field(default=None, alias="schema")


class ResponseFormat(Schema):
    """OpenAI has the schema inside `json_schema`. llama.cpp also takes it beside the type."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None

    def wanted(self) -> Json | None:
        if self.type == "text" and "type" in self.model_fields_set:
            return None
        if self.json_schema and self.json_schema.schema_ is not None:
            return self.json_schema.schema_
        if self.schema_ is not None or self.type == "text":
            return self.schema_
        if self.type == "json_schema" and not self.json_schema:
            raise HttpError(400, "the response format has the type json_schema, and no schema", "response_format")
        return {"type": "object"}


class Generating(Sampling):
    """The fields of completions and chat completions alike."""

    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=-1)
    max_completion_tokens: int | None = Field(None, ge=-1)
    n_probs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    stop: Stops = []
    response_format: ResponseFormat = ResponseFormat()

    def fields(self, tokenizer: Tokenizer, n_top_logprobs: int | None) -> Json:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return self.common(tokenizer, limit, self.stop, self.response_format.wanted()) | {
            "n": self.n,
            "n_top_logprobs": n_top_logprobs,
        }


class CompletionRequest(Generating):
    """The body of /v1/completions."""

    ONLY_AT = {**Generating.ONLY_AT, "suffix": ("",), "add_special_tokens": (True,)}
    prompt: str | Many[Token] | Many[str] | Many[Many[Token]]
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False

    @property
    def n_top_logprobs(self) -> int | None:
        return (self.n_probs or None) if self.logprobs is None else self.logprobs


class TextShapes(Shapes):
    """The answers of /v1/completions."""

    prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, service: Service, body: Generating, logprobs: bool) -> None:
        self._tokenizer = service.tokenizer
        self._body = body
        self._logprobs = logprobs
        self._text_offsets = Counter[int]()
        self._head = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": service.name,
        }

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        prompts = self.sequences[:: self._body.n]
        n_prompt = sum(sequence.n_prompt for sequence in prompts)
        n_generated = sum(sequence.n_generated for sequence in self.sequences)
        n_accepted = sum(sequence.n_accepted for sequence in self.sequences)
        return {
            "prompt_tokens": n_prompt,
            "completion_tokens": n_generated,
            "total_tokens": n_prompt + n_generated,
            "prompt_tokens_details": {"cached_tokens": sum(sequence.n_cached or 0 for sequence in prompts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(answer.n_reasoning_tokens for answer in self.answers),
                "accepted_prediction_tokens": n_accepted,
                "rejected_prediction_tokens": sum(sequence.n_drafted for sequence in self.sequences) - n_accepted,
            },
        }

    def _totals(self) -> Json:
        return {"usage": self._usage(), "timings": timings(self.sequences[0])}

    def whole(self, gathered: Sequence[Sequence[Delta]]) -> Json:
        choices = [self._choice(joined(deltas), whole=True) for deltas in gathered]
        return self._head | {"object": self.whole_object, "choices": choices} | self._totals()

    def _chunk(self, choices: list[Json], more: Json) -> str:
        return event(self._head | {"object": self.chunk_object, "choices": choices} | more)

    def events(self, delta: Delta) -> Iterator[str]:
        if not (delta.parts or delta.logprobs or delta.finish):
            return
        more = {}
        if delta.finish or self._body.timings_per_token:
            more["timings"] = timings(self.sequences[delta.choice])
        if self._body.stream_options.continuous_usage_stats:
            more["usage"] = self._usage()
        yield self._chunk([self._choice(delta, whole=False)], more)

    def sign_of_life(self, news: Json | None) -> str:
        return self._chunk([self._choice(Delta(0, [], []), whole=False)], news) if news else super().sign_of_life(news)

    def closing(self) -> Iterator[str]:
        if self._body.stream_options.include_usage:
            yield self._chunk([], self._totals())
        yield "data: [DONE]\n\n"

    def _choice(self, delta: Delta, whole: bool) -> Json:
        logprobs = self._scores(delta) if self._logprobs else None
        return {"index": delta.choice, "logprobs": logprobs, "finish_reason": delta.finish} | self._text(delta, whole)

    def _text(self, delta: Delta, whole: bool) -> Json:
        return {"text": "".join(part.text for part in delta.parts)}

    def _spelled(self, token: int) -> str:
        return self._tokenizer.piece(token).decode(errors="backslashreplace")

    def _scores(self, delta: Delta) -> Json:
        tokens = [self._spelled(scores[0][0]) for scores in delta.logprobs]
        offsets = []
        for token in tokens:
            offsets.append(self._text_offsets[delta.choice])
            self._text_offsets[delta.choice] += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [scores[0][1] for scores in delta.logprobs],
            "top_logprobs": [{self._spelled(t): value for t, value in (*s[1:], s[0])} for s in delta.logprobs],
            "text_offset": offsets,
        }


def scored(tokenizer: Tokenizer, scores: Logprobs, with_ids: bool = False) -> Json:
    def entry(token: int, value: float) -> Json:
        piece = tokenizer.piece(token)
        spelled = {"token": piece.decode(errors="backslashreplace"), "logprob": value, "bytes": list(piece)}
        return spelled | ({"id": token} if with_ids else {})

    return entry(*scores[0]) | {"top_logprobs": [entry(*each) for each in scores[1:]]}


def listed_prompts(given: Any, n_each: int) -> list[Any]:
    prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
    if len(prompts) * n_each > MAX_CHOICES:
        raise HttpError(400, f"a request may ask for at most {MAX_CHOICES} answers", "prompt")
    return prompts


async def complete(service: Service, request: Request) -> Response:
    body = await service.read(request, CompletionRequest)
    if body.echo and body.n_top_logprobs is not None:
        raise HttpError(
            400, "the prompt's own log probabilities are not computed, so echo cannot have logprobs", "echo"
        )

    def prepare() -> list[Answer]:
        prompts = listed_prompts(body.prompt, body.n)
        fields = body.fields(service.tokenizer, body.n_top_logprobs)
        return service.input_processor.complete(asked.CompletionRequest(prompts=prompts, echo=body.echo, **fields))

    return await service.answer(request, body, prepare, TextShapes(service, body, body.n_top_logprobs is not None))


POSTS = {"/v1/completions": complete}
