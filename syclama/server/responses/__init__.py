"""Serves OpenAI's Responses API. Nothing is stored, so each request brings its whole conversation."""

from starlette.requests import Request
from starlette.responses import Response

from syclama.server.json_output import json_response
from syclama.server.responses.body import Responses
from syclama.server.responses.formatter import ResponsesFormatter
from syclama.server.service import Service


async def respond(service: Service, request: Request) -> Response:
    body = await service.read_body(request, Responses)
    formatter = await service.in_thread(request, lambda: ResponsesFormatter(service, body))
    return await service.generate(request, body, lambda: service.prepare_chat(request, body), formatter)


async def count_tokens(service: Service, request: Request) -> Response:
    body = await service.read_body(request, Responses)
    count = await service.in_thread(request, lambda: service.count_tokens(request, body))
    return json_response({"object": "response.input_tokens", "input_tokens": count})


POSTS = {"/v1/responses": respond, "/responses": respond}
POSTS |= {"/v1/responses/input_tokens": count_tokens, "/responses/input_tokens": count_tokens}
