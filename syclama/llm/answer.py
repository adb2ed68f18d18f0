"""One of a request's answers: from its job's tokens to the text, parts and log probabilities that are sent."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from syclama.chat import Part, ReplyParser
from syclama.chat.scanner import Scanner
from syclama.generation import Job
from syclama.sampling import log_probabilities
from syclama.tokenizer import TextStream

Scores = list[tuple[int, float]]  # the token that was chosen, and then the likeliest


class Delta(NamedTuple):
    choice: int
    parts: list[Part]
    scores: list[Scores]
    finish: str | None = None
    tokens: Sequence[int] = ()
    stop: str | None = None  # the stop string that ended it


class Answer:
    def __init__(self, job: Job, stream: TextStream, stops: Sequence[str], n_best: int | None) -> None:
        """With `n_best`, each token's log probability is kept, and those of that many others."""
        self.job, self._stream, self._stops, self._n_best = job, stream, stops, n_best
        self.parser: ReplyParser | None = None
        self.opening = ""  # text that counts as generated, but is in the prompt
        self.most_calls: int | None = None
        self._scanner, self._n_calls = Scanner(), 0
        self._stop: str | None = None
        self.n_reasoning_tokens = 0

    def connect(self, index: int, send: Callable[[Delta], object]) -> None:
        """`send` is called in the scheduler's thread."""
        self._index, self._send = index, send
        self.job.on_token, self.job.on_end = self._on_token, self._on_end

    def _parts(self, text: str) -> list[Part]:
        text, self.opening = self.opening + text, ""
        return self.parser.push(text) if self.parser else [Part("content", text)] * bool(text)

    def _counted(self, parts: list[Part]) -> list[Part]:
        kept = []
        for part in parts:
            if self._n_calls != self.most_calls:
                kept.append(part)
                self._n_calls += part.kind == "call"
        return kept

    def _on_token(self, token: int, logits: np.ndarray) -> bool:
        text, self._stop = self._scanner.push(self._stream.push(token), self._stops)
        parts = self._counted(self._parts(text))
        scores = [] if self._n_best is None else [log_probabilities(logits, token, self._n_best)]
        self._send(Delta(self._index, parts, scores, tokens=[token]))
        return self._stop is not None or self._n_calls == self.most_calls

    def _on_end(self) -> None:
        ending = self.job.ending
        parts = self._parts("" if self._stop is not None else self._scanner.flush() + self._stream.flush())
        parts = self._counted(parts + (self.parser.finish(ending == "stop") if self.parser else []))
        finish = "tool_calls" if ending == "stop" and self._n_calls else ending
        self._send(Delta(self._index, parts, [], finish, stop=self._stop))
