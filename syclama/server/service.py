"""The steps that the routes of all protocols share: read a body, run it on the engine, and send the response.

An `Answer` is one generated choice of a request, and a `Delta` is what is new in an answer since its last delta.
"""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, nullcontext
from itertools import count
from time import monotonic
from typing import TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from syclama.generation.pooling import PoolingSequence
from syclama.llm.answer import Answer, Delta
from syclama.llm.engine import Engine
from syclama.llm.input_processor import InputProcessor
from syclama.llm.output import OutputProcessor, ReplyRules
from syclama.llm.request import ChatRequest
from syclama.pool import Lease, PooledModel
from syclama.server import bodies, large_bodies
from syclama.server.chats import ChatBody
from syclama.server.delta_stream import DeltaDispatcher, DeltaStream
from syclama.server.errors import HttpError
from syclama.server.formatter import Formatter, prefill_progress
from syclama.server.hosting import Hosting, Runner, wait_for_pool
from syclama.server.images import ImageReader
from syclama.server.json_output import json_response
from syclama.server.log import Log
from syclama.server.receiver import BodyReceiver
from syclama.server.sampling import SamplingBody
from syclama.server.worker import Worker
from syclama.tokenizer import Tokenizer

# Requests with more text than this are prepared one at a time, since tokenizing takes 100 times its size in memory.
_LARGE_BODY_BYTES = 1 << 20
# This many requests may decode images at once. The largest image takes over a gigabyte while it is decoded.
_DECODES_AT_ONCE = 2
_KEEP_ALIVE_SECONDS = 3
_PREFILL_LOG_SECONDS = 3
# These agents gain fields with each release, which their users cannot leave out, and they work without them.
_CODING_AGENTS = re.compile(r"claude-cli/|codex", re.IGNORECASE)

Result = TypeVar("Result")


class Shared:
    """What all requests of a server share: its models, its log, and its limits on large bodies and images."""

    def __init__(self, hosting: Hosting, log: Log) -> None:
        self.hosting = hosting
        self.log = log
        self.request_numbers = count(1)
        self.large_request_lock = asyncio.Lock()
        self.decode_slots = asyncio.Semaphore(_DECODES_AT_ONCE)
        self.receiver = BodyReceiver()


