"""Which models a pool keeps loaded, on a device with little memory."""

import gc
import time
from contextlib import nullcontext

import pytest

from sycl_backend import Device, Error, open_device
from syclama.llm.engine import Engine
from syclama.model import open_model
from syclama.options import LLMOptions, ModelOptions, PlacementOptions, UpTo
from syclama.placement import Placement
from syclama.pool import ModelInfo, ModelPool, ModelSpec

MIB = 1 << 20
LONGEST = 1 << 22


@pytest.fixture
def make_pool(tiny, monkeypatch, request):
    """`make_pool(a=n_ctx, ...)` returns a started pool on a device with 160 MiB, and its models."""
    gc.collect()
    limit = open_device().allocated_bytes + 160 * MIB
    monkeypatch.setattr(Device, "free_bytes", lambda device: limit - device.allocated_bytes)
    # Other tests share the device's programs.
    monkeypatch.setattr(Device, "trim", lambda device: None)
    monkeypatch.setattr("syclama.pool.pool._SLACK_BYTES", 0)

    def spec(name, n_ctx):
        options = LLMOptions(n_ctx=n_ctx, n_ubatch=16, fit_target=1, cache_ram=0)
        longer = ModelOptions(override_kv={"llama.context_length": LONGEST})
        return ModelSpec(
            name,
            ModelInfo("embedding" if name == "embedder" else "completion"),
            lambda: open_model(tiny.path, Placement.from_options(PlacementOptions()), longer),
            lambda model: options,
            lambda model: Engine(model, options),
        )

    def make(max_loaded=0, **contexts):
        specs = [spec(name, n_ctx) for name, n_ctx in contexts.items()]
        pool = ModelPool(specs, lambda name, engine: nullcontext(engine.input_processor.n_ctx), max_loaded)
        request.addfinalizer(pool.close)
        pool.start()
        return pool, *pool.models

    return make


def use(pool, model):
    """Use a model once, and return the length of its context."""
    lease = pool.lease(model)
    lease.ready.result(60)
    n_ctx = model.runner
    lease.release()
    return n_ctx


def loaded(pool):
    return [model.name for model in pool.models if model.status == "loaded"]


def test_the_least_recently_used_model_leaves_but_not_for_one_that_cannot_fit(make_pool):
    pool, a, b, c, huge = make_pool(2, a=256, b=256, c=256, huge=LONGEST)
    for model in (a, b, a, c):
        use(pool, model)
    assert loaded(pool) == ["a", "c"] and a.n_loads == 1
    with pytest.raises(Error, match="huge cannot be loaded: not enough memory"):
        use(pool, huge)
    assert loaded(pool) == ["a", "c"]


def test_a_model_is_fitted_as_if_alone_and_leaves_room_for_an_embedder(make_pool):
    pool, a, b, embedder = make_pool(a=UpTo(LONGEST), b=UpTo(LONGEST), embedder=2048)
    n_ctx = use(pool, a)
    assert 8192 < n_ctx < LONGEST
    use(pool, embedder)
    assert loaded(pool) == ["a", "embedder"]
    use(pool, a)
    assert use(pool, b) == n_ctx
    assert loaded(pool) == ["b", "embedder"]


def test_a_busy_model_finishes_its_work_and_then_takes_its_turn_in_the_queue(make_pool):
    pool, a, b = make_pool(1, a=256, b=256)
    running = pool.lease(a)
    running.ready.result(60)
    waiting = [pool.lease(b) for _ in range(3)]
    deadline = time.monotonic() + 60
    while not a.is_draining:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    late = pool.lease(a)
    assert loaded(pool) == ["a"] and not any(lease.ready.done() for lease in (late, *waiting))
    running.release()
    for lease in waiting:
        lease.ready.result(60)
    assert b.n_loads == 1 and not late.ready.done()

    # Nothing leaves for a caller that has given up.
    late.release()
    assert use(pool, b) == 256 and a.n_loads == 1
