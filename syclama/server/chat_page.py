"""Serves the files of the chat page, and renders its Markdown. None of these routes needs a model."""

from pathlib import Path

import anyio
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from syclama.server import bodies, markdown
from syclama.server.errors import HttpError
from syclama.server.json_output import json_response
from syclama.server.receiver import BodyReceiver

_FOLDER = Path(__file__).with_name("page")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_FILES = {
    "/" if file.name == "index.html" else f"/{file.name}": file
    for file in _FOLDER.iterdir()
    if file.suffix in _MEDIA_TYPES
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_MAX_WAITING = 32
_receiver = BodyReceiver()
# Rendering shares the GIL with the engine, so one text is rendered at a time.
_one_at_a_time = anyio.CapacityLimiter(1)


class MarkdownBody(bodies.Body):
    """The body of /render-markdown."""

    text: str = Field(max_length=markdown.MAX_CHARACTERS)


async def send_file(_: object, request: Request) -> Response:
    file = _FILES[request.scope["path"]]
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])


async def render_markdown(_: object, request: Request) -> Response:
    data = await _receiver.receive(request, False)
    if _one_at_a_time.statistics().tasks_waiting >= _MAX_WAITING:
        raise HttpError(429, "too many texts wait to be rendered; try again")

    def render() -> Response:
        blocks = markdown.render(bodies.parse(MarkdownBody, bytes(data)).text)
        return json_response({"blocks": [block._asdict() for block in blocks]})

    return await anyio.to_thread.run_sync(render, limiter=_one_at_a_time)


PUBLIC_GETS = dict.fromkeys(_FILES, send_file)
POSTS = {"/render-markdown": render_markdown}
