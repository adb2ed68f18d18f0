"""The messages between rank 0 and the other ranks. Each is a JSON list whose first item names its kind."""

import json
from multiprocessing.connection import Connection
from typing import Any, NamedTuple


class RankId(NamedTuple):
    """A process's index among all `size` ranks, and among the `local_size` ranks on its host."""

    rank: int
    size: int
    local_rank: int
    local_size: int


def send(connection: Connection, *message: Any) -> None:
    connection.send_bytes(json.dumps(message).encode())


def receive(connection: Connection) -> list[Any] | None:
    """Wait for the next message. Return None if the other process is gone."""
    try:
        return json.loads(connection.recv_bytes())
    except (EOFError, OSError):
        return None
