"""Orders and answers between ranks, as JSON."""

import json
from multiprocessing.connection import Connection
from typing import Any, NamedTuple


class RankId(NamedTuple):
    """A rank's place among all, and among those on its host."""

    rank: int
    size: int
    local_rank: int
    local_size: int


def send(connection: Connection, *message: Any) -> None:
    connection.send_bytes(json.dumps(message).encode())


def receive(connection: Connection) -> list[Any] | None:
    """None if the other side is gone."""
    try:
        return json.loads(connection.recv_bytes())
    except (EOFError, OSError):
        return None
