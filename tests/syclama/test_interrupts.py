"""Ctrl-C at any moment neither hangs an `LLM` or a `Context`, nor leaks pages, nor changes a later result."""

import itertools
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import syclama
from tests.support.interrupts import assert_no_leaks, interrupted_at
from tests.support.models import TEMPLATE, greedy, random_tokens, transformers_logits, worst_nmse

OPTIONS = {"type_k": "f32", "type_v": "f32", "n_ctx": 512, "n_ubatch": 32, "temperature": 0, "ignore_eos": True}
PROMPT = random_tokens(70)
CALLS = {
    "complete": lambda llm: llm.complete([PROMPT, PROMPT[:5]], max_tokens=2),
    "stream": lambda llm: list(llm.complete(PROMPT, max_tokens=2, stream=True)),
    "chat": lambda llm: llm.chat("Hello", max_tokens=2),
    "embed": lambda llm: llm.embed([PROMPT, PROMPT[:5]]),
}


def in_another_thread(action):
    """Run `action` in a new thread, which any lock that was left held would stop, even a reentrant one."""
    results = []
    thread = threading.Thread(target=lambda: results.append(action()), daemon=True)
    thread.start()
    thread.join(60)
    assert results, "it hangs or fails"
    return results[0]


# Python drops an interrupt that comes while it closes a generator.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("call", CALLS)
def test_ctrl_c_at_any_moment_of_a_call(tiny, call):
    llm = syclama.LLM(tiny.model, chat_template_file=TEMPLATE, pooling="mean", **OPTIONS)
    expected = greedy(tiny.reference, PROMPT[:3], 2)
    CALLS[call](llm)
    for moment in itertools.count(0, 7):
        assert_no_leaks(llm)
        if not interrupted_at(moment, lambda: CALLS[call](llm)):
            break
        assert_no_leaks(llm)
        assert in_another_thread(lambda: llm.complete(PROMPT[:3], max_tokens=2).tokens) == expected
    assert moment > 100


@pytest.mark.parametrize("name", ["gemma4", "qwen35"])
def test_ctrl_c_at_any_moment_of_a_context(family, name):
    path, reference = family(name)
    context = syclama.load(path).context(128, "f32", "f32", n_ubatch=4)
    whole = PROMPT + greedy(reference, PROMPT, 2) + [7]
    expected = transformers_logits(reference, whole)[-1]
    cache = context._executor.cache

    def work():
        context.eval(PROMPT[58:64])
        list(context.generate(PROMPT[64:], 2, temperature=0))

    context.eval(PROMPT[:58])
    for moment in itertools.count(0, 11):
        if not interrupted_at(moment, work):
            break
        assert context.tokens == whole[: len(context.tokens)]
        assert worst_nmse(in_another_thread(lambda: context.eval(whole[len(context.tokens) :])), expected) <= 1e-5
        context.truncate(58)
    context.truncate(0)
    assert moment > 100 and cache.store.count_pages().free == cache.n_pages


@pytest.mark.parametrize("n_presses", [1, 3])
def test_a_real_signal_ends_a_call_after_the_step_that_is_running(tiny, monkeypatch, n_presses):
    llm = syclama.LLM(tiny.model, **OPTIONS)
    table = llm._engine.cache.store.states[0].table
    take = table._allocate
    main = threading.main_thread().ident
    handled = threading.Semaphore(0)
    n_pages = 0

    def handle(*_):
        handled.release()
        raise KeyboardInterrupt

    def take_and_press():
        nonlocal n_pages
        n_pages += 1
        page = take()
        for _ in range(n_presses):
            if sys.platform == "win32":  # There a thread that waits for a lock hears of Ctrl-C afterwards.
                signal.raise_signal(signal.SIGINT)
            else:
                threading.Event().wait(0.05)
                signal.pthread_kill(main, signal.SIGINT)
                handled.acquire(timeout=60)
        return page

    previous = signal.signal(signal.SIGINT, handle)
    try:
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(table, "_allocate", take_and_press)
            llm.complete(random_tokens(400))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert n_pages == 1
    assert_no_leaks(llm)
    assert llm.complete(PROMPT, max_tokens=3).tokens == greedy(tiny.reference, PROMPT, 3)


def test_ctrl_c_leaves_another_threads_answer_right(tiny):
    llm = syclama.LLM(tiny.model, **OPTIONS)
    moments = np.random.default_rng(0)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(llm.complete, PROMPT, max_tokens=100)
        while not other.done():
            interrupted_at(moments.integers(1000), lambda: llm.complete([5, 6], max_tokens=9))
    assert other.result().tokens == greedy(tiny.reference, PROMPT, 100)
    assert_no_leaks(llm)


def test_a_program_may_end_in_the_midst_of_a_stream(tiny):
    program = f"import syclama; llm = syclama.LLM({str(tiny.path)!r}, n_ctx=256); "
    program += "stream = llm.complete('It', stream=True, ignore_eos=True); next(stream)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0 and "Traceback" not in result.stderr
