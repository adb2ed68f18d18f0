"""The routes, and running them."""

import asyncio
import hmac
import json
import signal
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from types import FrameType
from typing import Any

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from sycl_backend import Error, format_bytes
from syclama.llm.answer import Answer, Delta
from syclama.llm.request import BadRequest
from syclama.server import requests
from syclama.server.errors import Refusal
from syclama.server.exchange import Exchange, Mailbox
from syclama.server.metrics import Metrics
from syclama.server.responses import ChatShapes, TextShapes, joined, usage
from syclama.server.service import Service
from syclama.server.worker import Worker

MAX_BODY_BYTES = 8 << 20
_BODY_SECONDS = 60
Handler = Callable[[Request], Awaitable[Response]]


def _json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


def _event(body: Any) -> str:
    return f"data: {json.dumps(body)}\n\n"


async def _read(request: Request, kind: type[requests.Kind]) -> requests.Kind:
    too_large = Refusal(413, f"the body is larger than the limit of {format_bytes(MAX_BODY_BYTES)}")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                if len(body) + len(piece) > MAX_BODY_BYTES:
                    raise too_large
                body += piece
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"the body did not arrive whole within {_BODY_SECONDS} seconds") from None
    return await run_in_threadpool(requests.parse, kind, bytes(body))


class Routes:
    def __init__(self, service: Service, worker: Worker, api_key: str | None) -> None:
        self._service, self._worker, self._api_key = service, worker, api_key
        self._metrics, self._created = Metrics(worker), int(time.time())

    def application(self, on_start: Callable[[], None]) -> Starlette:
        @asynccontextmanager
        async def lifespan(app: Starlette) -> AsyncIterator[None]:
            self._mailbox = Mailbox(self._worker)
            self._worker.start()
            on_start()
            yield
            await run_in_threadpool(self._worker.join)

        posts = {"/v1/chat/completions": self.chat, "/v1/completions": self.complete}
        posts |= {"/tokenize": self.tokenize, "/detokenize": self.detokenize}
        gets = {"/v1/models": self.models, "/v1/models/{name:path}": self.model, "/metrics": self.metrics}
        routes = [Route(path, self._guarded(handler), methods=["POST"]) for path, handler in posts.items()]
        routes += [Route(path, self._guarded(handler)) for path, handler in gets.items()]
        routes.append(Route("/health", self.health))
        return Starlette(routes=routes, exception_handlers={HTTPException: self._no_route}, lifespan=lifespan)

    async def _no_route(self, request: Request, error: Any) -> Response:
        refusal = Refusal(error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:200]}")
        return _json(refusal.body, refusal.status, error.headers)

    def _guarded(self, handler: Handler) -> Handler:
        async def handle(request: Request) -> Response:
            try:
                self._check_key(request)
                response = await handler(request)
            except (Refusal, Error, RecursionError) as error:
                message = "the body is nested too deeply" if isinstance(error, RecursionError) else str(error)
                blame = (error.field, error.code) if isinstance(error, BadRequest) else ()
                refusal = error if isinstance(error, Refusal) else Refusal(400, message, *blame)
                response = _json(refusal.body, refusal.status, {"Retry-After": "1"} if refusal.status == 429 else None)
            self._metrics.responses.labels(response.status_code).inc()
            return response

        return handle

    def _check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        expected = (self._api_key or "").encode(errors="surrogateescape")
        if expected and not (
            hmac.compare_digest(key.strip().encode("latin-1"), expected) and scheme.lower() == "bearer"
        ):
            raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")

    async def health(self, request: Request) -> Response:
        return _json({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _card(self) -> dict[str, Any]:
        card = {"id": self._service.name, "object": "model", "created": self._created, "owned_by": "syclama"}
        return card | {"max_model_len": self._service.n_ctx}

    async def models(self, request: Request) -> Response:
        return _json({"object": "list", "data": [self._card()]})

    async def model(self, request: Request) -> Response:
        if request.path_params["name"] != self._service.name:
            raise Refusal(404, f"the only model here is {self._service.name}", "model", "model_not_found")
        return _json(self._card())

    async def tokenize(self, request: Request) -> Response:
        body = await _read(request, requests.Tokenize)
        encode = partial(
            self._service.tokenizer.encode, body.content, body.parse_special, None if body.add_special else False
        )
        return _json({"tokens": await run_in_threadpool(encode)})

    async def detokenize(self, request: Request) -> Response:
        body = await _read(request, requests.Detokenize)
        return _json({"content": await run_in_threadpool(self._service.tokenizer.decode, body.tokens)})

    async def complete(self, request: Request) -> Response:
        body = await _read(request, requests.Completion)
        shapes = TextShapes(self._service.name, self._service.tokenizer, body.logprobs is not None)
        return await self._answer(request, body, partial(self._service.complete, body), shapes)

    async def chat(self, request: Request) -> Response:
        body = await _read(request, requests.Chat)
        shapes = ChatShapes(self._service.name, self._service.tokenizer, body.logprobs)
        return await self._answer(request, body, partial(self._service.chat, body), shapes)

    async def _answer(
        self, request: Request, body: requests.Generating, prepare: Callable[[], list[Answer]], shapes: TextShapes
    ) -> Response:
        self._worker.check_room()
        exchange = Exchange(self._mailbox, await run_in_threadpool(prepare), request.receive)
        if body.stream:
            events = _events(exchange, body, shapes)
            return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        gathered: list[list[Delta]] = [[] for _ in exchange.jobs]
        async for delta in exchange.deltas():
            gathered[delta.choice].append(delta)
        return _json(shapes.whole([joined(deltas) for deltas in gathered], usage(exchange.jobs, body.n)))


async def _events(exchange: Exchange, body: requests.Generating, shapes: TextShapes) -> AsyncIterator[str]:
    try:
        async for delta in exchange.deltas():
            yield _event(shapes.chunk(delta))
    except Refusal as refusal:
        yield _event(refusal.body)
        return
    if body.stream_options.include_usage:
        yield _event(shapes.chunk(None, usage(exchange.jobs, body.n)))
    yield "data: [DONE]\n\n"


def serve(
    service: Service, listener: socket.socket, max_queue: int, api_key: str | None, on_start: Callable[[], None]
) -> None:
    """Returns after SIGINT or SIGTERM, once every unfinished request has been told."""
    worker = Worker(service.loop, max_queue)

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            worker.stop()
            self.should_exit = True
            signal.signal(sig, signal.SIG_DFL)  # a second one does not wait

    application = Routes(service, worker, api_key).application(on_start)
    Server(uvicorn.Config(application, log_level="error", ws="none", timeout_graceful_shutdown=10)).run([listener])
