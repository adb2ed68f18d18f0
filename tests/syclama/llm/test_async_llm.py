"""syclama.AsyncLLM, against transformers and `LLM`."""

import asyncio
import gc
import threading

import numpy as np
import pytest

import sycl_backend
import syclama
from syclama.llm import llm as llm_module
from syclama.llm.engine import Engine
from syclama.llm.input_processor import InputProcessor
from tests.support.models import TEMPLATE, greedy, random_tokens

EXACT = {"type_k": "f32", "type_v": "f32", "temperature": 0, "n_ctx": 1024, "chat_template_file": TEMPLATE}


def run_with(model, test):
    async def main():
        async with asyncio.timeout(300), syclama.AsyncLLM(model, **EXACT) as llm:
            return await test(llm)

    return asyncio.run(main())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_each_call_equals_that_of_llm_and_none_works_on_the_event_loop(tiny, monkeypatch):
    conversations = [f"Is it {number}?" for number in range(30)]
    with syclama.LLM(tiny.model, **EXACT) as llm:
        expected = [reply.tokens for reply in llm.chat(conversations, max_tokens=3)]
        rows = llm.embed(["It was", "So"])
        text = llm.apply_template("Hi")
    threads = {}

    def watch(owner, name):
        original = getattr(owner, name)

        def watched(*arguments):
            threads.setdefault(name, set()).add(threading.current_thread())
            return original(*arguments)

        monkeypatch.setattr(owner, name, watched)

    for owner, name in [(Engine, "__init__"), (Engine, "step"), (Engine, "close"), (InputProcessor, "_render")]:
        watch(owner, name)

    async def test(llm):
        assert [reply.tokens for reply in await llm.chat(conversations, max_tokens=3)] == expected
        pieces = [piece async for piece in llm.chat(conversations[0], max_tokens=3, stream=True)]
        assert [token for piece in pieces for token in piece.tokens] == expected[0] and pieces[-1].finish_reason
        assert np.allclose(await llm.embed(["It was", "So"]), rows, atol=1e-5)
        assert await llm.apply_template("Hi") == text
        assert await llm.complete([]) == [] and len(await llm.embed([])) == 0
        with pytest.raises(syclama.Error, match="no classifier"):
            await llm.rerank("It", ["was"])
        with pytest.raises(syclama.Error, match=r"conversations\[1\]"):
            await llm.chat(["It", []])

    run_with(tiny.model, test)
    assert len(threads) == 4 and not any(threading.main_thread() in each for each in threads.values())


def test_hundreds_of_tasks_share_batches_and_three_threads(tiny):
    prompts = [random_tokens(9, seed) for seed in range(4)]
    n_threads = threading.active_count()

    async def test(llm):
        core = llm._llm._engine.loop.core
        step = core.step
        seen = []
        core.step = lambda: (step(), seen.append((len(core.scheduler.running), threading.active_count())))
        replies = await asyncio.gather(*(llm.complete(prompt, max_tokens=4) for prompt in prompts * 50))
        assert max(size for size, _ in seen) == 4 and max(count for _, count in seen) <= n_threads + 3
        return [reply.tokens for reply in replies]

    assert run_with(tiny.model, test) == [greedy(tiny.reference, prompt, 4) for prompt in prompts] * 50


def test_cancelling_or_leaving_a_stream_frees_the_sequence(tiny):
    async def test(llm):
        engine = llm._llm._engine
        task = asyncio.create_task(llm.complete("It was", ignore_eos=True))
        await until(lambda: engine.loop.running)
        (cancelled,) = engine.loop.running
        task.cancel()
        await until(lambda: cancelled.finish_reason)
        async for _ in llm.complete("It was", ignore_eos=True, stream=True):
            (left,) = engine.loop.running
            break
        await until(lambda: left.finish_reason)
        assert (cancelled.finish_reason, left.finish_reason) == ("cancelled", "cancelled") and task.cancelled()
        assert not engine.is_busy and engine.count_pages()["free"] == engine.cache.n_pages

    run_with(tiny.model, test)


def test_closing_fails_what_is_unfinished(tiny):
    async def test(llm):
        stream = llm.chat("It", ignore_eos=True, stream=True)
        await anext(stream)
        tasks = [asyncio.create_task(llm.complete(["It"] * 20, ignore_eos=True)) for _ in range(5)]
        await anext(stream)
        await llm.close()
        errors = await asyncio.gather(*tasks, llm.embed("It"), return_exceptions=True)
        assert {(type(error), str(error)) for error in errors} == {(syclama.Error, "this LLM is closed")}
        with pytest.raises(syclama.Error, match="closed"):
            _ = [piece async for piece in stream]

    run_with(tiny.model, test)


def test_the_first_call_loads_and_closing_gives_back_the_memory(tiny):
    device = sycl_backend.open_device()
    device.wait(), gc.collect()
    before = device.allocated_bytes
    llm = syclama.AsyncLLM(tiny.path, **EXACT)
    assert device.allocated_bytes == before
    prompt = random_tokens(9)
    for _ in range(2):  # Each run has an event loop of its own.
        assert asyncio.run(llm.complete(prompt, max_tokens=2)).tokens == greedy(tiny.reference, prompt, 2)
    asyncio.run(llm.close())
    assert device.allocated_bytes == before


def test_a_load_that_fails_raises_and_one_that_is_cancelled_is_closed(tiny, tmp_path, monkeypatch):
    with pytest.raises(syclama.Error, match=r"missing\.gguf"):
        run_with(tmp_path / "missing.gguf", None)
    may_load = threading.Event()
    monkeypatch.setattr(llm_module, "Engine", lambda *arguments: (may_load.wait(), Engine(*arguments))[1])

    async def main():
        llm = syclama.AsyncLLM(tiny.model, **EXACT)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0), llm:
                pass
        may_load.set()
        await llm.close()
        assert llm._loading.result()._open_engine is None

    asyncio.run(main())
