"""Serves OpenAI's /v1/completions, and holds what /v1/chat/completions shares with it.

A `Delta` is what is new in one generated choice: its parts are pieces of content, of reasoning or of tool calls.
"""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from syclama.llm import request as llm_request
from syclama.llm.answer import Answer, Delta
from syclama.sampling import Logprobs
from syclama.server.bodies import MAX_CHOICES, Body, Json, ListOf, Stops, Token, name_set
from syclama.server.completion_logprobs import CompletionLogprobs
from syclama.server.errors import HttpError
from syclama.server.formatter import Formatter, join_deltas, sse_event, timings
from syclama.server.sampling import SamplingBody
from syclama.server.service import Service
from syclama.tokenizer import Tokenizer

MAX_LOGPROBS = 20
_MAX_ANSWERS = 256  # An evaluation harness sends a whole batch of prompts in one request.


class StreamOptions(Body):
    """What a stream carries beside the answer."""

    IGNORED_FIELDS = name_set("include_obfuscation")
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Schema(Body):
    """A JSON schema for the answer. It is enforced strictly, whatever `strict` says."""

    IGNORED_FIELDS = name_set("name strict description")
    schema_: Json | None = Field(default=None, alias="schema")


class ResponseFormat(Schema):
    """OpenAI has the schema inside `json_schema`. llama.cpp also takes it beside the type."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None

    def answer_schema(self) -> Json | None:
        """Return the JSON schema that the answer must fit, or None for free text."""
        # A schema counts even with no type, but not if the client has asked for "text".
        if self.type == "text" and "type" in self.model_fields_set:
            return None
        if self.json_schema and self.json_schema.schema_ is not None:
            return self.json_schema.schema_
        if self.schema_ is not None or self.type == "text":
            return self.schema_
        if self.type == "json_schema" and not self.json_schema:
            raise HttpError(400, "the response format has the type json_schema, and no schema", "response_format")
        return {"type": "object"}


class OpenAIBody(SamplingBody):
    """The fields that completions and chat completions share."""

    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=-1)
    max_completion_tokens: int | None = Field(None, ge=-1)
    n_probs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    stop: Stops = []
    response_format: ResponseFormat = ResponseFormat()

    def openai_fields(self, tokenizer: Tokenizer, n_top_logprobs: int | None) -> Json:
        """Return the keywords of the library's `Request`."""
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        fields = self.request_fields(tokenizer, limit, self.stop, self.response_format.answer_schema())
        return fields | {"n": self.n, "n_top_logprobs": n_top_logprobs}


class CompletionRequest(OpenAIBody):
    """The body of /v1/completions."""

    SUPPORTED_VALUES = {**OpenAIBody.SUPPORTED_VALUES, "suffix": ("",), "add_special_tokens": (True,)}
    prompt: str | ListOf[Token] | ListOf[str] | ListOf[ListOf[Token]]
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False

    @property
    def n_top_logprobs(self) -> int | None:
        """Number of likeliest tokens to report beside each chosen one. None turns log probabilities off."""
        if self.logprobs is not None:
            return self.logprobs
        return self.n_probs or None


class CompletionFormatter(Formatter):
    """Writes the responses of /v1/completions. The formatter of chat completions overrides what differs."""

    id_prefix = "cmpl"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, service: Service, body: OpenAIBody, has_logprobs: bool) -> None:
        self._tokenizer = service.tokenizer
        self._body = body
        self._has_logprobs = has_logprobs
        self._common_fields = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": service.name,
        }

    def begin(self, answers: Sequence[Answer]) -> None:
        super().begin(answers)
        self._choice_logprobs = [CompletionLogprobs(self._tokenizer, answer) for answer in answers]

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

    def full_response(self, deltas_by_choice: Sequence[Sequence[Delta]]) -> Json:
        choices = [self._choice(join_deltas(deltas), is_full_response=True) for deltas in deltas_by_choice]
        return self._common_fields | {"object": self.response_object, "choices": choices} | self._totals()

    def _chunk(self, choices: list[Json], more: Json) -> str:
        return sse_event(self._common_fields | {"object": self.chunk_object, "choices": choices} | more)

    def delta_events(self, delta: Delta) -> Iterator[str]:
        if not (delta.parts or delta.logprobs or delta.prompt_logprobs or delta.finish):
            return
        more = {}
        if delta.finish or self._body.timings_per_token:
            more["timings"] = timings(self.sequences[delta.choice])
        if self._body.stream_options.continuous_usage_stats:
            more["usage"] = self._usage()
        yield self._chunk([self._choice(delta, is_full_response=False)], more)

    def keep_alive(self, progress: Json | None) -> str:
        if not progress:
            return super().keep_alive(progress)
        empty_choice = self._choice(Delta(0, [], []), is_full_response=False)
        return self._chunk([empty_choice], progress)

    def end_events(self) -> Iterator[str]:
        if self._body.stream_options.include_usage:
            yield self._chunk([], self._totals())
        yield "data: [DONE]\n\n"

    def _choice(self, delta: Delta, is_full_response: bool) -> Json:
        logprobs = self._logprobs_field(delta) if self._has_logprobs else None
        return {"index": delta.choice, "logprobs": logprobs, "finish_reason": delta.finish} | self._text(
            delta, is_full_response
        )

    def _text(self, delta: Delta, is_full_response: bool) -> Json:
        """Return the fields of a choice that hold its output."""
        return {"text": "".join(part.text for part in delta.parts)}

    def _logprobs_field(self, delta: Delta) -> Json:
        return self._choice_logprobs[delta.choice].field(delta)


def logprobs_entry(tokenizer: Tokenizer, logprobs: Logprobs, with_ids: bool = False) -> Json:
    """Return one token's log probabilities in the format of chat completions. The chosen token comes first."""

    def entry(token: int, logprob: float) -> Json:
        piece = tokenizer.piece(token)
        fields = {"token": piece.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(piece)}
        if with_ids:
            fields["id"] = token
        return fields

    chosen, *likeliest = logprobs
    return entry(*chosen) | {"top_logprobs": [entry(token, logprob) for token, logprob in likeliest]}


def split_prompts(prompt: Any, n_choices: int) -> list[Any]:
    """Return the field `prompt` as a list of prompts. It may be one text, one list of tokens, or a list of those."""
    is_one_prompt = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    prompts = [prompt] if is_one_prompt else prompt
    if len(prompts) * n_choices > _MAX_ANSWERS:
        raise HttpError(400, f"a request may ask for at most {_MAX_ANSWERS} answers", "prompt")
    return prompts


async def complete(service: Service, request: Request) -> Response:
    body = await service.read_body(request, CompletionRequest)

    def prepare() -> list[Answer]:
        prompts = split_prompts(body.prompt, body.n)
        fields = body.openai_fields(service.tokenizer, body.n_top_logprobs)
        if body.echo:
            fields["n_prompt_logprobs"] = body.n_top_logprobs
            fields["needs_room"] = fields["generation"].get("max_tokens") != 0
        return service.input_processor.complete(
            llm_request.CompletionRequest(prompts=prompts, echo=body.echo, **fields)
        )

    return await service.generate(
        request, body, prepare, CompletionFormatter(service, body, body.n_top_logprobs is not None)
    )


POSTS = {"/v1/completions": complete}
