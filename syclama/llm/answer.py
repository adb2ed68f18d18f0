"""One answer to a request: it turns its sequence's tokens into the deltas that the caller receives."""

from collections import abc
from collections.abc import Callable
from typing import NamedTuple

from sycl_backend import Error
from syclama.chat import Part
from syclama.generation import Sequence
from syclama.generation.sequence import Constraint
from syclama.llm.output import OutputProcessor
from syclama.logits import Logits
from syclama.sampling import Logprobs, log_probabilities


class Delta(NamedTuple):
    """What is new in one answer since its last delta."""

    choice: int  # This is the answer's place among those of its request.
    parts: list[Part]  # These are pieces of content, of reasoning and of tool calls.
    logprobs: list[Logprobs]  # It has one entry for each new token, if they were asked for.
    finish: str | None = None  # Only the last delta has a finish reason.
    tokens: abc.Sequence[int] = ()
    stop: str | None = None  # This is the stop string that ended the answer, if one did.
    # An answer's first delta has an entry for each prompt token, if they were asked for. The first token's is None.
    prompt_logprobs: abc.Sequence[Logprobs | None] = ()


class Answer:
    """Joins a `Sequence`, which the engine generates, to the `OutputProcessor` that reads its tokens."""

    def __init__(
        self,
        sequence: Sequence,
        output: OutputProcessor,
        constraint: Constraint | None = None,
        n_top_logprobs: int | None = None,
    ) -> None:
        """With `n_top_logprobs`, each token's log probability is kept, and those of that many likeliest tokens."""
        self.sequence = sequence
        self.output = output
        self.constraint = constraint  # It steers the sequence's tokens, and would go on in a new sequence.
        # If this is set, an answer that ends by its length stays open. Its owner then gives it a new `sequence`
        # to go on in, or calls `finish`.
        self.is_resumable = False
        self._n_top_logprobs = n_top_logprobs
        self._unsent_scores = sequence.prompt_scores
        self._end_logprobs: list[Logprobs] = []

    @property
    def n_reasoning_tokens(self) -> int:
        return self.output.n_reasoning_tokens

    def connect(self, choice: int, send: Callable[[Delta], object]) -> None:
        """Have each delta passed to `send`, which is called in the thread that takes the engine's step."""
        self._choice = choice
        self._send = send
        self.sequence.on_token = self._on_token
        self.sequence.on_end_token = self._on_end_token
        self.sequence.on_end = self._on_end

    def finish(self) -> list[Part]:
        """Return the text that was held back, and check the answer against its schema if it is whole."""
        sequence = self.sequence
        is_whole = sequence.finish_reason == "stop" and not sequence.requested_finish
        return self.output.finish(is_whole)

    def _on_token(self, token: int, logits: Logits) -> bool:
        """Send the token's delta, and return whether the answer is complete."""
        parts = self.output.push(token)
        logprobs = []
        if self._n_top_logprobs is not None:
            logprobs.append(log_probabilities(logits, token, self._n_top_logprobs))
        self._send(Delta(self._choice, parts, logprobs, tokens=[token], prompt_logprobs=self._take_prompt_logprobs()))
        return self.output.is_done

    def _on_end_token(self, token: int, logits: Logits) -> None:
        """List the end token after a scored prompt, since lm-eval takes the last entry for a generated token's."""
        if self.sequence.prompt_scores and self._n_top_logprobs is not None:
            self._end_logprobs = [log_probabilities(logits, token, self._n_top_logprobs)]

    def _take_prompt_logprobs(self) -> abc.Sequence[Logprobs | None]:
        """Return the prompt's entries, unless they have been sent or the sequence ended before it had them all."""
        scores = self._unsent_scores
        self._unsent_scores = None
        return scores.as_list() if scores and scores.is_complete else ()

    def _on_end(self) -> None:
        sequence = self.sequence
        stays_open = self.is_resumable and sequence.finish_reason == "length"
        parts: list[Part] = []
        if not sequence.error and not stays_open:
            try:
                parts = self.finish()
            except Error as error:
                sequence.error = error
                sequence.finish_reason = "error"
        reason: str | None = sequence.finish_reason
        if reason == "length" and self.output.stop is not None:  # The text that was held back had a stop string.
            reason = "stop"
        if reason == "stop" and self.output.n_calls:
            reason = "tool_calls"
        delta = Delta(self._choice, parts, self._end_logprobs, reason, stop=self.output.stop)
        self._send(delta._replace(prompt_logprobs=self._take_prompt_logprobs()))