class Service:
    """The server as one request sees it. `read_body` finds the request's model, which stays loaded until `release`."""

    name: str
    engine: Engine
    input_processor: InputProcessor
    tokenizer: Tokenizer
    worker: Worker
    dispatcher: DeltaDispatcher

    def __init__(self, shared: Shared) -> None:
        self.hosting = shared.hosting
        self.log = shared.log
        self._shared = shared
        self._lease: Lease[Runner] | None = None

    def named_model(self, request: Request, body: bodies.Body | None = None) -> PooledModel[Runner]:
        """Return the model that the body names, or else the URL's query."""
        fields = (body.model_extra if body else None) or {}
        return self.hosting.find(fields.get("model") or request.query_params.get("model"))

    async def use_model(self, request: Request, model: PooledModel[Runner], may_load: bool) -> None:
        """Wait until the model is loaded, and run the rest of this request on it."""
        if self.hosting.options.routes_by_name:
            request.state.label = f"{self.label(request)} [{model.name}]"
        self._lease = self.hosting.lease(model, may_load)
        await wait_for_pool(self._lease.ready, request)
        assert model.runner
        self.name = model.name
        self.engine = model.runner.engine
        self.input_processor = self.engine.input_processor
        self.tokenizer = self.input_processor.tokenizer
        self.worker = model.runner.worker
        self.dispatcher = model.runner.dispatcher

    def release(self) -> None:
        if self._lease:
            self._lease.release()

    def label(self, request: Request) -> str:
        """Return the name of a request in the log, such as `#7 POST /v1/messages`."""
        if not hasattr(request.state, "label"):
            request.state.label = f"#{next(self._shared.request_numbers)} {request.method} {request.scope['path'][:80]}"
        return request.state.label

    async def read_body(self, request: Request, body_type: type[bodies.BodyType]) -> bodies.BodyType:
        """Return a request's body once its model is ready. A malformed body loads no model."""
        body = await self.parse_body(request, body_type)
        asked = request.query_params.get("autoload", "").lower()
        may_load = asked in ("true", "1") if asked else self.hosting.options.autoloads
        await self.use_model(request, self.named_model(request, body), may_load)
        request.state.decodes_images = request.state.decodes_images and self.input_processor.sees_images
        return body

    async def parse_body(self, request: Request, body_type: type[bodies.BodyType]) -> bodies.BodyType:
        """Receive and validate a request's JSON body. Fields that are accepted but not honoured go to the log."""
        data = await self._shared.receiver.receive(request, body_type.TAKES_IMAGES)
        request.state.decodes_images = False
        request.state.is_large = len(data) > _LARGE_BODY_BYTES
        is_from_agent = bool(_CODING_AGENTS.match(request.headers.get("user-agent", "")))

        def parse() -> bodies.BodyType:
            body, cut_strings = large_bodies.parse(body_type, data)
            request.state.cut_strings = cut_strings
            request.state.resources.callback(cut_strings.clear)
            objects = list(body.objects())
            unknown_fields = bodies.check_fields(objects, tolerates_unknown=is_from_agent)
            image_sizes = [cut_strings.size_of(text) for _, part in objects for text in part.image_texts()]
            request.state.is_large = len(data) - sum(image_sizes) > _LARGE_BODY_BYTES
            request.state.decodes_images = bool(image_sizes)
            hosted_tools = [f"tools.type={tool_type}" for tool_type in body.hosted_tools()]
            self.log.ignored_fields(request.scope["path"], unknown_fields + hosted_tools)
            return body

        return await self.in_thread(request, parse)

    async def in_thread(self, request: Request, work: Callable[[], Result]) -> Result:
        """Do slow work for a request in another thread, so that the streams of other requests go on."""
        # A request waits for its turn here, where it holds none of the threads that other requests need.
        decode_slot = self._shared.decode_slots if request.state.decodes_images else nullcontext()
        large_request_lock = self._shared.large_request_lock if request.state.is_large else nullcontext()
        async with decode_slot, large_request_lock:
            return await run_in_threadpool(work)

    def image_reader(self, request: Request) -> ImageReader:
        return ImageReader(self.input_processor.sees_images, request.state.cut_strings)

    def chat_request(self, request: Request, body: ChatBody) -> ChatRequest:
        if not self.input_processor.has_template and self.input_processor.memory_plan.network.generates:
            raise HttpError(400, "the model has no chat template; start the server with --chat-template-file")
        return body.to_request(self.input_processor, self.image_reader(request))

    def prepare_chat(self, request: Request, body: ChatBody) -> list[Answer]:
        return self.input_processor.chat(self.chat_request(request, body))

    def count_tokens(self, request: Request, body: ChatBody) -> int:
        return len(self.input_processor.chat_tokens(self.chat_request(request, body)))

    async def generate(
        self, request: Request, body: SamplingBody, prepare: Callable[[], list[Answer]], formatter: Formatter
    ) -> Response:
        """Queue the answers that `prepare` builds, and return them as one JSON response or as a stream of events."""
        self.worker.check_capacity()  # A request that would be turned away is not worth tokenizing.
        answers = await self.in_thread(request, prepare)
        request.state.resources.close()  # The body is not needed while the answers wait and run.
        formatter.begin(answers)
        stream = DeltaStream(self.dispatcher, answers, request.receive)
        label = self.label(request)
        deltas = self._logged_deltas(label, stream)
        if body.stream:
            events = self._sse_events(label, deltas, formatter, body.return_progress)
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")

        deltas_by_choice: list[list[Delta]] = [[] for _ in answers]
        async for delta in deltas:
            if delta:
                deltas_by_choice[delta.choice].append(formatter.trim(delta))
        return json_response(formatter.full_response(deltas_by_choice))

    async def run_pooling(
        self, request: Request, prepare: Callable[[], list[PoolingSequence]]
    ) -> list[PoolingSequence]:
        """Run the texts of an embedding or reranking request, and return their finished sequences.

        They are queued a few at a time, so that one slot stays free and waiting requests go before the next few.
        """
        self.worker.check_capacity()
        sequences = await self.in_thread(request, prepare)
        batch_size = max(self.input_processor.memory_plan.settings.n_slots - 1, 1)
        # These generate no text. They are wrapped as answers only so that a `DeltaStream` can wait for their end.
        answers = [
            Answer(sequence, OutputProcessor(self.tokenizer.stream(), (), ReplyRules()))
            for sequence in sorted(sequences, key=lambda sequence: sequence.n_prompt)
        ]
        for start in range(0, len(answers), batch_size):
            batch = answers[start : start + batch_size]
            async for _ in DeltaStream(self.dispatcher, batch, request.receive, is_admitted=True).deltas():
                pass
        if sequences:
            self.log.request_finished(self.label(request), sequences)
        return sequences

    async def _logged_deltas(self, label: str, stream: DeltaStream) -> AsyncGenerator[Delta | None, None]:
        """Pass the deltas on, and log the progress of a long prefill and the end of the request."""
        sequence = stream.sequences[0]
        last_logged = monotonic()
        n_logged = 0
        try:
            async with aclosing(stream.deltas()) as deltas:
                async for delta in deltas:
                    prefill_has_advanced = n_logged < sequence.n_evaluated < sequence.n_prompt
                    if prefill_has_advanced and monotonic() - last_logged >= _PREFILL_LOG_SECONDS:
                        last_logged = monotonic()
                        n_logged = sequence.n_evaluated
                        self.log.prefill_progress(label, sequence)
                    yield delta
        finally:
            self.log.request_finished(label, stream.sequences)

    async def _sse_events(
        self, label: str, deltas: AsyncGenerator[Delta | None, None], formatter: Formatter, reports_progress: bool
    ) -> AsyncIterator[str]:
        """Yield the text of a streamed response. A delta of None says that nothing new has come for a moment."""
        sequence = formatter.sequences[0]
        last_sent = monotonic()
        n_reported = 0
        try:
            async with aclosing(deltas):
                if start := "".join(formatter.start_events()):
                    yield start
                async for delta in deltas:
                    text = ""
                    if reports_progress and n_reported < min(sequence.n_evaluated, sequence.n_prompt):
                        n_reported = sequence.n_evaluated
                        text += formatter.keep_alive(prefill_progress(sequence))
                    if delta:
                        text += "".join(formatter.delta_events(formatter.trim(delta)))
                    if text or monotonic() - last_sent >= _KEEP_ALIVE_SECONDS:
                        last_sent = monotonic()
                        yield text or formatter.keep_alive(None)
        except HttpError as error:
            # The status line has been sent, so the error becomes the last event.
            self.log.request_failed(label, error)
            yield formatter.error_event(error)
        else:
            yield "".join(formatter.end_events())
