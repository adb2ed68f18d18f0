"""A rank other than 0: it does as it is told until it is dismissed, or rank 0 is gone."""

import os
import queue
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from sycl_backend import Error, default_backend
from sycl_backend.oneccl import CollectiveError, Communicator
from syclama.files import open_model_file
from syclama.models import declare_network
from syclama.options import ModelOptions
from syclama.ranks.devices import device_for
from syclama.ranks.wire import RankId, receive, send
from syclama.runtime.batch import Input
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.fit import plan_memory
from syclama.runtime.settings import ContextSettings
from syclama.weights.adjusted import adjusted
from syclama.weights.shard import Shard

_VERDICT_SECONDS = 3  # for rank 0 to find out who has died


class Follower:
    def __init__(self, rank_id: RankId, leader: Connection) -> None:
        self._rank_id, self._leader = rank_id, leader
        self._kept: dict[int, Any] = {}  # models and engines

    def join(self, unique_id: str) -> None:
        self._communicator = Communicator(*self._rank_id)
        self._communicator.join(bytes.fromhex(unique_id))

    def model(
        self, number: int, path: str, asked: dict[str, Any], split: Any, devices: list[str], threads: int | None
    ) -> None:
        device = device_for(default_backend(), self._rank_id, devices, threads)
        shard = Shard(split, self._rank_id.rank, self._rank_id.size)
        network = declare_network(adjusted(open_model_file(path), ModelOptions(**asked)), device.facts, shard)
        network.weights.upload(device)
        self._kept[number] = network, device
        send(self._leader, "answer", device.hardware.describe())

    def executor(self, number: int, model: int, settings: dict[str, Any]) -> None:
        network, device = self._kept[model]
        memory_plan = plan_memory(device, network, ContextSettings.from_plain(settings))
        memory_plan.transfers.communicator = self._communicator
        self._kept[number] = ModelExecutor(device, memory_plan)
        send(self._leader, "answer", device.allocated_bytes)

    def obey(self, order: str, *arguments: Any) -> None:
        if order in ("join", "model", "executor"):
            getattr(self, order)(*arguments)
        elif order == "drop":
            self._kept.pop(arguments[0], None)
        elif order == "forward":
            self._kept[arguments[0]].forward([Input.from_plain(plain) for plain in arguments[1]])
        elif order in ("truncate", "fork", "free"):
            getattr(self._kept[arguments[0]].cache, order)(*arguments[1:])


def follow(rank_id: RankId, leader: Connection) -> NoReturn:
    orders = queue.SimpleQueue[list[Any]]()

    def listen() -> None:
        """It ends the process itself, since the main thread may be inside a collective."""
        while (order := receive(leader)) and order != ["stop"]:
            orders.put(order)
        if not order and rank_id.rank == 1:
            print("\nerror: rank 0 has died, so the other ranks have stopped", file=sys.stderr, flush=True)
        os._exit(int(not order))

    threading.Thread(target=listen, daemon=True).start()
    follower = Follower(rank_id, leader)
    try:
        while True:
            follower.obey(*orders.get())
    except Exception as error:
        if isinstance(error, CollectiveError):
            time.sleep(_VERDICT_SECONDS)
        elif not isinstance(error, Error):
            traceback.print_exc()
        send(leader, "error", str(error))
    while True:
        time.sleep(60)


if __name__ == "__main__":
    descriptor, rank, size = map(int, sys.argv[1:])
    follow(RankId(rank, size, rank, size), Connection(descriptor))
