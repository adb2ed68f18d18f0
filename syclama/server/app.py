"""Builds the web application from the routes of all protocols, and runs it with uvicorn."""

import asyncio
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from types import FrameType
from typing import Any

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from syclama.server import (
    anthropic,
    chat_completions,
    chat_page,
    embeddings,
    llama_cpp,
    models,
    openai,
    responses,
    tokenizing,
)
from syclama.server.connections import ACCEPTED_AT_ONCE, Connection
from syclama.server.errors import HttpError
from syclama.server.guards import Guards
from syclama.server.hosting import Hosting
from syclama.server.json_output import json_response
from syclama.server.log import Log
from syclama.server.metrics import Metrics
from syclama.server.service import Service, Shared

Handler = Callable[[Service, Request], Awaitable[Response]]

_LISTEN_BACKLOG = 1024
# An engine step takes the GIL many times. Beside a busy thread, it would by default wait 5 ms each time.
_GIL_SWITCH_SECONDS = 2e-4


async def _health(service: Service, request: Request) -> Response:
    return json_response({"status": "ok"})


class Router:
    """Wraps every handler in the checks of origin and API key, and turns its exceptions into error responses."""

    def __init__(self, shared: Shared, guards: Guards) -> None:
        self._shared = shared
        self._guards = guards
        self._metrics = Metrics(shared.hosting)

    def application(self, on_start: Callable[[], None]) -> Starlette:
        """Return the application, which starts the pool's thread as it starts, and joins the engines' as it stops."""
        hosting = self._shared.hosting

        @asynccontextmanager
        async def lifespan(app: Starlette) -> AsyncIterator[None]:
            asyncio.get_running_loop().set_exception_handler(self._on_loop_exception)
            hosting.pool.start()
            on_start()
            yield
            hosting.stop()
            for worker in hosting.workers:
                await run_in_threadpool(worker.join)

        return Starlette(routes=self._routes(), exception_handlers={HTTPException: self._no_route}, lifespan=lifespan)

    def _routes(self) -> list[Route]:
        posts = openai.POSTS | chat_completions.POSTS | responses.POSTS | tokenizing.POSTS
        posts |= anthropic.POSTS | embeddings.POSTS | llama_cpp.POSTS | models.POSTS | chat_page.POSTS
        gets = models.GETS | tokenizing.GETS | {"/metrics": self._report_metrics}
        public_gets = chat_page.PUBLIC_GETS | {"/health": _health, "/v1/health": _health}
        return [
            *(self._route("POST", path, handler, needs_key=True) for path, handler in posts.items()),
            *(self._route("GET", path, handler, needs_key=True) for path, handler in gets.items()),
            *(self._route("GET", path, handler, needs_key=False) for path, handler in public_gets.items()),
        ]

    def _route(self, method: str, path: str, handler: Handler, needs_key: bool) -> Route:
        async def respond(service: Service, request: Request) -> Response:
            self._guards.check_origin(request.headers)
            if request.method == "OPTIONS":
                return _cors_preflight_response(request)
            if needs_key:
                self._guards.check_key(request.headers)
            # This frees what a request holds for its body, however the request ends.
            with ExitStack() as request.state.resources:
                return await handler(service, request)

        async def respond_or_refuse(service: Service, request: Request) -> Response:
            try:
                response = await respond(service, request)
            except Exception as exception:
                error = HttpError.from_exception(exception)
                is_bug = error.status == 500 and error is not exception
                if is_bug:
                    traceback.print_exc()
                response = self._error_response(request, error)
            origin = request.headers.get("origin", "")
            if self._guards.is_listed_origin(origin):
                response.headers.update({"Access-Control-Allow-Origin": origin, "Vary": "Origin"})
            if needs_key:
                self._metrics.responses.labels(response.status_code).inc()
            return response

        async def endpoint(request: Request) -> ASGIApp:
            async def respond_and_send(scope: Scope, receive: Receive, send: Send) -> None:
                """A stream needs its model until its last event has been sent."""
                service = Service(self._shared)
                try:
                    response = await respond_or_refuse(service, request)
                    await response(scope, receive, send)
                finally:
                    service.release()

            return respond_and_send

        return Route(path, endpoint, methods=[method, "OPTIONS"])

    def _on_loop_exception(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        self._shared.log.warn(f"{context['message']}: {context.get('exception')}")

    async def _report_metrics(self, service: Service, request: Request) -> Response:
        is_for_one = bool(request.query_params.get("model"))
        chosen = [service.named_model(request)] if is_for_one else service.hosting.pool.models
        return Response(self._metrics.report(chosen), media_type=CONTENT_TYPE_LATEST)

    async def _no_route(self, request: Request, exception: Any) -> Response:
        message = f"{exception.detail}: {request.method} {request.scope['path'][:200]}"
        return self._error_response(request, HttpError(exception.status_code, message), exception.headers)

    def _error_response(self, request: Request, error: HttpError, headers: dict[str, str] | None = None) -> Response:
        """Log an error, and return it in the format of the client's protocol."""
        self._shared.log.request_failed(Service(self._shared).label(request), error)
        is_anthropic = request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers
        body = anthropic.error_body(error) if is_anthropic else error.openai_body
        if error.status == 429:
            headers = {"Retry-After": "1"}
        return json_response(body, error.status, headers)


def _cors_preflight_response(request: Request) -> Response:
    """Answer a browser that asks before it sends. This grants nothing unless the caller adds the allowed origin."""
    headers = {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": request.headers.get("access-control-request-headers", ""),
        "Access-Control-Allow-Private-Network": "true",
    }
    return Response(status_code=204, headers=headers)


class _Server(uvicorn.Server):
    """A uvicorn server that also stops the models on a signal."""

    def __init__(self, config: uvicorn.Config, hosting: Hosting) -> None:
        super().__init__(config)
        self._hosting = hosting

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio uses one number both for the backlog and for how many connections it accepts at once.
        for listener in sockets or ():
            listener.listen(_LISTEN_BACKLOG)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # The signal may have interrupted the event loop inside the pool, so the loop does this at its next turn.
        asyncio.get_running_loop().call_soon_threadsafe(self._hosting.stop)
        self.should_exit = True
        signal.signal(sig, signal.SIG_DFL)  # A second signal ends the process at once.


def serve(hosting: Hosting, listener: socket.socket, guards: Guards, log: Log) -> None:
    """Serve the models. Return after SIGINT or SIGTERM, once every unfinished request has got an error."""
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    warnings.showwarning = lambda message, *_: log.warn(str(message))
    warnings.filterwarnings("always", module="syclama")

    host, port = listener.getsockname()[:2]
    if ":" in host:
        host = f"[{host}]"
    router = Router(Shared(hosting, log), guards)
    config = uvicorn.Config(
        router.application(on_start=lambda: log.line(f"listening on http://{host}:{port}")),
        http=Connection,
        ws="none",
        loop="asyncio",
        backlog=ACCEPTED_AT_ONCE,
        log_level="error",
        timeout_graceful_shutdown=10,
    )
    _Server(config, hosting).run([listener])
