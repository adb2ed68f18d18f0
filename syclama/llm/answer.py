"""One of a request's answers: from its job's tokens to the text, parts and log probabilities that are sent."""

from collections import abc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sycl_backend import Error
from syclama.chat import Part
from syclama.generation import Sequence
from syclama.llm.output import OutputProcessor
from syclama.sampling import log_probabilities
from syclama.tokenizer import TextStream

Logprobs = list[tuple[int, float]]  # the token that was chosen, and then the likeliest


class Delta(NamedTuple):
    choice: int
    parts: list[Part]
    logprobs: list[Logprobs]
    finish: str | None = None
    tokens: abc.Sequence[int] = ()
    stop: str | None = None  # the stop string that ended it


class Answer:
    def __init__(
        self, sequence: Sequence, stream: TextStream, stops: abc.Sequence[str], n_top_logprobs: int | None
    ) -> None:
        """With `n_top_logprobs`, each token's log probability is kept, and those of that many others."""
        self.sequence = sequence
        self.output = OutputProcessor(stream, stops)
        self._n_best = n_top_logprobs

    @property
    def n_reasoning_tokens(self) -> int:
        return self.output.n_reasoning_tokens

    def connect(self, index: int, send: Callable[[Delta], object]) -> None:
        """`send` is called in the scheduler's thread."""
        self._index, self._send = index, send
        self.sequence.on_token, self.sequence.on_end = self._on_token, self._on_end

    def _on_token(self, token: int, logits: np.ndarray) -> bool:
        parts = self.output.push(token)
        scores = [] if self._n_best is None else [log_probabilities(logits, token, self._n_best)]
        self._send(Delta(self._index, parts, scores, tokens=[token]))
        return self.output.is_done

    def _on_end(self) -> None:
        sequence = self.sequence
        parts: list[Part] = []
        try:
            if not sequence.error:
                parts = self.output.finish(is_whole=sequence.finish_reason == "stop")
        except Error as error:
            sequence.error = error
            sequence.finish_reason = "error"
        finish: str | None = sequence.finish_reason
        if finish == "length" and self.output.stop is not None:
            finish = "stop"
        if finish == "stop" and self.output.n_calls:
            finish = "tool_calls"
        self._send(Delta(self._index, parts, [], finish, stop=self.output.stop))
