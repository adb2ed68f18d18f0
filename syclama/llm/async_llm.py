"""`syclama.AsyncLLM`, the calls of `LLM` for asyncio.

The event loop only passes messages. One thread takes the engine's steps for all tasks, and a few others load the model
and prepare prompts.
"""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, Literal, Self, TypeVar, overload

import numpy as np

from graphs.attention import Plan
from sycl_backend import Error
from syclama.generation.pooling import PoolingSequence
from syclama.generation.sequence import SequenceGroup
from syclama.llm.answer import Delta
from syclama.llm.arguments import Arguments, Messages, listed_texts
from syclama.llm.call import Call
from syclama.llm.engine import CLOSED
from syclama.llm.engine_thread import Dispatcher, EngineThread
from syclama.llm.llm import LLM
from syclama.llm.reply import Reply
from syclama.llm.request import TextOrTokens
from syclama.model import Model
from syclama.runtime.int8_report import Int8Use

# More would gain little under the interpreter's lock, and the largest image takes a gigabyte while it is decoded.
_PREPARING_THREADS = 2

Result = TypeVar("Result")


class _ThreadedLLM(LLM):
    """An `LLM` whose engine has a thread of its own."""

    def __init__(self, model: str | os.PathLike[str] | Model, **keywords: Any) -> None:
        super().__init__(model, **keywords)
        self.thread = EngineThread(self._engine, Error(CLOSED))
        self.thread.start()
        # The thread would otherwise keep the model of an `AsyncLLM` that was dropped unclosed.
        self._stop_thread = weakref.finalize(self, self.thread.stop)

    def arguments(self, keywords: Mapping[str, Any]) -> Arguments:
        return self._arguments(keywords)

    def close(self) -> None:
        self._stop_thread()
        self.thread.join()
        del self.thread  # It holds the engine, and so the memory.
        super().close()


