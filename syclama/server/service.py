"""What the protocols share: reading a body, and seeing a request through the loop."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import aclosing, nullcontext
from itertools import count
from time import monotonic, time
from typing import Any, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from sycl_backend import format_bytes
from syclama.generation.pooling import PoolingSequence
from syclama.llm.answer import Answer, Delta
from syclama.llm.engine import Engine
from syclama.llm.output import OutputProcessor, ReplyRules
from syclama.server import bodies
from syclama.server.chats import ChatBody
from syclama.server.errors import HttpError
from syclama.server.exchange import Exchange, Mailbox
from syclama.server.log import Log
from syclama.server.sampling import Sampling
from syclama.server.shapes import Shapes, progress
from syclama.server.worker import Worker

MAX_BODY_BYTES = 8 << 20
_LARGE_BODY_BYTES = 1 << 20  # such requests are prepared one at a time, since tokenizing takes 100 times their size
_BODY_SECONDS, _SILENT_SECONDS = 60, 3
_ITEMS_AT_A_TIME = 1 << 15
# These agents gain fields with each release, which their users cannot leave out, and they work without them.
_AGENTS = re.compile(r"claude-cli/|codex", re.IGNORECASE)
Result = TypeVar("Result")


def as_json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


def long_list(items: Sequence[Any], item_size: int = 1) -> str:
    """Writes the JSON a piece at a time, and other threads run between the pieces."""
    step = max(_ITEMS_AT_A_TIME // item_size, 1)
    pieces = (json.dumps(items[first : first + step])[1:-1] for first in range(0, len(items), step))
    return f"[{', '.join(pieces)}]"


def with_long_list(body: bodies.Json, key: str, items: Sequence[Any], item_size: int = 1) -> Response:
    start = json.dumps(body | {key: []}).removesuffix("[]}")
    return Response(f"{start}{long_list(items, item_size)}}}", media_type="application/json")


class Service:
    """The model and its queue, as the routes see them."""

    mailbox: Mailbox  # once the event loop runs

    def __init__(self, engine: Engine, name: str, worker: Worker, log: Log) -> None:
        self.engine = engine
        self.input_processor = engine.input_processor
        self.tokenizer = engine.input_processor.tokenizer
        self.name, self.worker, self.log, self.started = name, worker, log, int(time())
        self._numbers, self._large = count(1), asyncio.Lock()

    def label(self, request: Request) -> str:
        if not hasattr(request.state, "label"):
            request.state.label = f"#{next(self._numbers)} {request.method} {request.scope['path'][:80]}"
        return request.state.label

    async def read(self, request: Request, kind: type[bodies.Kind]) -> bodies.Kind:
        too_large = HttpError(413, f"the body is larger than the limit of {format_bytes(MAX_BODY_BYTES)}")
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        data = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for piece in request.stream():
                    if len(data) + len(piece) > MAX_BODY_BYTES:
                        raise too_large
                    data += piece
        except (TimeoutError, ClientDisconnect):
            raise HttpError(408, f"the body did not arrive whole within {_BODY_SECONDS} seconds") from None
        request.state.is_large = len(data) > _LARGE_BODY_BYTES
        is_from_agent = bool(_AGENTS.match(request.headers.get("user-agent", "")))

        def parsed() -> bodies.Kind:
            body = bodies.parse(kind, bytes(data))
            unknown = bodies.check_fields(body, tolerates_unknown=is_from_agent)
            hosted = [f"tools.type={kind}" for kind in body.hosted_tools()]
            self.log.left_out(request.scope["path"], unknown + hosted)
            return body

        return await self.aside(request, parsed)

    async def aside(self, request: Request, work: Callable[[], Result]) -> Result:
        """In another thread, so that streams go on."""
        async with self._large if request.state.is_large else nullcontext():
            return await run_in_threadpool(work)

    def check_template(self) -> None:
        if not self.input_processor.has_template and self.input_processor.memory_plan.network.generates:
            raise HttpError(400, "the model has no chat template; start the server with --chat-template-file")

    def chat(self, body: ChatBody) -> list[Answer]:
        self.check_template()
        return self.input_processor.chat(body.request(self.input_processor))

    def count_tokens(self, body: ChatBody) -> int:
        self.check_template()
        return len(self.input_processor.chat_tokens(body.request(self.input_processor)))

    async def answer(
        self, request: Request, body: Sampling, prepare: Callable[[], list[Answer]], shapes: Shapes
    ) -> Response:
        self.worker.check_room()
        answers = await self.aside(request, prepare)
        shapes.begin(answers)
        exchange = Exchange(self.mailbox, answers, request.receive)
        deltas = self._logged(self.label(request), exchange)
        if body.stream:
            events = self._events(self.label(request), deltas, shapes, body.return_progress)
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        gathered: list[list[Delta]] = [[] for _ in exchange.sequences]
        async for delta in deltas:
            if delta:
                gathered[delta.choice].append(shapes.trimmed(delta))
        return as_json(shapes.whole(gathered))

    async def _logged(self, label: str, exchange: Exchange) -> AsyncIterator[Delta | None]:
        sequence, told, n_told = exchange.sequences[0], monotonic(), 0
        try:
            async with aclosing(exchange.deltas()) as deltas:  # type: ignore[type-var]
                async for delta in deltas:
                    if n_told < sequence.n_evaluated < sequence.n_prompt and monotonic() - told >= _SILENT_SECONDS:
                        told, n_told = monotonic(), sequence.n_evaluated
                        self.log.reading(label, sequence)
                    yield delta
        finally:
            self.log.answered(label, exchange.sequences)

    async def _events(self, label: str, deltas: Any, shapes: Shapes, reports: bool) -> AsyncIterator[str]:
        sequence, sent, n_reported = shapes.sequences[0], monotonic(), 0
        try:
            async with aclosing(deltas):
                if opening := "".join(shapes.opening()):
                    yield opening
                async for delta in deltas:
                    events: Iterable[str] = shapes.events(shapes.trimmed(delta)) if delta else ()
                    if reports and n_reported < min(sequence.n_evaluated, sequence.n_prompt):
                        n_reported, events = sequence.n_evaluated, [shapes.sign_of_life(progress(sequence)), *events]
                    if (text := "".join(events)) or monotonic() - sent >= _SILENT_SECONDS:
                        sent = monotonic()
                        yield text or shapes.sign_of_life(None)
        except HttpError as refusal:
            self.log.refused(label, refusal)
            yield shapes.failure(refusal)
        else:
            yield "".join(shapes.closing())

    async def read_texts(self, request: Request, prepare: Callable[[], list[PoolingSequence]]) -> list[PoolingSequence]:
        """Submits a few texts at a time. One slot stays free, and requests that wait go before the next few."""
        self.worker.check_room()
        sequences = await self.aside(request, prepare)
        step = max(self.input_processor.memory_plan.settings.n_slots - 1, 1)
        waiting = [
            Answer(sequence, OutputProcessor(self.tokenizer.stream(), (), ReplyRules()))
            for sequence in sorted(sequences, key=lambda sequence: sequence.n_prompt)
        ]
        for first in range(0, len(waiting), step):
            async for _ in Exchange(self.mailbox, waiting[first : first + step], request.receive, True).deltas():
                pass
        if sequences:
            self.log.answered(self.label(request), sequences)
        return sequences
