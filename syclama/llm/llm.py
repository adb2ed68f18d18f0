"""syclama.LLM"""

import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing
from functools import partial
from typing import Any, Literal, Self, Unpack, overload

import numpy as np

from graphs.attention import Plan
from sycl_backend import Error
from syclama import options
from syclama.generation.pooling import PoolingSequence
from syclama.llm.answer import Answer, Delta
from syclama.llm.engine import Command, Engine
from syclama.llm.reply import Reply, reply_of
from syclama.llm.request import BadRequest, ChatRequest, CompletionRequest, TextOrTokens
from syclama.model import Model, open_model
from syclama.options import AnswerOptions, LLMOptions
from syclama.placement import Placement

Messages = str | Sequence[Mapping[str, Any]]
_CLOSED = "this LLM is closed"


class ChatOptions(AnswerOptions, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any] | None


def _common(given: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `Request`."""
    own = options.checked(AnswerOptions, {name: given.pop(name, None) for name in ("stop", "schema", "grammar")})
    return {"stop": own["stop"], "schema": own["schema"], "grammar": own["grammar"], "generation": given}


def _listed(texts: Any) -> list[Any]:
    if isinstance(texts, bytes) or not isinstance(texts, Iterable):
        raise BadRequest(f"texts must be a string or a list of them, not {type(texts).__name__}", "input")
    return [texts] if isinstance(texts, str) else list(texts)


class LLM:
    """A model with a cache, that completes, chats and embeds. Any thread may call it, and calls run side by side."""

    def __init__(
        self, model: str | os.PathLike[str] | Model, *, _command: Command | None = None, **given: Unpack[LLMOptions]
    ) -> None:
        """`model` is a GGUF file, a Hugging Face repository, or a loaded model to share weights with."""
        asked, placing = options.checked(LLMOptions, given), options.within(options.PlacementOptions, given)
        self._owns_model = not isinstance(model, Model)
        if isinstance(model, Model) and placing:
            raise Error(f"a loaded model has its devices already, so it cannot take {', '.join(placing)}")
        if isinstance(model, Model) and (late := options.within(options.ModelOptions, given)):
            raise Error(f"a loaded model has its weights already; give {', '.join(late)} to syclama.load")
        model = model if isinstance(model, Model) else open_model(model, Placement.of(placing), **asked)
        asked = options.checked(LLMOptions, model.sampling_defaults | given)
        self._open_host: Engine | None = Engine(model, asked, _command or Command())

    @property
    def _engine(self) -> Engine:
        if (host := self._open_host) is None:
            raise Error(_CLOSED)
        return host

    @property
    def model(self) -> Model:
        """For tokenizing, and for contexts of one's own."""
        return self._engine.model

    @property
    def plans(self) -> list[Plan]:
        """The attention plans that have run: the latest for each path and kind of layer, the most recent last."""
        return list(self._engine.executor.plans.values())

    def close(self) -> None:
        """Save the prompt cache, if there is one, and give back the memory. Unfinished calls fail."""
        host, self._open_host = self._open_host, None
        if host:
            try:
                host.close(Error(_CLOSED))
            finally:
                if self._owns_model:
                    host.model.devices.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @overload
    def complete(  # type: ignore[overload-overlap]
        self, prompt: TextOrTokens, *, stream: Literal[False] = False, **given: Unpack[AnswerOptions]
    ) -> Reply: ...
    @overload
    def complete(
        self, prompt: Sequence[TextOrTokens], *, stream: Literal[False] = False, **given: Unpack[AnswerOptions]
    ) -> list[Reply]: ...
    @overload
    def complete(
        self, prompt: TextOrTokens | Sequence[TextOrTokens], *, stream: Literal[True], **given: Unpack[AnswerOptions]
    ) -> Iterator[Reply]: ...
    def complete(self, prompt: Any, *, stream: bool = False, **given: Any) -> Reply | list[Reply] | Iterator[Reply]:
        """Continue text or tokens as they are. A list of prompts gives a list of replies, generated side by side."""
        many = isinstance(prompt, list | tuple) and all(isinstance(each, Sized) for each in prompt[:1])
        request = CompletionRequest(prompts=prompt if many else [prompt], needs_room=False, **_common(given))
        answers = self._engine.input_processor.complete(request)
        if stream:
            return self._stream(answers)
        return self._whole(answers) if many else self._whole(answers)[0]

    @overload
    def chat(self, messages: Messages, *, stream: Literal[False] = False, **given: Unpack[ChatOptions]) -> Reply: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **given: Unpack[ChatOptions]) -> Iterator[Reply]: ...
    def chat(self, messages: Any, *, stream: bool = False, **given: Any) -> Reply | Iterator[Reply]:
        """Answer messages in OpenAI's shape, or a string from the user, through the model's own template."""
        request = ChatRequest(
            messages=[{"role": "user", "content": messages}] if isinstance(messages, str) else messages,
            tools=given.pop("tools", None) or (),
            tool_choice=given.pop("tool_choice", "auto"),
            parallel_tool_calls=given.pop("parallel_tool_calls", True),
            template_variables=given.pop("chat_template_kwargs", None) or {},
            **_common(given),
        )
        answers = self._engine.input_processor.chat(request)
        return self._stream(answers) if stream else self._whole(answers)[0]

    def embed(
        self, texts: str | Sequence[TextOrTokens], *, normalize: bool = True, truncate: bool = False
    ) -> np.ndarray:
        """Float32 [texts, width], or [width] for one string. With `truncate`, a text that is too long loses its end."""
        reader = self._engine.embedder
        rows = reader.embeddings(self._read([reader.embedding(text, truncate) for text in _listed(texts)]), normalize)
        return rows[0] if isinstance(texts, str) else rows

    def rerank(self, query: str, texts: Sequence[str], *, truncate: bool = False) -> np.ndarray:
        """Float32 [texts]: the higher, the better a text answers `query`."""
        reader = self._engine.embedder
        return reader.scores(self._read(reader.ranking(query, _listed(texts), truncate)))

    def _read(self, sequences: list[PoolingSequence]) -> list[PoolingSequence]:
        if not sequences:
            return sequences
        host = self._engine
        ordered = sorted(sequences, key=lambda sequence: sequence.n_prompt)  # A batch is padded to its longest text.
        try:
            host.submit(ordered)
            for sequence in sequences:
                while host.loop.step_unless(partial(getattr, sequence, "finish_reason")):
                    pass
        except BaseException:
            ordered[0].group.is_abandoned = True  # This comes first, since Ctrl-C can interrupt the call below.
            host.loop.cancel(sequences)
            raise
        return sequences

    def _deltas(self, answers: Sequence[Answer]) -> Iterator[Delta]:
        if not answers:
            return
        host = self._engine
        sequences = [answer.sequence for answer in answers]
        arrived = deque[Delta]()
        for index, answer in enumerate(answers):
            answer.connect(index, arrived.append)
        n_unfinished = len(sequences)
        try:
            host.submit(sequences)
            with host.command.progress() as report:
                while host.loop.step_unless(lambda: arrived):
                    report(f"prompt of {sequences[0].n_prompt} tokens", sequences[0].n_evaluated, sequences[0].n_prompt)
            while n_unfinished:
                while host.loop.step_unless(lambda: arrived):
                    pass
                delta = arrived.popleft()
                if delta.finish is not None:
                    if error := sequences[delta.choice].error:
                        raise error
                    n_unfinished -= 1
                yield delta
        except BaseException:
            sequences[0].group.is_abandoned = True  # This comes first, since Ctrl-C can interrupt the call below.
            if n_unfinished:
                host.loop.cancel(sequences)
            raise

    def _stream(self, answers: Sequence[Answer]) -> Iterator[Reply]:
        counts = Counter[int]()
        with closing(self._deltas(answers)) as deltas:  # type: ignore[type-var]
            for delta in deltas:
                counts[delta.choice] += len(delta.tokens)
                yield reply_of([delta], answers[delta.choice].sequence, counts[delta.choice])

    def _whole(self, answers: Sequence[Answer]) -> list[Reply]:
        gathered: list[list[Delta]] = [[] for _ in answers]
        with closing(self._deltas(answers)) as deltas:  # type: ignore[type-var]
            for delta in deltas:
                gathered[delta.choice].append(delta)
        return [reply_of(own, a.sequence, a.sequence.n_generated) for own, a in zip(gathered, answers, strict=True)]
