"""One call of `complete` or `chat`, from its prompts to its replies. It never waits, so `LLM` and `AsyncLLM` share it.

A call may have thousands of prompts. A step takes longer for each sequence that waits, and a prepared prompt may hold
images and a grammar's state. So all prompts are checked first and dropped, and then prepared again a few at a time.
"""

import sys
import threading
from collections import abc, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sycl_backend import Error
from syclama.generation import Sequence
from syclama.generation.sequence import SequenceGroup
from syclama.llm.answer import Answer, Delta
from syclama.llm.engine import CLOSED, Engine
from syclama.llm.reply import Reply, ReplyBuilder
from syclama.llm.request import BadRequest
from syclama.progress_bars import ProgressBars

_CHECKED_AT_ONCE = 16
_FIELDS_OF_THE_CALL = ("schema", "grammar", "tools", "tool_choice")  # No single prompt is at fault for these.
_terminal = threading.Lock()  # The bars of two calls would draw over each other.


class Call:
    """Its owner calls `check` until that is done, and then adds `next_sequences` and passes deltas to `receive`."""

    def __init__(
        self,
        engine: Engine,
        prompts: abc.Sequence[Any],
        prepare: Callable[[Any], list[Answer]],
        *,
        list_name: str | None,
        n: int | None,
        has_logprobs: bool,
        schema: Any,
        progress: bool,
    ) -> None:
        """`prepare` gives one prompt's answers. If the caller gave a list, errors name `list_name[index]`."""
        self.group = SequenceGroup()
        self._prompts = prompts
        self._prepare = prepare
        self._list_name = list_name
        self._n = n or 1
        self._gives_list = list_name is not None or n is not None
        self._tokenizer = engine.input_processor.tokenizer if has_logprobs else None
        self._schema = schema
        self.shows_progress = progress and len(prompts) > 1 and bool(sys.stderr and sys.stderr.isatty())
        # Even if all running sequences end in one step, enough are waiting to fill the next.
        self._max_in_engine = 2 * engine.memory_plan.settings.n_slots + 8
        self._prepared = deque[list[Answer]]()  # The first prompts need not be prepared twice.
        self._n_checked = 0
        self._n_started = 0
        self._n_finished = 0
        self._unfinished: dict[int, ReplyBuilder] = {}
        self._replies: dict[int, Reply] = {}
        self._bars: ProgressBars | None = None

    @property
    def is_checked(self) -> bool:
        return self._n_checked == len(self._prompts)

    @property
    def is_finished(self) -> bool:
        return self._n_finished == len(self._prompts) * self._n

    @property
    def has_more_to_start(self) -> bool:
        """Whether `next_sequences` would return any."""
        return self._n_started < len(self._prompts) and len(self._unfinished) < self._max_in_engine

    @property
    def unfinished(self) -> list[Sequence]:
        return [builder.sequence for builder in self._unfinished.values()]

    def check(self) -> None:
        """Check the next few prompts, and raise the error of one that cannot run."""
        for index in range(self._n_checked, min(self._n_checked + _CHECKED_AT_ONCE, len(self._prompts))):
            answers = self._answers(index)
            if index * self._n < self._max_in_engine:
                self._prepared.append(answers)
            self._n_checked += 1

    def next_sequences(self, send: Callable[[Delta], object]) -> list[Sequence]:
        """Return the sequences that the engine should get now. They pass their deltas to `send`."""
        sequences = []
        while self.has_more_to_start:
            index = self._n_started
            answers = self._prepared.popleft() if self._prepared else self._answers(index)
            for choice, answer in enumerate(answers):
                number = index * self._n + choice
                self._unfinished[number] = ReplyBuilder(answer, index, choice, self._tokenizer, self._schema)
                answer.connect(number, send)
                answer.sequence.group = self.group
                sequences.append(answer.sequence)
            self._n_started += 1
        return sequences

    def receive(self, delta: Delta, streams: bool) -> Reply | None:
        """Return the delta as a piece if the call `streams`, and otherwise keep it for `result`."""
        builder = self._unfinished[delta.choice]
        builder.add(delta)
        if delta.finish is not None:
            if builder.sequence.error:
                raise self._naming(builder.index, builder.sequence.error)
            del self._unfinished[delta.choice]
            self._n_finished += 1
            self._show_progress()
        if streams:
            return builder.take()
        if delta.finish is not None:
            self._replies[delta.choice] = builder.take()
        return None

    def result(self) -> Reply | list[Reply]:
        """Return what a finished call gives if it is not streamed."""
        replies = [self._replies[number] for number in range(self._n_finished)]
        return replies if self._gives_list else replies[0]

    @contextmanager
    def progress(self) -> Iterator[None]:
        """Meanwhile, count the finished replies in a bar on the terminal."""
        if not self.shows_progress or not _terminal.acquire(blocking=False):
            yield
            return
        self._bars = ProgressBars()
        try:
            self._show_progress()
            yield
        finally:
            _terminal.release()
            self._bars.close()

    def _show_progress(self) -> None:
        if self._bars:
            n_replies = len(self._prompts) * self._n
            self._bars.update(f"{n_replies} replies", self._n_finished, n_replies)

    def _answers(self, index: int) -> list[Answer]:
        try:
            return self._prepare(self._prompts[index])
        except Error as error:
            raise self._naming(index, error) from error.__cause__

    def _naming(self, index: int, error: Exception) -> Exception:
        """Return the error with the name of the prompt that caused it."""
        if self._list_name is None or not isinstance(error, Error) or str(error) == CLOSED:
            return error
        message = f"{self._list_name}[{index}]: {error}"
        if not isinstance(error, BadRequest):
            return Error(message)
        return error if error.field in _FIELDS_OF_THE_CALL else BadRequest(message, error.field, error.code)
