"""Anthropic's messages."""

from starlette.requests import Request
from starlette.responses import Response

from syclama.server.anthropic.answers import MessageShapes, error_body
from syclama.server.anthropic.body import Messages
from syclama.server.service import Service, as_json

__all__ = ["POSTS", "error_body"]


async def messages(service: Service, request: Request) -> Response:
    body = await service.read(request, Messages)
    return await service.answer(request, body, lambda: service.chat(body), MessageShapes(service, body))


async def count_tokens(service: Service, request: Request) -> Response:
    body = await service.read(request, Messages)
    return as_json({"input_tokens": await service.aside(request, lambda: service.count_tokens(body))})


POSTS = {"/v1/messages": messages, "/v1/messages/count_tokens": count_tokens}
