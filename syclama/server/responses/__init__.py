"""OpenAI's responses, with nothing stored: each request brings its whole conversation."""

from starlette.requests import Request
from starlette.responses import Response

from syclama.server.responses.answers import ResponseShapes
from syclama.server.responses.body import Responses
from syclama.server.service import Service, as_json


async def respond(service: Service, request: Request) -> Response:
    body = await service.read(request, Responses)
    shapes = await service.aside(request, lambda: ResponseShapes(service, body))
    return await service.answer(request, body, lambda: service.chat(body), shapes)


async def count_tokens(service: Service, request: Request) -> Response:
    body = await service.read(request, Responses)
    count = await service.aside(request, lambda: service.count_tokens(body))
    return as_json({"object": "response.input_tokens", "input_tokens": count})


POSTS = {"/v1/responses": respond, "/responses": respond}
POSTS |= {"/v1/responses/input_tokens": count_tokens, "/responses/input_tokens": count_tokens}
