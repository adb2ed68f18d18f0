"""Connections that ask nothing must not use up the files that a process may open."""

from typing import Any

from h11 import SEND_BODY
from uvicorn.protocols.http.h11_impl import H11Protocol

from host_os import most_open_files

_PATIENCE_SECONDS = 20  # for a request's headers
ACCEPTED_AT_ONCE = 8
_SPARE_FILES = 96  # for the runtime, and for connections that were accepted before any could be closed


class Connection(H11Protocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._since, self._timer = self.loop.time(), self.loop.call_later(_PATIENCE_SECONDS, self._check)
        others = [each for each in self.connections if not each.transport.is_closing()]
        if len(others) > max(most_open_files() - _SPARE_FILES, ACCEPTED_AT_ONCE):
            idle = [each for each in others if isinstance(each, Connection) and each._is_idle(or_slow=True)]
            min(idle, key=lambda each: each._since).transport.abort()

    def on_response_complete(self) -> None:
        self._since = self.loop.time()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _is_idle(self, or_slow: bool = False) -> bool:
        cycle = self.cycle
        return cycle is None or cycle.response_complete or (or_slow and self.conn.their_state is SEND_BODY)

    def _check(self) -> None:
        if self._is_idle() and self.loop.time() - self._since >= _PATIENCE_SECONDS:
            self.transport.close()
        else:
            self._timer = self.loop.call_later(_PATIENCE_SECONDS, self._check)
