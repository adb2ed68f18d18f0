"""Serves Anthropic's Messages API: /v1/messages, and the count of a request's tokens."""

from starlette.requests import Request
from starlette.responses import Response

from syclama.server.anthropic.body import Messages
from syclama.server.anthropic.formatter import MessageFormatter, error_body
from syclama.server.json_output import json_response
from syclama.server.service import Service

__all__ = ["POSTS", "error_body"]


async def messages(service: Service, request: Request) -> Response:
    body = await service.read_body(request, Messages)
    return await service.generate(
        request, body, lambda: service.prepare_chat(request, body), MessageFormatter(service, body)
    )


async def count_tokens(service: Service, request: Request) -> Response:
    body = await service.read_body(request, Messages)
    return json_response(
        {"input_tokens": await service.in_thread(request, lambda: service.count_tokens(request, body))}
    )


POSTS = {"/v1/messages": messages, "/v1/messages/count_tokens": count_tokens}
