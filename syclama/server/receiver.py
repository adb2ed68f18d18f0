"""Receives the bytes of requests' bodies, within limits on their size, their time, and their number in memory."""

import asyncio

from starlette.requests import ClientDisconnect, Request

from sycl_backend import format_bytes
from syclama.server.errors import HttpError
from syclama.server.large_bodies import MAX_BODY_BYTES, MAX_TEXT_BYTES

_TIMEOUT_SECONDS = 60
# This many bodies over the limit on text may be in memory. Further ones wait, and their clients with them.
_LARGE_BODIES_AT_ONCE = 4


class BodyReceiver:
    """Receives bodies. One over the limit on text holds a slot until `request.state.resources` is closed."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(_LARGE_BODIES_AT_ONCE)

    async def receive(self, request: Request, takes_images: bool) -> bytearray:
        limit = MAX_BODY_BYTES if takes_images else MAX_TEXT_BYTES
        too_large = HttpError(413, f"the body is larger than the limit of {format_bytes(limit)}")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        data = bytearray()
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS) as timeout:
                async for chunk in request.stream():
                    size = len(data) + len(chunk)
                    if size > limit:
                        raise too_large
                    if len(data) <= MAX_TEXT_BYTES < size:
                        await self._take_slot(request, timeout)
                    data += chunk
        except (TimeoutError, ClientDisconnect):
            raise HttpError(408, f"the body did not arrive whole within {_TIMEOUT_SECONDS} seconds") from None
        return data

    async def _take_slot(self, request: Request, timeout: asyncio.Timeout) -> None:
        """The wait is not the client's fault, so its time starts again afterwards."""
        timeout.reschedule(None)
        await self._slots.acquire()
        request.state.resources.callback(self._slots.release)
        timeout.reschedule(asyncio.get_running_loop().time() + _TIMEOUT_SECONDS)
