"""`syclama.LLM`, the Python API for text. It turns keyword arguments into requests, and passes them to an `Engine`."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing
from typing import Any, Literal, Self, overload

import numpy as np

from graphs.attention import Plan
from sycl_backend import Error
from syclama.generation.pooling import PoolingSequence
from syclama.llm.answer import Answer, Delta
from syclama.llm.engine import CLOSED, Engine
from syclama.llm.image_files import with_files_read
from syclama.llm.reply import Reply, reply_of
from syclama.llm.request import BadRequest, ChatRequest, CompletionRequest, TextOrTokens
from syclama.model import Model, open_model
from syclama.options import AnswerOptions, LLMOptions, ModelOptions, PlacementOptions
from syclama.placement import Placement
from syclama.runtime.int8_report import Int8Use

Messages = str | Sequence[Mapping[str, Any]]


class LLM:
    """A model with a cache, that completes, chats and embeds. Any thread may call it, and calls run side by side."""

    def __init__(self, model: str | os.PathLike[str] | Model, **keywords: Any) -> None:
        """`model` is a GGUF file, a Hugging Face repository, or a loaded model to share weights with.

        The `keywords` are the fields of `LLMOptions`, which docs/python.md lists.
        """
        options = LLMOptions.from_keywords(keywords)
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
    def complete(self, prompt: TextOrTokens, *, stream: Literal[False] = False, **keywords: Any) -> Reply: ...
    @overload
    def complete(
        self, prompt: Sequence[TextOrTokens], *, stream: Literal[False] = False, **keywords: Any
    ) -> list[Reply]: ...
    @overload
    def complete(
        self, prompt: TextOrTokens | Sequence[TextOrTokens], *, stream: Literal[True], **keywords: Any
    ) -> Iterator[Reply]: ...
    def complete(self, prompt: Any, *, stream: bool = False, **keywords: Any) -> Reply | list[Reply] | Iterator[Reply]:
        """Continue text or tokens as they are. A list of prompts gives a list of replies, generated side by side.

        The `keywords` are the fields of `AnswerOptions`, such as `max_tokens`, `temperature` and `schema`.
        """
        # A list of numbers is one prompt. A list of texts or of lists is several.
        is_list_of_prompts = isinstance(prompt, list | tuple) and (not prompt or isinstance(prompt[0], Sized))
        prompts = prompt if is_list_of_prompts else [prompt]
        request = CompletionRequest(prompts=prompts, needs_room=False, **_request_fields(keywords))
        answers = self._engine.input_processor.complete(request)
        if stream:
            return self._stream(answers)
        replies = self._whole_replies(answers)
        return replies if is_list_of_prompts else replies[0]

    @overload
    def chat(self, messages: Messages, *, stream: Literal[False] = False, **keywords: Any) -> Reply: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **keywords: Any) -> Iterator[Reply]: ...
    def chat(self, messages: Any, *, stream: bool = False, **keywords: Any) -> Reply | Iterator[Reply]:
        """Answer messages in OpenAI's shape, or a string from the user, through the model's own template.

        It takes the keywords of `complete`, and `tools`, `tool_choice`, `parallel_tool_calls` and
        `chat_template_kwargs`. A content's parts may include OpenAI's `image_url` with a data URL, and
        `{"type": "image", "image": ...}` with a path, a file's bytes or a Pillow image.
        """
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        request = ChatRequest(
            messages=with_files_read(messages),
            tools=keywords.pop("tools", None) or (),
            tool_choice=keywords.pop("tool_choice", "auto"),
            parallel_tool_calls=keywords.pop("parallel_tool_calls", True),
            template_variables=keywords.pop("chat_template_kwargs", None) or {},
            **_request_fields(keywords),
        )
        answers = self._engine.input_processor.chat(request)
        return self._stream(answers) if stream else self._whole_replies(answers)[0]

    def embed(
        self, texts: str | Sequence[TextOrTokens], *, normalize: bool = True, truncate: bool = False
    ) -> np.ndarray:
        """Return float32 [texts, width], or [width] for one string. With `truncate`, a long text loses its end."""
        embedder = self._engine.embedder
        sequences = [embedder.embedding(text, truncate) for text in _listed(texts)]
        self._run(sequences)
        rows = embedder.embeddings(sequences, normalize)
        return rows[0] if isinstance(texts, str) else rows

    def rerank(self, query: str, texts: Sequence[str], *, truncate: bool = False) -> np.ndarray:
        """Return a float32 score for each text. The higher it is, the better the text answers `query`."""
        embedder = self._engine.embedder
        sequences = embedder.ranking(query, _listed(texts), truncate)
        self._run(sequences)
        return embedder.scores(sequences)

    def _run(self, sequences: list[PoolingSequence]) -> None:
        # A batch is padded to its longest text, so texts of like length go together.
        self._engine.run(sorted(sequences, key=lambda sequence: sequence.n_prompt))

    def _stream(self, answers: Sequence[Answer]) -> Iterator[Reply]:
        n_generated = Counter[int]()
        with closing(self._engine.stream(answers)) as deltas:
            for delta in deltas:
                n_generated[delta.choice] += len(delta.tokens)
                yield reply_of([delta], answers[delta.choice].sequence, n_generated[delta.choice])

    def _whole_replies(self, answers: Sequence[Answer]) -> list[Reply]:
        deltas_by_choice: list[list[Delta]] = [[] for _ in answers]
        with closing(self._engine.stream(answers)) as deltas:
            for delta in deltas:
                deltas_by_choice[delta.choice].append(delta)
        return [
            reply_of(gathered, answer.sequence, answer.sequence.n_generated)
            for gathered, answer in zip(deltas_by_choice, answers, strict=True)
        ]


def _refuse_options_for_loading(keywords: Mapping[str, Any]) -> None:
    if names := PlacementOptions.known_keywords(keywords):
        raise Error(f"a loaded model has its devices already, so it cannot take {', '.join(names)}")
    if names := ModelOptions.known_keywords(keywords):
        raise Error(f"a loaded model has its weights already; give {', '.join(names)} to syclama.load")


def _request_fields(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Sort a call's keywords into the fields of a `Request`."""
    generation = dict(keywords)
    options = AnswerOptions(
        stop=generation.pop("stop", None),
        schema=generation.pop("schema", None),
        grammar=generation.pop("grammar", None),
    )
    return {"stop": options.stop, "schema": options.schema, "grammar": options.grammar, "generation": generation}


def _listed(texts: Any) -> list[Any]:
    if isinstance(texts, bytes) or not isinstance(texts, Iterable):
        raise BadRequest(f"texts must be a string or a list of them, not {type(texts).__name__}", "input")
    return [texts] if isinstance(texts, str) else list(texts)
