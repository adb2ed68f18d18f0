"""llama.cpp's own routes."""

from collections import abc
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from syclama.generation import Sequence
from syclama.llm import request as asked
from syclama.llm.answer import Answer, Delta
from syclama.server import chat_completions, openai
from syclama.server.bodies import MAX_CHOICES, Body, Json, Many, Record, Token, names
from syclama.server.lines import LineLimits
from syclama.server.service import Service, as_json, with_long_list
from syclama.server.shapes import Shapes, event, filled_context, joined, timings
from syclama.tokenizer import Tokenizer


class CompletionRequest(openai.Generating):
    """The body of /completion."""

    # Front ends send the fields of many runtimes at once, and in this protocol those of the others mean nothing.
    ACCEPTS_UNKNOWN = True
    prompt: str | Many[Token] | Many[str | Many[Token]] | Many[str | Token] = ""
    n_cmpl: int | None = Field(None, ge=1, le=MAX_CHOICES)
    logprobs: int | bool = 0
    return_tokens: bool = False
    response_fields: Many[str] = Field([], max_length=256)
    n_indent: int = Field(0, ge=0)
    t_max_predict_ms: int = Field(-1, ge=-1)

    def request_fields(self, tokenizer: Tokenizer) -> Json:
        n_top_logprobs = self.n_probs or min(max(int(self.logprobs), 0), openai.MAX_LOGPROBS)
        return self.fields(tokenizer, n_top_logprobs or None) | {"n": self.n_cmpl or self.n}


class OtherFile(Record):
    """A file that gives context to the one being filled in."""

    filename: str = "other"
    text: str


class InfillRequest(CompletionRequest):
    """The body of /infill."""

    prompt: str = ""
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: Many[OtherFile] = Field([], max_length=1024)

    def _idle_samplers(self) -> frozenset[str]:
        """llama.cpp's editor plugins always list its infill sampler, which we lack, and have no setting for that."""
        return super()._idle_samplers() | {"infill", "i"}


class Tokenize(Body):
    """The body of /tokenize."""

    HARMLESS = names("model")
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(Body):
    """The body of /detokenize."""

    HARMLESS = names("model")
    tokens: Many[Token]


def _selected(piece: Json, paths: abc.Sequence[str]) -> Json:
    """A path such as timings/prompt_n names an inner field, and becomes its key."""
    selected = {}
    for path in paths:
        value: Any = piece
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected


class CompletionShapes(Shapes):
    """The answers of /completion and /infill."""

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

    def trimmed(self, delta: Delta) -> Delta:
        return self._limits[delta.choice].applied(delta) if self._limits else delta

    def _ending(self, sequence: Sequence, delta: Delta) -> Json:
        stop_type = "eos" if delta.stop is None else "word"
        if delta.finish == "length":
            stop_type = "limit"
        return {
            "stop_type": stop_type,
            "stopping_word": delta.stop or "",
            "truncated": filled_context(sequence, delta, self._service.input_processor.n_ctx),
            "model": self._service.name,
            "tokens_cached": sequence.n_cached or 0,
        }

    def _piece(self, delta: Delta) -> Json:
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
                openai.scored(tokenizer, each, with_ids=True) for each in delta.logprobs
            ]
        if delta.finish or body.timings_per_token:
            piece["timings"] = timings(sequence)
        if not delta.finish:
            return piece
        piece |= self._ending(sequence, delta)
        return _selected(piece, body.response_fields) if body.response_fields else piece

    def whole(self, gathered: abc.Sequence[abc.Sequence[Delta]]) -> Json | list[Json]:
        pieces = [self._piece(joined(deltas)) for deltas in gathered]
        return pieces if len(pieces) > 1 else pieces[0]

    def events(self, delta: Delta) -> Iterator[str]:
        yield event(self._piece(delta))

    def sign_of_life(self, news: Json | None) -> str:
        return event(self._piece(Delta(0, [], [])) | news) if news else super().sign_of_life(news)


async def complete(service: Service, request: Request) -> Response:
    body, tokenizer = await service.read(request, CompletionRequest), service.tokenizer

    def prepare() -> list[Answer]:
        given: Any = body.prompt
        if isinstance(given, list) and {str, int} == set(map(type, given)):  # one prompt, of text and tokens in turn
            service.input_processor.refuse_if_huge(" ".join(map(str, given)))
            parts = (
                [p] if isinstance(p, int) else tokenizer.encode(p, True, None if not n else False)
                for n, p in enumerate(given)
            )
            given = [token for part in parts for token in part]
        prompts = openai.listed_prompts(given, body.n_cmpl or body.n)
        return service.input_processor.complete(
            asked.CompletionRequest(prompts=prompts, **body.request_fields(service.tokenizer))
        )

    return await service.answer(request, body, prepare, CompletionShapes(service, body))


