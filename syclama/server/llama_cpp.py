"""Serves the routes that only llama.cpp's server has, such as /completion, /infill and /apply-template.

A `Delta` is what is new in one generated choice since its last delta.
"""

from collections import abc
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import Field, model_validator
from starlette.requests import Request
from starlette.responses import Response

from syclama.generation import Sequence
from syclama.llm import request as llm_request
from syclama.llm.answer import Answer, Delta
from syclama.server import chat_completions, openai
from syclama.server.bodies import MAX_CHOICES, Body, Json, LenientBody, ListOf, Token
from syclama.server.formatter import Formatter, hit_context_limit, join_deltas, sse_event, timings
from syclama.server.images import MAX_IMAGES, ImageReader
from syclama.server.json_output import json_response
from syclama.server.line_limits import LineLimits
from syclama.server.service import Service
from syclama.tokenizer import Tokenizer

MEDIA_MARKER = "<__media__>"


class PromptWithImages(Body):
    """A prompt whose text has a marker in the place of each image."""

    prompt_string: str
    multimodal_data: ListOf[str] = Field([], max_length=MAX_IMAGES)

    @model_validator(mode="after")
    def _has_a_marker_for_each_image(self) -> Self:
        if self.multimodal_data and self.prompt_string.count(MEDIA_MARKER) != len(self.multimodal_data):
            raise ValueError(f"prompt_string must have {MEDIA_MARKER} once for each image in multimodal_data")
        return self

    def image_texts(self) -> abc.Sequence[str]:
        return self.multimodal_data

    def to_library(self, images: ImageReader) -> str | llm_request.TextWithImages:
        if not self.multimodal_data:
            return self.prompt_string
        first_text, *texts = self.prompt_string.split(MEDIA_MARKER)
        pieces: list[str | bytes] = [first_text]
        for data, text in zip(self.multimodal_data, texts, strict=True):
            pieces += [images.read(data, "user", "multimodal_data"), text]
        return llm_request.TextWithImages(pieces)


_PromptsWithImages = Annotated[ListOf[str | ListOf[Token] | PromptWithImages], Field(max_length=MAX_CHOICES)]


class CompletionRequest(openai.OpenAIBody):
    """The body of /completion."""

    # Front ends send the fields of many runtimes at once, and in this protocol those of the others mean nothing.
    ACCEPTS_UNKNOWN = True
    TAKES_IMAGES = True
    prompt: (
        str | ListOf[Token] | ListOf[str | ListOf[Token]] | ListOf[str | Token] | PromptWithImages | _PromptsWithImages
    ) = ""
    n_cmpl: int | None = Field(None, ge=1, le=MAX_CHOICES)
    logprobs: int | bool = 0
    return_tokens: bool = False
    response_fields: ListOf[str] = Field([], max_length=256)
    n_indent: int = Field(0, ge=0)
    t_max_predict_ms: int = Field(-1, ge=-1)

    def completion_fields(self, tokenizer: Tokenizer) -> Json:
        n_top_logprobs = self.n_probs or min(max(int(self.logprobs), 0), openai.MAX_LOGPROBS)
        return self.openai_fields(tokenizer, n_top_logprobs or None) | {"n": self.n_cmpl or self.n}


class OtherFile(LenientBody):
    """A file that gives context to the one being filled in."""

    filename: str = "other"
    text: str


class InfillRequest(CompletionRequest):
    """The body of /infill."""

    TAKES_IMAGES = False
    prompt: str = ""
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: ListOf[OtherFile] = Field([], max_length=1024)

    def _no_op_samplers(self) -> frozenset[str]:
        """llama.cpp's editor plugins always list its infill sampler, which we lack, and have no setting for that."""
        return super()._no_op_samplers() | {"infill", "i"}


def _select_fields(piece: Json, paths: abc.Sequence[str]) -> Json:
    """Keep only the `response_fields`. A path such as timings/prompt_n names an inner field, and becomes its key."""
    selected = {}
    for path in paths:
        value: Any = piece
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected


