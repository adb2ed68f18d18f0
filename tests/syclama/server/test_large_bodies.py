"""Tests how images are cut out of a large body, and how many requests may hold or decode images at once."""

import asyncio
import json
import threading
from contextlib import ExitStack
from unittest import mock

import pytest
from starlette.requests import Request

from syclama.server import large_bodies
from syclama.server.anthropic.body import Messages
from syclama.server.chat_completions import ChatRequest
from syclama.server.errors import HttpError
from syclama.server.llama_cpp import CompletionRequest
from syclama.server.service import Service, Shared

LARGE = "ab/+" * (large_bodies.MAX_TEXT_BYTES // 4)


def with_blocks(*blocks, **options):
    return bytearray(json.dumps({"messages": [{"role": "user", "content": blocks}]}, **options).encode())


def image(data):
    return {"type": "image", "source": {"type": "base64", "data": data}}


def test_images_are_cut_out_and_all_else_stays():
    texts = ["x" * 5000, 'y"' * 5000, f'"data": "{"z" * 5000}"', "w" * 5000 + "\\"]
    documents = [{"type": "document", "source": {"type": "text", "data": text}} for text in texts]
    images = ["short", LARGE, "cd\r\n" * 2000]
    data = with_blocks(*documents, *map(image, images), indent=1)
    # Some encoders of JSON escape these two characters.
    body, strings = large_bodies.parse(Messages, data.replace(b"/", b"\\/", 99).replace(b"+", b"\\u002B", 99))
    found = [block.source.data for block in body.messages[0].content]
    assert found[:4] == texts and max(map(len, found[4:])) < 100
    assert [strings.restore(text) for text in found[4:]] == images


def test_each_image_of_llama_cpps_list_is_cut_out():
    images = ["short", LARGE, LARGE + "cd"]
    data = json.dumps({"prompt": {"multimodal_data": images, "prompt_string": "<__media__>" * 3}})
    body, strings = large_bodies.parse(CompletionRequest, bytearray(data.encode()))
    assert [strings.restore(text) for text in body.prompt.multimodal_data] == images


def test_large_text_is_refused_before_it_is_parsed():
    with mock.patch("syclama.server.bodies.parse") as parse, pytest.raises(HttpError, match="apart from its images"):
        large_bodies.parse(Messages, with_blocks(image(LARGE), {"type": "text", "text": LARGE}))
    assert not parse.called


def test_bad_bytes_in_a_large_image():
    body, strings = large_bodies.parse(Messages, with_blocks(image(LARGE + "é"), ensure_ascii=False))
    with pytest.raises(HttpError, match="not valid base64"):
        strings.restore(body.messages[0].content[0].source.data)


async def read(service, part):
    """Give the service a chat request with one part, and return it once its body has been read."""

    async def receive():
        return {"type": "http.request", "body": bytes(with_blocks(part))}

    request = Request({"type": "http", "path": "/", "headers": []}, receive)
    request.state.resources = ExitStack()
    await service.parse_body(request, ChatRequest)
    return request


def test_two_requests_decode_at_once_and_text_goes_on():
    entered = []
    may_finish = threading.Event()

    def decode():
        entered.append(True)
        may_finish.wait(60)

    async def run():
        service = Service(Shared(mock.Mock(), mock.Mock()))
        photo = {"type": "image", "image": "a" * (2 << 20)}
        requests = [await read(service, photo) for _ in range(3)]
        decodes = [asyncio.create_task(service.in_thread(request, decode)) for request in requests]
        while len(entered) < 2:
            await asyncio.sleep(0.01)
        for text in ("short", "long" * (1 << 19)):
            request = await read(service, {"type": "text", "text": text})
            assert await service.in_thread(request, lambda: len(entered)) == 2
        may_finish.set()
        await asyncio.gather(*decodes)

    asyncio.run(asyncio.wait_for(run(), 30))
    assert len(entered) == 3


def test_a_fifth_large_body_waits_for_a_slot():
    async def run():
        service = Service(Shared(mock.Mock(), mock.Mock()))
        photo = {"type": "image", "image": LARGE}
        requests = [await read(service, photo) for _ in range(4)]
        fifth = asyncio.create_task(read(service, photo))
        await asyncio.sleep(0)
        # Both are parsed under one lock, in the order in which they arrive.
        await read(service, {"type": "text", "text": "long" * (1 << 19)})
        assert not fifth.done()
        requests[0].state.resources.close()
        assert not requests[0].state.cut_strings.spans
        await fifth

    asyncio.run(asyncio.wait_for(run(), 30))