async def infill(service: Service, request: Request) -> Response:
    body = await service.read(request, InfillRequest)

    def prepare() -> list[Answer]:
        files = [(file.filename, file.text) for file in body.input_extra]
        texts: Json = {"prefix": body.input_prefix, "suffix": body.input_suffix, "begun": body.prompt}
        return service.input_processor.infill(
            asked.InfillRequest(**texts, other_files=files, **body.request_fields(service.tokenizer))
        )

    return await service.answer(request, body, prepare, CompletionShapes(service, body))


async def apply_template(service: Service, request: Request) -> Response:
    body = await service.read(request, chat_completions.ChatRequest)
    service.check_template()
    input_processor = service.input_processor
    prompt = await service.aside(request, lambda: input_processor.render(body.request(input_processor)))
    return as_json({"prompt": prompt.text.replace(prompt.guard, "")})


async def tokenize(service: Service, request: Request) -> Response:
    body, tokenizer = await service.read(request, Tokenize), service.tokenizer

    def with_piece(token: int) -> Json:
        piece = tokenizer.piece(token)
        return {
            "id": token,
            "piece": text if (text := piece.decode(errors="ignore")).encode() == piece else list(piece),
        }

    def result() -> Response:
        tokens = tokenizer.encode(body.content, body.parse_special, None if body.add_special else False)
        known = {token: with_piece(token) for token in set(tokens)} if body.with_pieces else {}
        return with_long_list({}, "tokens", [known[token] for token in tokens] if known else tokens)

    return await service.aside(request, result)


async def detokenize(service: Service, request: Request) -> Response:
    body = await service.read(request, Detokenize)
    return as_json({"content": await service.aside(request, lambda: service.tokenizer.decode(body.tokens))})


async def props(service: Service, request: Request) -> Response:
    input_processor = service.input_processor
    settings, defaults = (
        input_processor.memory_plan.settings,
        {k: v for k, v in vars(input_processor.defaults).items() if k != "logit_bias"},
    )
    limit = defaults["max_tokens"]
    cache = {"type_k": settings.type_k.name, "type_v": settings.type_v.name, "pages": service.worker.pages}
    return as_json(
        {
            "default_generation_settings": {
                "n_ctx": input_processor.n_ctx,
                "params": defaults | {"n_predict": -1 if limit is None else limit},
            },
            "total_slots": settings.n_slots,
            "model_alias": service.name,
            "model_path": input_processor.memory_plan.network.weights.file.path.name,
            "chat_template": input_processor.template.source if input_processor.has_template else "",
            "modalities": {"vision": False, "audio": False},
            "build_info": f"syclama {version('syclama')}",
            "device": str(service.engine.model.devices),
            "cache": cache | {"ram_bytes": service.engine.stats().host_cache_bytes},
        }
    )


def _work_of(sequence: Sequence) -> Json:
    counts = {"n_prompt_tokens": sequence.n_prompt, "n_prompt_tokens_cache": sequence.n_cached or 0}
    counts["n_prompt_tokens_processed"] = min(sequence.n_evaluated, sequence.n_prompt)
    return counts | {"next_token": [{"has_next_token": True, "n_decoded": sequence.n_generated}]}


async def slots(service: Service, request: Request) -> Response:
    """All slots share one pool, so a request's place in this list may change."""
    running, settings = (
        dict(enumerate(service.engine.stats().running)),
        service.input_processor.memory_plan.settings,
    )
    common = {"n_ctx": settings.n_ctx, "speculative": bool(service.engine.draft_source)}
    places = [{"id": n, "is_processing": n in running} | common for n in range(settings.n_slots)]
    return as_json([place | (_work_of(running[n]) if n in running else {}) for n, place in enumerate(places)])


POSTS = {"/completion": complete, "/completions": complete, "/infill": infill, "/apply-template": apply_template}
POSTS |= {"/tokenize": tokenize, "/detokenize": detokenize}
GETS = {"/props": props, "/slots": slots}