class AsyncLLM:
    """A model with a cache, for any number of tasks of one event loop. Their calls share batches.

    The calls take what those of `LLM` take. Cancelling a task, or leaving a stream, frees its sequences.
    """

    def __init__(self, model: str | os.PathLike[str] | Model, **keywords: Any) -> None:
        """This takes the arguments of `LLM`, and returns at once. `async with` or the first call loads the model."""
        self._load = partial(_ThreadedLLM, model, **keywords)
        self._threads = ThreadPoolExecutor(_PREPARING_THREADS, "syclama-prepare")
        self._loading: Future[_ThreadedLLM] | None = None
        self._closing: Future[None] | None = None
        self._dispatcher: Dispatcher | None = None

    @property
    def model(self) -> Model:
        """The model, for tokenizing."""
        return self._llm.model

    @property
    def plans(self) -> list[Plan]:
        """The attention plans that have run, as in `LLM.plans`."""
        return self._llm.plans

    @property
    def int8_uses(self) -> list[Int8Use]:
        """Whether the matmuls and the attention that have run used 8-bit integers, and why not."""
        return self._llm.int8_uses

    async def close(self) -> None:
        """Save the prompt cache, if there is one, and give back the memory. Unfinished calls fail."""
        await asyncio.shield(asyncio.wrap_future(self._start_closing()))

    async def __aenter__(self) -> Self:
        try:
            await self._open()
        except BaseException:
            self._start_closing()  # Loading cannot be interrupted, so the model is freed once that has ended.
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @overload
    def complete(
        self, prompt: TextOrTokens | Sequence[TextOrTokens], *, stream: Literal[True], **keywords: Any
    ) -> AsyncGenerator[Reply, None]: ...
    @overload
    def complete(
        self, prompt: TextOrTokens, *, n: None = None, stream: Literal[False] = False, **keywords: Any
    ) -> Coroutine[Any, Any, Reply]: ...
    @overload
    def complete(
        self, prompt: TextOrTokens, *, n: int, stream: Literal[False] = False, **keywords: Any
    ) -> Coroutine[Any, Any, list[Reply]]: ...
    @overload
    def complete(
        self, prompt: Sequence[TextOrTokens], *, stream: Literal[False] = False, **keywords: Any
    ) -> Coroutine[Any, Any, list[Reply]]: ...
    def complete(self, prompt: Any, *, stream: bool = False, **keywords: Any) -> Any:
        """As `LLM.complete`. Await the result, or with `stream=True` iterate over it with `async for`."""
        generate = self._stream if stream else self._whole
        return generate(lambda llm: llm.arguments(keywords).complete(prompt))

    @overload
    def chat(
        self, messages: Messages | Sequence[Messages], *, stream: Literal[True], **keywords: Any
    ) -> AsyncGenerator[Reply, None]: ...
    @overload
    def chat(
        self, messages: Messages, *, n: None = None, stream: Literal[False] = False, **keywords: Any
    ) -> Coroutine[Any, Any, Reply]: ...
    @overload
    def chat(
        self, messages: Messages, *, n: int, stream: Literal[False] = False, **keywords: Any
    ) -> Coroutine[Any, Any, list[Reply]]: ...
    @overload
    def chat(
        self, messages: Sequence[Messages], *, stream: Literal[False] = False, **keywords: Any
    ) -> Coroutine[Any, Any, list[Reply]]: ...
    def chat(self, messages: Any, *, stream: bool = False, **keywords: Any) -> Any:
        """As `LLM.chat`. Await the result, or with `stream=True` iterate over it with `async for`."""
        generate = self._stream if stream else self._whole
        return generate(lambda llm: llm.arguments(keywords).chat(messages))

    async def apply_template(self, messages: Messages, tools: Sequence[Any] | None = None, **keywords: Any) -> str:
        """Return the text of the prompt that `chat` makes of the same arguments."""
        llm = await self._open()
        return await self._in_thread(lambda: llm.apply_template(messages, tools, **keywords))

    async def embed(
        self, texts: str | Sequence[TextOrTokens], *, normalize: bool = True, truncate: bool = False
    ) -> np.ndarray:
        """Return float32 [texts, width], or [width] for one string. With `truncate`, a long text loses its end."""
        embedder = (await self._open()).thread.engine.embedder
        sequences = await self._in_thread(lambda: [embedder.embedding(text, truncate) for text in listed_texts(texts)])
        await self._run(sequences)
        rows = await self._in_thread(lambda: embedder.embeddings(sequences, normalize))
        return rows[0] if isinstance(texts, str) else rows

    async def rerank(self, query: str, texts: Sequence[str], *, truncate: bool = False) -> np.ndarray:
        """Return a float32 score for each text. The higher it is, the better the text answers `query`."""
        embedder = (await self._open()).thread.engine.embedder
        sequences = await self._in_thread(lambda: embedder.ranking(query, listed_texts(texts), truncate))
        await self._run(sequences)
        return await self._in_thread(lambda: embedder.scores(sequences))

    @property
    def _llm(self) -> _ThreadedLLM:
        self._check_open()
        if not self._loading or not self._loading.done():
            raise Error("the model is not loaded yet; enter `async with`, or await a call first")
        return self._loading.result()

    def _check_open(self) -> None:
        if self._closing:
            raise Error(CLOSED)

    async def _open(self) -> _ThreadedLLM:
        """Wait until the model is loaded."""
        self._check_open()
        if not self._loading:
            self._loading = self._threads.submit(self._load)
        if not self._loading.done():
            await asyncio.shield(asyncio.wrap_future(self._loading))  # Other tasks may be waiting for it too.
        return self._llm

    def _start_closing(self) -> Future[None]:
        if not self._closing:
            self._closing = self._threads.submit(_close_once_loaded, self._loading)
            self._threads.shutdown(wait=False)
        return self._closing

    async def _in_thread(self, work: Callable[[], Result]) -> Result:
        def work_unless_closed() -> Result:
            self._check_open()  # Closing waits in the same queue.
            return work()

        self._check_open()
        return await asyncio.wrap_future(self._threads.submit(work_unless_closed))

    def _dispatcher_of_this_loop(self) -> Dispatcher:
        """A program may call `asyncio.run` several times, but two event loops cannot share the engine at once."""
        if not self._dispatcher or self._dispatcher.loop.is_closed():
            self._dispatcher = Dispatcher(self._llm.thread)
        elif self._dispatcher.loop is not asyncio.get_running_loop():
            raise Error("this AsyncLLM belongs to another event loop; threads can share an LLM")
        return self._dispatcher

    async def _checked_call(self, new_call: Callable[[_ThreadedLLM], Call]) -> Call:
        llm = await self._open()
        call = await self._in_thread(lambda: new_call(llm))
        while not call.is_checked:
            await self._in_thread(call.check)
        return call

    async def _whole(self, new_call: Callable[[_ThreadedLLM], Call]) -> Reply | list[Reply]:
        call = await self._checked_call(new_call)
        if call.shows_progress:
            await self._in_thread(lambda: import_module("rich.progress"))  # The bar would import it on the event loop.
        with call.progress(), self._arrivals(call.group) as arrived:
            while not call.is_finished:
                call.receive(await self._next_delta(call, arrived), streams=False)
        return call.result()

    async def _stream(self, new_call: Callable[[_ThreadedLLM], Call]) -> AsyncGenerator[Reply, None]:
        call = await self._checked_call(new_call)
        with self._arrivals(call.group) as arrived:
            while not call.is_finished:
                if piece := call.receive(await self._next_delta(call, arrived), streams=True):
                    yield piece

    async def _next_delta(self, call: Call, arrived: asyncio.Queue[Delta]) -> Delta:
        if call.has_more_to_start:
            send = partial(self._dispatcher_of_this_loop().post, arrived)
            sequences = await self._in_thread(partial(call.next_sequences, send))
            self._llm.thread.add(sequences)
        return await arrived.get()

    async def _run(self, sequences: list[PoolingSequence]) -> None:
        # A batch is padded to its longest text, so texts of like length go together.
        ordered = sorted(sequences, key=lambda sequence: sequence.n_prompt)
        if not ordered:
            return
        dispatcher = self._dispatcher_of_this_loop()
        with self._arrivals(ordered[0].group) as ended:
            for sequence in ordered:
                sequence.on_end = partial(dispatcher.post, ended, None)
            self._llm.thread.add(ordered)
            for _ in ordered:
                await ended.get()

    @staticmethod
    @contextmanager
    def _arrivals(group: SequenceGroup) -> Iterator[asyncio.Queue[Any]]:
        """Yield a queue for what the sequences of `group` send. The step after the block ends any that are left."""
        try:
            yield asyncio.Queue()
        finally:
            group.is_abandoned = True


def _close_once_loaded(loading: Future[_ThreadedLLM] | None) -> None:
    if loading and not loading.exception():
        loading.result().close()