class LlamaCppFormatter(Formatter):
    """Writes the responses of /completion and /infill."""

    def __init__(self, service: Service, body: CompletionRequest) -> None:
        self._service = service
        self._body = body
        self._limits: list[LineLimits] = []

    def begin(self, answers: abc.Sequence[Answer]) -> None:
        super().begin(answers)
        if self._body.n_indent or self._body.t_max_predict_ms > 0:
            self._limits = [
                LineLimits(sequence, self._body.n_indent, self._body.t_max_predict_ms) for sequence in self.sequences
            ]

    def trim(self, delta: Delta) -> Delta:
        return self._limits[delta.choice].apply(delta) if self._limits else delta

    def _stop_fields(self, sequence: Sequence, delta: Delta) -> Json:
        stop_type = "eos" if delta.stop is None else "word"
        if delta.finish == "length":
            stop_type = "limit"
        return {
            "stop_type": stop_type,
            "stopping_word": delta.stop or "",
            "truncated": hit_context_limit(sequence, delta, self._service.input_processor.n_ctx),
            "model": self._service.name,
            "tokens_cached": sequence.n_cached or 0,
        }

    def _piece(self, delta: Delta) -> Json:
        """Return one event of a stream, or for the joined deltas of an answer its full response."""
        sequence = self.sequences[delta.choice]
        body = self._body
        piece = {
            "index": delta.choice,
            "content": "".join(part.text for part in delta.parts),
            "id_slot": -1,
            "tokens": list(delta.tokens) if body.stream or body.return_tokens else [],
            "stop": delta.finish is not None,
            "tokens_predicted": sequence.n_generated,
            "tokens_evaluated": sequence.n_prompt,
        }
        if delta.logprobs:
            tokenizer = self._service.tokenizer
            piece["completion_probabilities"] = [
                openai.logprobs_entry(tokenizer, each, with_ids=True) for each in delta.logprobs
            ]
        if delta.finish or body.timings_per_token:
            piece["timings"] = timings(sequence)
        if not delta.finish:
            return piece
        piece |= self._stop_fields(sequence, delta)
        return _select_fields(piece, body.response_fields) if body.response_fields else piece

    def full_response(self, deltas_by_choice: abc.Sequence[abc.Sequence[Delta]]) -> Json | list[Json]:
        pieces = [self._piece(join_deltas(deltas)) for deltas in deltas_by_choice]
        return pieces if len(pieces) > 1 else pieces[0]

    def delta_events(self, delta: Delta) -> Iterator[str]:
        yield sse_event(self._piece(delta))

    def keep_alive(self, progress: Json | None) -> str:
        if not progress:
            return super().keep_alive(progress)
        return sse_event(self._piece(Delta(0, [], [])) | progress)


def _tokenize_mixed_prompt(service: Service, parts: list[str | int]) -> list[int]:
    """Tokenize one prompt in which texts and tokens take turns. Only a text at its very start may get a BOS token."""
    service.input_processor.refuse_if_huge(" ".join(map(str, parts)))
    tokens = []
    for index, part in enumerate(parts):
        if isinstance(part, int):
            tokens.append(part)
        else:
            tokens += service.tokenizer.encode(part, True, bos=None if index == 0 else False)
    return tokens


async def complete(service: Service, request: Request) -> Response:
    body = await service.read_body(request, CompletionRequest)

    def prepare() -> list[Answer]:
        prompt: Any = [body.prompt] if isinstance(body.prompt, PromptWithImages) else body.prompt
        if isinstance(prompt, list) and set(map(type, prompt)) == {str, int}:
            prompt = _tokenize_mixed_prompt(service, prompt)
        prompts = openai.split_prompts(prompt, body.n_cmpl or body.n)
        images = service.image_reader(request)
        prompts = [each.to_library(images) if isinstance(each, PromptWithImages) else each for each in prompts]
        fields = body.completion_fields(service.tokenizer)
        return service.input_processor.complete(llm_request.CompletionRequest(prompts=prompts, **fields))

    return await service.generate(request, body, prepare, LlamaCppFormatter(service, body))


async def infill(service: Service, request: Request) -> Response:
    body = await service.read_body(request, InfillRequest)

    def prepare() -> list[Answer]:
        files = [(file.filename, file.text) for file in body.input_extra]
        texts: Json = {"prefix": body.input_prefix, "suffix": body.input_suffix, "begun": body.prompt}
        return service.input_processor.infill(
            llm_request.InfillRequest(**texts, other_files=files, **body.completion_fields(service.tokenizer))
        )

    return await service.generate(request, body, prepare, LlamaCppFormatter(service, body))


async def apply_template(service: Service, request: Request) -> Response:
    body = await service.read_body(request, chat_completions.ChatRequest)
    input_processor = service.input_processor
    prompt = await service.in_thread(request, lambda: input_processor.render(service.chat_request(request, body)))
    # The guard is a character that keeps a special token's text inside a message from being read as that token.
    return json_response({"prompt": prompt.text.replace(prompt.guard, "")})


POSTS = {
    "/completion": complete,
    "/completions": complete,
    "/infill": infill,
    "/apply-template": apply_template,
}
