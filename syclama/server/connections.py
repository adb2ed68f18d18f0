"""Closes idle connections, so that they cannot use up the file descriptors that the process may open."""

from typing import Any

from h11 import SEND_BODY
from uvicorn.protocols.http.h11_impl import H11Protocol

from host_os import most_open_files

# The event loop accepts at most this many connections in one go, before any can be evicted.
ACCEPTED_AT_ONCE = 8
# A client has this long to send a request's headers.
_IDLE_TIMEOUT_SECONDS = 20
# These descriptors are kept for the runtime, and for connections that were accepted before any could be closed.
_RESERVED_FILES = 96


class Connection(H11Protocol):
    """An HTTP/1.1 connection that times out when idle. If there are too many, it evicts the one idle for longest."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.idle_since = self.loop.time()
        self._timer = self.loop.call_later(_IDLE_TIMEOUT_SECONDS, self._close_if_timed_out)
        open_connections = [each for each in self.connections if not each.transport.is_closing()]
        if len(open_connections) > max(most_open_files() - _RESERVED_FILES, ACCEPTED_AT_ONCE):
            # This connection is idle itself, so there always is one to evict.
            evictable = [each for each in open_connections if isinstance(each, Connection) and each.is_evictable]
            oldest = min(evictable, key=lambda each: each.idle_since)
            oldest.transport.abort()

    def on_response_complete(self) -> None:
        self.idle_since = self.loop.time()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    @property
    def is_idle(self) -> bool:
        # uvicorn's `cycle` is the latest request with its response. It is None before the first request.
        return self.cycle is None or self.cycle.response_complete

    @property
    def is_evictable(self) -> bool:
        """A connection may also be evicted while its client is still sending a body."""
        return self.is_idle or self.conn.their_state is SEND_BODY

    def _close_if_timed_out(self) -> None:
        if self.is_idle and self.loop.time() - self.idle_since >= _IDLE_TIMEOUT_SECONDS:
            self.transport.close()
        else:
            self._timer = self.loop.call_later(_IDLE_TIMEOUT_SECONDS, self._close_if_timed_out)
