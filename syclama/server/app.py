"""The routes behind their guards, and running them."""

import asyncio
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from syclama.llm.engine import Engine
from syclama.server import anthropic, chat_completions, embeddings, llama_cpp, models, openai, responses
from syclama.server.connections import ACCEPTED_AT_ONCE, Connection
from syclama.server.errors import HttpError
from syclama.server.exchange import Mailbox
from syclama.server.guards import Guards
from syclama.server.log import Log
from syclama.server.metrics import Metrics
from syclama.server.service import Service, as_json
from syclama.server.worker import Worker

Handler = Callable[[Service, Request], Awaitable[Response]]
_BACKLOG = 1024
_SWITCH_SECONDS = 2e-4  # a step needs Python's lock many times, and would wait 5 ms each time beside a busy thread
_PAGE = {"/": ("index.html", "text/html"), "/page.css": ("page.css", "text/css")}
_PAGE |= {f"/{name}": (name, "text/javascript") for name in ("page.js", "markdown.js")}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def _page(service: Service, request: Request) -> Response:
    name, kind = _PAGE[request.scope["path"]]
    return Response((Path(__file__).with_name("page") / name).read_bytes(), headers=_PAGE_HEADERS, media_type=kind)


async def _health(service: Service, request: Request) -> Response:
    return as_json({"status": "ok"})


class Routes:
    def __init__(self, service: Service, guards: Guards) -> None:
        self._service, self._guards, self._metrics = service, guards, Metrics(service.worker)

    def application(self, on_start: Callable[[], None]) -> Starlette:
        service = self._service

        @asynccontextmanager
        async def lifespan(app: Starlette) -> AsyncIterator[None]:
            service.mailbox = Mailbox(service.worker)
            asyncio.get_running_loop().set_exception_handler(self._on_fault)
            service.worker.start()
            on_start()
            yield
            await run_in_threadpool(service.worker.join)

        posts = openai.POSTS | chat_completions.POSTS | responses.POSTS
        posts |= anthropic.POSTS | embeddings.POSTS | llama_cpp.POSTS
        gets = models.GETS | llama_cpp.GETS | {"/metrics": self._report}
        open_to_all = dict.fromkeys(_PAGE, _page) | dict.fromkeys(("/health", "/v1/health"), _health)
        routes = [
            Route(path, self._guarded(handler, needs_key), methods=[method, "OPTIONS"])
            for method, handlers, needs_key in (("POST", posts, True), ("GET", gets, True), ("GET", open_to_all, False))
            for path, handler in handlers.items()
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: self._no_route}, lifespan=lifespan)

    def _on_fault(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        self._service.log.warn(f"{context['message']}: {context.get('exception')}")

    async def _report(self, service: Service, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _refused(self, request: Request, refusal: HttpError, headers: dict[str, str] | None = None) -> Response:
        self._service.log.refused(self._service.label(request), refusal)
        is_anthropics = request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers
        body = anthropic.error_body(refusal) if is_anthropics else refusal.body
        return as_json(body, refusal.status, {"Retry-After": "1"} if refusal.status == 429 else headers)

    async def _no_route(self, request: Request, error: Any) -> Response:
        refusal = HttpError(error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:200]}")
        return self._refused(request, refusal, error.headers)

    def _guarded(self, handler: Handler, needs_key: bool) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            try:
                self._guards.check_origin(request.headers)
                if request.method == "OPTIONS":
                    response = _permission(request)
                else:
                    if needs_key:
                        self._guards.check_key(request.headers)
                    response = await handler(self._service, request)
            except Exception as error:
                if (refusal := HttpError.of(error)).status == 500 and refusal is not error:
                    traceback.print_exc()
                response = self._refused(request, refusal)
            if self._guards.names(origin := request.headers.get("origin", "")):
                response.headers.update({"Access-Control-Allow-Origin": origin, "Vary": "Origin"})
            if needs_key:
                self._metrics.responses.labels(response.status_code).inc()
            return response

        return handle


def _permission(request: Request) -> Response:
    """For a browser that asks before it sends. It counts only with the origin's name, which is added later."""
    allowed = {"Methods": "GET, POST", "Headers": request.headers.get("access-control-request-headers", "")}
    headers = {f"Access-Control-Allow-{key}": value for key, value in (allowed | {"Private-Network": "true"}).items()}
    return Response(status_code=204, headers=headers)


def serve(
    engine: Engine, name: str, listener: socket.socket, max_queue: int, guards: Guards, tell: Callable[[str], None]
) -> None:
    """Returns after SIGINT or SIGTERM, once every unfinished request has been told."""
    worker, log = Worker(engine, max_queue), Log(tell)
    host, port = listener.getsockname()[:2]

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            listener.listen(_BACKLOG)  # asyncio has one number for this and for how many it accepts at once

        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            worker.stop()
            self.should_exit = True
            signal.signal(sig, signal.SIG_DFL)  # a second one does not wait

    log.settings(engine, name)
    sys.setswitchinterval(_SWITCH_SECONDS)
    warnings.showwarning = lambda message, *_: log.warn(str(message))
    warnings.filterwarnings("always", module="syclama")
    routes = Routes(Service(engine, name, worker, log), guards)
    application = routes.application(
        lambda: log.line(f"listening on http://{f'[{host}]' if ':' in host else host}:{port}")
    )
    options: dict[str, Any] = {"http": Connection, "ws": "none", "loop": "asyncio", "backlog": ACCEPTED_AT_ONCE}
    Server(uvicorn.Config(application, log_level="error", timeout_graceful_shutdown=10, **options)).run([listener])
