"""`ModelPool` loads each model at its first use, keeps as many as fit, and unloads those that are idle.

A caller takes a `Lease`, waits until that is ready, and releases it when its work has ended. A model with a lease is
busy, and is never unloaded. One thread does all loading and unloading, in the order in which models were asked for.
"""

import gc
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Generic, Literal, TypeVar

import host_os
from gguf_io import FileError
from sycl_backend import Device, Error, default_backend
from syclama.llm.engine import Engine
from syclama.model import Model
from syclama.options import LLMOptions
from syclama.pool.catalog import ModelInfo
from syclama.pool.memory import HOST, Bytes, Newcomer, bytes_when_alone, memory_of, planned_bytes

# An embedder or a reranker is small if it takes at most this share of the device. Larger models leave room for it.
_SMALL_FRACTION = 1 / 8
_SLACK_BYTES = 32 << 20  # Free memory varies a little between two loads.
# A request that has just ended may still refer to its model. Unloading waits this long for it to let go.
_COLLECT_SECONDS = 5
_LONGEST_WAIT_SECONDS = 3600

Runner = TypeVar("Runner")  # This is whatever the pool's owner runs a loaded engine with.


class PoolClosed(Error):
    """The pool takes no more work."""


class _Unwanted(Exception):
    """Nobody waits any longer for the model that is being loaded."""


@dataclass(frozen=True)
class ModelSpec:
    """A model that the pool may load."""

    name: str
    info: ModelInfo
    open: Callable[[], Model]  # It reads no weights.
    options: Callable[[Model], LLMOptions]
    start: Callable[[Model], AbstractContextManager[Engine]]  # Leaving the context closes the engine.
    aliases: tuple[str, ...] = ()
    sleep_seconds: float | None = None  # The model is unloaded once it has been idle for this long.
    loads_at_start: bool = False


class PooledModel(Generic[Runner]):
    """The state of one model. Any thread may read it, and only the pool changes it."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.name = spec.name
        self.status: Literal["unloaded", "loading", "loaded", "sleeping"] = "unloaded"
        self.failure: str | None = None  # This says why the latest load failed, if it did.
        self.n_loads = 0
        self.runner: Runner | None = None
        self.engine: Engine | None = None
        self.resources = ExitStack()
        self.planned = Bytes()
        self.users: set[Lease[Runner]] = set()
        self.waiters: list[Lease[Runner]] = []
        self.unload_requests: list[Future[None]] = []
        self.is_draining = False  # New leases wait, so that the model becomes idle and another can have its memory.
        self.last_used = 0.0
        self.turn_ends = 0.0  # It does not drain before this time.

    @property
    def is_open(self) -> bool:
        """Whether a new lease is ready at once."""
        return self.status == "loaded" and not self.is_draining and not self.unload_requests

    @property
    def held(self) -> Bytes:
        """The bytes that unloading the model would free."""
        return self.planned + Bytes({HOST: self.engine.stats().host_cache_bytes if self.engine else 0})


class Lease(Generic[Runner]):
    """One caller's claim on a model. Once `ready` has succeeded, the model stays loaded until `release`."""

    def __init__(self, pool: "ModelPool[Runner]", model: PooledModel[Runner]) -> None:
        self.model = model
        self.asked = time.monotonic()
        self.ready = _new_future()
        self._pool = pool

    def release(self) -> None:
        """Stop using the model, or stop waiting for it."""
        self._pool.release(self)


def _new_future() -> Future[None]:
    """Return a future that cannot be cancelled, so that the pool may always complete it."""
    future = Future[None]()
    future.set_running_or_notify_cancel()
    return future


