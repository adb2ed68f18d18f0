"""`syclama.LLM`, the Python API for text. It turns keyword arguments into requests, and passes them to an `Engine`."""

import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self, overload

import numpy as np

from graphs.attention import Plan
from sycl_backend import Error
from syclama.generation.pooling import PoolingSequence
from syclama.llm.answer import Delta
from syclama.llm.arguments import Arguments, Messages, listed_texts, read_reasoning
from syclama.llm.call import Call
from syclama.llm.engine import CLOSED, Engine
from syclama.llm.reply import Reply
from syclama.llm.request import TextOrTokens
from syclama.model import Model, open_model
from syclama.options import LLMOptions, ModelOptions, PlacementOptions
from syclama.placement import Placement
from syclama.runtime.int8_report import Int8Use


class LLM:
    """A model with a cache, that completes, chats and embeds. Any thread may call it, and calls run side by side."""

    def __init__(self, model: str | os.PathLike[str] | Model, **keywords: Any) -> None:
        """`model` is a GGUF file, a Hugging Face repository, or a loaded model to share weights with.

        The `keywords` are the fields of `LLMOptions`, which docs/python.md lists.
        """
        if "reasoning_effort" in keywords:
            keywords["chat_template_kwargs"] = read_reasoning(keywords).template_variables
        options = LLMOptions.from_keywords(keywords)
        self._default_schema = keywords.get("schema")
        self._owns_model = not isinstance(model, Model)
        if isinstance(model, Model):
            _refuse_options_for_loading(keywords)
        else:
            model = open_model(model, Placement.from_options(options), options)
        options = LLMOptions.from_keywords(model.sampling_defaults | keywords)
        self._open_engine: Engine | None = Engine(model, options)

    @property
    def _engine(self) -> Engine:
        engine = self._open_engine
        if engine is None:
            raise Error(CLOSED)
        return engine

    @property
    def model(self) -> Model:
        """The model, for tokenizing and for contexts of the caller's own."""
        return self._engine.model

    @property
    def plans(self) -> list[Plan]:
        """The attention plans that have run: the latest for each path and kind of layer, the most recent last."""
        return list(self._engine.executor.plans.values())

    @property
    def int8_uses(self) -> list[Int8Use]:
        """Whether the matmuls and the attention that have run used 8-bit integers, and why not."""
        return self._engine.executor.int8_uses

    def close(self) -> None:
        """Save the prompt cache, if there is one, and give back the memory. Unfinished calls fail."""
        engine = self._open_engine
        self._open_engine = None
        if engine is None:
            return
        try:
            engine.close()
        finally:
            if self._owns_model:
                engine.model.devices.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @overload
    def complete(
        self, prompt: TextOrTokens | Sequence[TextOrTokens], *, stream: Literal[True], **keywords: Any
    ) -> Iterator[Reply]: ...
    @overload
    def complete(
        self, prompt: TextOrTokens, *, n: None = None, stream: Literal[False] = False, **keywords: Any
    ) -> Reply: ...
    @overload
    def complete(
        self, prompt: TextOrTokens, *, n: int, stream: Literal[False] = False, **keywords: Any
    ) -> list[Reply]: ...
    @overload
    def complete(
        self, prompt: Sequence[TextOrTokens], *, stream: Literal[False] = False, **keywords: Any
    ) -> list[Reply]: ...
    def complete(self, prompt: Any, *, stream: bool = False, **keywords: Any) -> Reply | list[Reply] | Iterator[Reply]:
        """Continue text or tokens as they are. A list of prompts gives a list of replies, generated side by side.

        The `keywords` are the fields of `AnswerOptions`, such as `max_tokens`, `temperature` and `schema`, and `n`,
        `logprobs`, `top_logprobs`, `echo` and `progress`. With `n`, the result is a list of that many for each prompt.
        """
        return self._generate(self._arguments(keywords).complete(prompt), stream)

    @overload
    def chat(
        self, messages: Messages | Sequence[Messages], *, stream: Literal[True], **keywords: Any
    ) -> Iterator[Reply]: ...
    @overload
    def chat(self, messages: Messages, *, n: None = None, stream: Literal[False] = False, **keywords: Any) -> Reply: ...
    @overload
    def chat(self, messages: Messages, *, n: int, stream: Literal[False] = False, **keywords: Any) -> list[Reply]: ...
    @overload
    def chat(self, messages: Sequence[Messages], *, stream: Literal[False] = False, **keywords: Any) -> list[Reply]: ...
    def chat(self, messages: Any, *, stream: bool = False, **keywords: Any) -> Reply | list[Reply] | Iterator[Reply]:
        """Answer messages in OpenAI's shape, or a string from the user. A list of those gives a list of replies.

        It takes the keywords of `complete` but `echo`, and `tools`, `tool_choice`, `parallel_tool_calls`,
        `reasoning_effort` and `chat_template_kwargs`. A content's parts may include OpenAI's `image_url` with a data
        URL, and `{"type": "image", "image": ...}` with a path, a file's bytes or a Pillow image.
        """
        return self._generate(self._arguments(keywords).chat(messages), stream)

    def apply_template(self, messages: Messages, tools: Sequence[Any] | None = None, **keywords: Any) -> str:
        """Return the text of the prompt that `chat` makes of the same arguments. An image appears as its marker."""
        return self._arguments(keywords | {"tools": tools}).apply_template(messages)

    def embed(
        self, texts: str | Sequence[TextOrTokens], *, normalize: bool = True, truncate: bool = False
    ) -> np.ndarray:
        """Return float32 [texts, width], or [width] for one string. With `truncate`, a long text loses its end."""
        embedder = self._engine.embedder
        sequences = [embedder.embedding(text, truncate) for text in listed_texts(texts)]
        self._run(sequences)
        rows = embedder.embeddings(sequences, normalize)
        return rows[0] if isinstance(texts, str) else rows

    def rerank(self, query: str, texts: Sequence[str], *, truncate: bool = False) -> np.ndarray:
        """Return a float32 score for each text. The higher it is, the better the text answers `query`."""
        embedder = self._engine.embedder
        sequences = embedder.ranking(query, listed_texts(texts), truncate)
        self._run(sequences)
        return embedder.scores(sequences)

    def _run(self, sequences: list[PoolingSequence]) -> None:
        # A batch is padded to its longest text, so texts of like length go together.
        self._engine.run(sorted(sequences, key=lambda sequence: sequence.n_prompt))

    def _arguments(self, keywords: Mapping[str, Any]) -> Arguments:
        return Arguments(self._engine, self._default_schema, keywords)

    def _generate(self, call: Call, stream: bool) -> Reply | list[Reply] | Iterator[Reply]:
        while not call.is_checked:
            call.check()
        if stream:
            return self._pieces(call, streams=True)
        with call.progress():
            for _ in self._pieces(call, streams=False):
                pass
        return call.result()

    def _pieces(self, call: Call, streams: bool) -> Iterator[Reply]:
        """Run a call to its end, and yield its pieces if it `streams`. Closing the generator cancels it."""
        engine = self._engine
        arrived = deque[Delta]()
        try:
            while not call.is_finished:
                if call.has_more_to_start:
                    engine.add(call.next_sequences(arrived.append))
                while not arrived:
                    engine.step()
                if piece := call.receive(arrived.popleft(), streams):
                    yield piece
        except BaseException:
            call.group.is_abandoned = True  # Even the call below can be interrupted before it starts.
            engine.cancel(call.unfinished)
            raise


def _refuse_options_for_loading(keywords: Mapping[str, Any]) -> None:
    if names := PlacementOptions.known_keywords(keywords):
        raise Error(f"a loaded model has its devices already, so it cannot take {', '.join(names)}")
    if names := ModelOptions.known_keywords(keywords):
        raise Error(f"a loaded model has its weights already; give {', '.join(names)} to syclama.load")
