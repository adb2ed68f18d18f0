"""Running Chromium, and a server for the chat page whose answers a test writes."""

import asyncio
import contextlib
import socket
import threading
from collections import deque

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from syclama.llm.input_processor import too_long
from syclama.server import chat_page
from syclama.server.errors import HttpError
from syclama.server.formatter import sse_event
from syclama.server.guards import Guards

BREAK = object()
"""This piece of a reply ends the stream before its last line."""


@contextlib.contextmanager
def chromium(path):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=quiet) as browser:
        yield browser


class ScriptedServer:
    """Has the page's own routes and the real check of the key, but no model.

    Each of `replies` answers one request. It is an `HttpError`, or a list of pieces: text, a dict with an event's
    fields, a `threading.Event` to wait for, or `BREAK`. For `n_ctx`, a character counts as a token.
    """

    def __init__(self, port):
        self.address = f"http://127.0.0.1:{port}/"
        self.reset()

    def reset(self):
        self.replies = deque()
        self.requests = []
        self.rendered = []
        self.keys = ()
        self.n_ctx = 10**6
        self.models = {"small": ("completion", "loaded")}

    def application(self):
        def route(method, path, handler, needs_key=True):
            async def endpoint(request):
                try:
                    if needs_key:
                        Guards(self.keys).check_key(request.headers)
                    return await handler(None, request)
                except HttpError as error:
                    return JSONResponse(error.openai_body, error.status)

            return Route(path, endpoint, methods=[method])

        routes = [route("GET", path, handler, needs_key=False) for path, handler in chat_page.PUBLIC_GETS.items()]
        routes.append(route("GET", "/v1/models", self._list_models))
        routes.append(route("POST", "/render-markdown", self._render))
        routes.append(route("POST", "/v1/chat/completions", self._chat))
        return Starlette(routes=routes)

    async def _list_models(self, _, request):
        shared = {"architecture": {"input_modalities": ["text", "image"]}, "max_model_len": self.n_ctx}
        data = [{"id": name, "status": {"value": status}} | shared for name, (_, status) in self.models.items()]
        models = [{"model": name, "capabilities": [kind]} for name, (kind, _) in self.models.items()]
        return JSONResponse({"data": data, "models": models})

    async def _render(self, _, request):
        self.rendered.append((await request.json())["text"])
        return await chat_page.render_markdown(None, request)

    async def _chat(self, _, request):
        body = await request.json()
        self.requests.append(body)
        n_prompt = sum(len(message["content"]) for message in body["messages"])
        if n_prompt > self.n_ctx:
            raise HttpError.from_exception(too_long(n_prompt, self.n_ctx))
        reply = self.replies.popleft() if self.replies else [f"Answer {len(self.requests)}"]
        if isinstance(reply, HttpError):
            raise reply
        # As while a model loads, a wait at the start holds back the response's headers too.
        while reply and isinstance(reply[0], threading.Event) and not reply[0].is_set():
            if await request.is_disconnected():
                break
            await asyncio.sleep(0.005)
        return StreamingResponse(_events(reply), media_type="text/event-stream")


async def _events(reply):
    for piece in reply:
        if piece is BREAK:
            return
        if isinstance(piece, threading.Event):
            while not piece.is_set():
                await asyncio.sleep(0.005)
        elif isinstance(piece, str):
            yield sse_event({"choices": [{"delta": {"content": piece}}]})
        else:
            yield sse_event({"choices": [{"delta": {}}]} | piece)
    yield "data: [DONE]\n\n"


@contextlib.contextmanager
def scripted_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        scripted = ScriptedServer(listener.getsockname()[1])
        config = uvicorn.Config(scripted.application(), log_config=None, ws="none", timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield scripted
        finally:
            server.should_exit = True
            thread.join()
