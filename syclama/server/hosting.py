"""The server's view of its `ModelPool`: which model a request means, and what is known of each while it is unloaded."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from time import time

from starlette.requests import Request

from sycl_backend import Device, Error
from syclama.llm.engine import Engine
from syclama.options import DEFAULT_N_PARALLEL
from syclama.pool import Lease, ModelInfo, ModelPool, ModelSpec, PoolClosed, PooledModel
from syclama.server.bodies import Json
from syclama.server.delta_stream import DeltaDispatcher
from syclama.server.errors import HttpError
from syclama.server.log import Log
from syclama.server.properties import properties_of
from syclama.server.worker import Worker


@dataclass(frozen=True)
class HostingOptions:
    """How the server offers its models."""

    routes_by_name: bool  # Without this there is one model, which answers to any name.
    max_queue: int
    max_loaded: int = 0
    autoloads: bool = True


class Runner:
    """A loaded engine with its thread."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.engine = engine
        self.worker = Worker(engine, max_queue)

    @cached_property
    def dispatcher(self) -> DeltaDispatcher:
        """It is made at the first request, since it needs the event loop."""
        return DeltaDispatcher(self.worker)


@dataclass
class Record:
    """What is reported of a model without waking it. It refers to nothing that holds the model's memory."""

    info: ModelInfo
    properties: Json = field(default_factory=dict)  # These are empty until the model has been loaded once.
    totals: Counter[str] = field(default_factory=Counter)  # These add up the counters of its closed engines.
    runner: Runner | None = None  # It is set for exactly as long as the engine's counters are not in `totals`.


class Hosting:
    """Finds, loads and describes the models of one server."""

    def __init__(self, specs: Sequence[ModelSpec], options: HostingOptions, log: Log) -> None:
        self.options = options
        self.pool = ModelPool(specs, self._running, options.max_loaded, log.line)
        self.records = {spec.name: Record(spec.info) for spec in specs}
        self.devices: set[Device] = set()  # Some model has been loaded on each of these.
        self.started = int(time())
        self._log = log

    @contextmanager
    def _running(self, name: str, engine: Engine) -> Iterator[Runner]:
        runner = Runner(engine, self.options.max_queue)
        record = self.records[name]
        input_processor = engine.input_processor
        record.info = record.info._replace(n_ctx=input_processor.n_ctx, sees_images=input_processor.sees_images)
        record.properties = properties_of(engine)
        self.devices = self.devices | {each.device for each in engine.executor.runners}
        self._log.settings(engine, name)
        runner.worker.start()
        record.runner = runner
        try:
            yield runner
        finally:
            runner.worker.join()
            self.records[name] = Record(record.info, record.properties, record.totals + Counter(engine.stats().totals))

    def find(self, name: object) -> PooledModel[Runner]:
        """Return the model that a request names. The name is only ever compared, and never opened or fetched."""
        models = self.pool.models
        is_missing = name is None or name == ""
        if not self.options.routes_by_name or (is_missing and len(models) == 1):
            return models[0]
        if isinstance(name, str) and (model := self.pool.find(name)):
            return model
        choices = f"the models here are {', '.join(model.name for model in models)}"
        if is_missing or not isinstance(name, str):
            raise HttpError(400, f"model: the request must name one; {choices}", "model")
        quoted = repr(name[:200])
        raise HttpError(404, f"there is no model {quoted}; {choices}", "model", "model_not_found", private=quoted)

    def lease(self, model: PooledModel[Runner], may_load: bool) -> Lease[Runner]:
        """Claim a model for a request, unless too many wait for it already."""
        if model.status == "unloaded" and not may_load:
            raise HttpError(400, f"the model {model.name} is not loaded; POST /models/load does that", "model")
        n_slots = self.records[model.name].properties.get("total_slots", DEFAULT_N_PARALLEL)
        if len(model.waiters) >= n_slots + self.options.max_queue:
            raise HttpError(429, f"the queue is full: {len(model.waiters)} requests wait for {model.name} to load")
        with _pool_errors():
            return self.pool.lease(model)

    async def unload(self, model: PooledModel[Runner], request: Request) -> None:
        if not self.options.routes_by_name:
            raise HttpError(400, "this server has only the model of -m or -hf; --sleep-idle-seconds unloads that")
        with _pool_errors():
            done = self.pool.unload(model)
        await wait_for_pool(done, request)

    @property
    def workers(self) -> list[Worker]:
        runners = [record.runner for record in list(self.records.values())]
        return [runner.worker for runner in runners if runner]

    def stop(self) -> None:
        """Fail all requests, whether they run or wait."""
        self.pool.stop()
        for worker in self.workers:
            worker.stop()


@contextmanager
def _pool_errors() -> Iterator[None]:
    try:
        yield
    except PoolClosed:
        raise HttpError(503, "the server is shutting down") from None
    except Error as error:
        raise HttpError(500, str(error), "model", "model_load_failed") from None


async def wait_for_pool(future: Future[None], request: Request) -> None:
    """Wait until the pool has done something for a request whose body has been read, or until its client leaves."""
    if not future.done():
        done = asyncio.wrap_future(future)
        gone = asyncio.create_task(_wait_for_disconnect(request))
        try:
            await asyncio.wait([done, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            if not done.cancel():
                done.exception()  # asyncio would otherwise report it as lost.
    if not future.done():
        raise HttpError(499, "the client has gone")
    with _pool_errors():
        future.result()


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