class ModelPool(Generic[Runner]):
    """Decides which models are loaded. Any thread may call it."""

    def __init__(
        self,
        specs: Iterable[ModelSpec],
        run: Callable[[str, Engine], AbstractContextManager[Runner]],
        max_loaded: int = 0,
        tell: Callable[[str], None] = lambda line: None,
    ) -> None:
        """`run` gives a model's runner for as long as it is loaded. A `max_loaded` of 0 leaves the limit to memory."""
        self.models = [PooledModel[Runner](spec) for spec in specs]
        self.max_loaded = max_loaded
        self._run = run
        self._tell = tell
        self._changed = threading.Condition()
        self._is_stopping = False
        self._host_bytes = 0
        self._small_bytes: dict[str, Bytes] = {}
        self._thread = threading.Thread(target=self._work, name="model pool", daemon=True)

    def find(self, name: str) -> PooledModel[Runner] | None:
        """Return the model with this name or alias, in any letter case. An exact match comes first."""
        names = [(each, model) for model in self.models for each in (model.name, *model.spec.aliases)]
        matches = [model for each, model in names if each == name]
        matches += [model for each, model in names if each.casefold() == name.casefold()]
        return matches[0] if matches else None

    def load_now(self, model: PooledModel[Runner]) -> None:
        """Load a model in the caller's thread, and raise its error if that fails. Call this before `start`."""
        self._load(model, is_wanted=lambda: True)

    def start(self) -> None:
        first = [model for model in self.models if model.spec.loads_at_start]
        for model in first[: self.max_loaded or None]:
            lease = self.lease(model)
            lease.ready.add_done_callback(partial(lambda each, _: each.release(), lease))
        self._thread.start()

    def lease(self, model: PooledModel[Runner]) -> Lease[Runner]:
        """Claim a model, which is loaded if need be. The caller must release the lease, whatever becomes of it."""
        with self._changed:
            if self._is_stopping:
                raise PoolClosed
            lease = Lease(self, model)
            model.waiters.append(lease)
            if model.is_open:
                self._admit(model)
            self._changed.notify_all()
            return lease

    def release(self, lease: Lease[Runner]) -> None:
        model = lease.model
        with self._changed:
            if lease in model.users:
                model.users.remove(lease)
                model.last_used = time.monotonic()
            elif lease in model.waiters:
                model.waiters.remove(lease)
            self._changed.notify_all()

    def unload(self, model: PooledModel[Runner]) -> Future[None]:
        """Have a model unloaded as soon as its current users have finished."""
        done = _new_future()
        with self._changed:
            if self._is_stopping:
                raise PoolClosed
            if model.status in ("loading", "loaded"):
                model.unload_requests.append(done)
                self._changed.notify_all()
            else:
                model.status = "unloaded"
                done.set_result(None)
        return done

    def stop(self) -> None:
        """Refuse all who wait, and all who come later."""
        with self._changed:
            self._is_stopping = True
            for model in self.models:
                self._refuse(model, PoolClosed())
                while model.unload_requests:
                    model.unload_requests.pop().set_exception(PoolClosed())
            self._changed.notify_all()

    def close(self) -> None:
        """Wait for a load that is under way, and close every engine."""
        self.stop()
        if self._thread.is_alive():
            self._thread.join()
        with ExitStack() as closing:
            for model in self.models:
                closing.push(model.resources)

    def _admit(self, model: PooledModel[Runner]) -> None:
        admitted = model.waiters
        model.waiters = []
        model.users.update(admitted)
        for lease in admitted:
            lease.ready.set_result(None)

    def _refuse(self, model: PooledModel[Runner], error: Error) -> None:
        while model.waiters:
            model.waiters.pop(0).ready.set_exception(error)

    @property
    def _loaded(self) -> list[PooledModel[Runner]]:
        return [model for model in self.models if model.status == "loaded"]

    def _work(self) -> None:
        while job := self._next_job():
            try:
                job()
            except Exception:  # A bug in one job must not leave all later requests waiting.
                traceback.print_exc()

    def _next_job(self) -> Callable[[], None] | None:
        """Wait until a model is to be loaded or unloaded. Return None once the pool stops."""
        with self._changed:
            while not self._is_stopping:
                timeout: float = _LONGEST_WAIT_SECONDS
                for model in self.models:
                    if model.users:
                        continue
                    if model.unload_requests:
                        model.status = "unloaded"
                        return partial(self._rest, model, "as was asked")
                    seconds = model.spec.sleep_seconds
                    if model.status == "loaded" and seconds is not None:
                        seconds_left = model.last_used + seconds - time.monotonic()
                        if seconds_left <= 0:
                            model.status = "sleeping"
                            return partial(self._rest, model, f"after {seconds:g} idle seconds")
                        timeout = min(timeout, seconds_left)
                if wanted := [model for model in self.models if model.waiters and model.status != "loaded"]:
                    model = min(wanted, key=lambda each: each.waiters[0].asked)
                    model.status = "loading"
                    return partial(self._load_for_waiters, model)
                self._changed.wait(timeout)
        return None

    def _load_for_waiters(self, model: PooledModel[Runner]) -> None:
        self._tell(f"{model.name}: loading")
        try:
            self._load(model, is_wanted=lambda: bool(model.waiters))
            return
        except _Unwanted:
            failure = None
        except (Error, FileError, OSError) as error:
            failure = " ".join(str(error).splitlines())
        except MemoryError:
            failure = "not enough memory on the host"
        except Exception:
            traceback.print_exc()
            failure = "the server failed; its log says how"
        # Only the message is kept, since the exception's traceback refers to all that was allocated.
        if not self._loaded:
            default_backend().trim()
        _collect_garbage([])
        self._tell(f"{model.name}: cannot be loaded: {failure}" if failure else f"{model.name}: no longer needed")
        with self._changed:
            model.status = "unloaded"
            model.failure = failure
            if failure:
                self._refuse(model, Error(f"the model {model.name} cannot be loaded: {failure}"))

    def _load(self, model: PooledModel[Runner], is_wanted: Callable[[], bool]) -> None:
        began = time.monotonic()
        seconds_waited = 0.0

        def evict(lacking: Bytes) -> None:
            nonlocal seconds_waited
            asked = time.monotonic()
            for victim in self._wait_for_victims(lacking, is_wanted):
                self._unload(victim, f"to make room for {model.name}")
            seconds_waited += time.monotonic() - asked

        opened = model.spec.open()
        if len(self.models) > 1:
            if not self._loaded:
                self._host_bytes = host_os.available_memory()
            held = sum((each.held for each in self._loaded), Bytes())
            opened.neighbours = Newcomer(held, self._host_bytes, partial(self._reserved_bytes, model), evict)
        with ExitStack() as resources:
            engine = resources.enter_context(model.spec.start(opened))
            model.planned = planned_bytes(engine.memory_plan, opened.device)
            model.runner = resources.enter_context(self._run(model.name, engine))
            model.engine = engine
            model.resources = resources.pop_all()
        with self._changed:
            now = time.monotonic()
            model.status = "loaded"
            model.failure = None
            model.n_loads += 1
            model.last_used = now
            # A busy model works for as long as it took to load, so that swapping never takes most of the time.
            model.turn_ends = now + (now - began - seconds_waited)
            self._admit(model)

    def _reserved_bytes(self, newcomer: PooledModel[Runner], device: Device, free_bytes: int) -> int:
        """Return the room that a generating model leaves for one small embedder and one small reranker."""
        if newcomer.spec.info.kind != "completion" or self.max_loaded == 1:
            return 0
        largest: dict[str, int] = {}
        for model in self.models:
            kind = model.spec.info.kind
            if kind != "completion":
                size = self._bytes_of_small(model)[memory_of(device)]
                if 0 < size <= _SMALL_FRACTION * free_bytes:
                    largest[kind] = max(largest.get(kind, 0), size + _SLACK_BYTES)
        return sum(largest.values())

    def _bytes_of_small(self, model: PooledModel[Runner]) -> Bytes:
        if model.name not in self._small_bytes:
            try:
                opened = model.spec.open()
                self._small_bytes[model.name] = bytes_when_alone(opened, model.spec.options(opened))
            except (Error, FileError, OSError):  # Its own first request reports this.
                return Bytes()
        return self._small_bytes[model.name]

    def _wait_for_victims(self, lacking: Bytes, is_wanted: Callable[[], bool]) -> list[PooledModel[Runner]]:
        """Wait until enough models are idle to free the `lacking` bytes and a place, and take them out of use."""
        with self._changed:
            try:
                while is_wanted():
                    victims = self._choose_victims(lacking)
                    busy = [model for model in victims if model.users]
                    if not busy:
                        for model in victims:
                            model.status = "unloaded"
                        return victims
                    now = time.monotonic()
                    for model in busy:
                        model.is_draining = now >= model.turn_ends
                    turns_left = [model.turn_ends - now for model in busy if not model.is_draining]
                    self._changed.wait(min(turns_left, default=None))
                raise _Unwanted
            finally:
                for model in self.models:
                    model.is_draining = False
                    if model.is_open:
                        self._admit(model)

    def _choose_victims(self, lacking: Bytes) -> list[PooledModel[Runner]]:
        """Return the models that must leave: idle ones before busy ones, and the least recently used first."""
        loaded = self._loaded
        held = {model: model.held for model in loaded}
        # A model that may use the margin when it is alone lacks more than the others have.
        to_free = lacking & sum(held.values(), Bytes())
        n_places = len(loaded) + 1 - self.max_loaded if self.max_loaded else 0

        def suffice(models: list[PooledModel[Runner]]) -> bool:
            return len(models) >= n_places and not to_free - sum((held[model] for model in models), Bytes())

        victims = sorted(loaded, key=lambda model: (bool(model.users), not model.is_draining, model.last_used))
        # Each model is spared if the others are enough, and those with the best claim are asked first.
        for model in victims[::-1]:
            others = [each for each in victims if each is not model]
            if suffice(others):
                victims = others
        return victims

    def _rest(self, model: PooledModel[Runner], reason: str) -> None:
        """Unload a model whose memory no other needs. The last one takes the devices' programs and buffers along."""
        self._unload(model, reason, trims_devices=not self._loaded)

    def _unload(self, model: PooledModel[Runner], reason: str, trims_devices: bool = False) -> None:
        """Close a model that has been taken out of use, and return once its memory is free."""
        if model.engine:
            parts = (model.engine, model.engine.memory_plan, model.engine.model.network)
            remains: list[Callable[[], object]] = [weakref.ref(part) for part in parts]
            del parts
            try:
                model.resources.close()
            except (Error, FileError, OSError) as error:
                self._tell(f"warning: {model.name}: {error}")
            except Exception:
                traceback.print_exc()
            model.runner = None
            model.engine = None
            if trims_devices:
                default_backend().trim()
            if not _collect_garbage(remains):
                self._tell(f"warning: {model.name}: some of its memory is still in use")
            self._tell(f"{model.name}: unloaded {reason}")
        with self._changed:
            while model.unload_requests:
                model.unload_requests.pop().set_result(None)


def _collect_garbage(remains: list[Callable[[], object]]) -> bool:
    """Free what only reference cycles hold. Return whether the weak references in `remains` have all died."""
    deadline = time.monotonic() + _COLLECT_SECONDS
    pause = 0.02
    gc.collect()
    while any(part() for part in remains) and time.monotonic() < deadline:
        time.sleep(pause)
        pause *= 2
        gc.collect()
    host_os.trim_heap()
    return not any(part() for part in remains)
