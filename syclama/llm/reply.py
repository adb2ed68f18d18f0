"""What `LLM` and `AsyncLLM` give back."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from sycl_backend import Error
from syclama.llm.answer import Answer, Delta, Logprobs
from syclama.tokenizer import Tokenizer


@dataclass(frozen=True)
class ToolCall:
    """A model's call of one of the request's tools."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Usage:
    """The token counts of a reply."""

    prompt_tokens: int
    cached_tokens: int  # These tokens of the prompt came from the prefix cache.
    completion_tokens: int


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token and its natural log probability, before any sampler or grammar."""

    token: int
    text: str  # A token that holds part of a character shows its bytes as escapes.
    logprob: float
    top: tuple["Logprob", ...] = ()  # These were the likeliest tokens in its place, likeliest first.


class _Json(NamedTuple):
    """The whole text of an answer to a schema, which may be a pydantic class."""

    text: str
    schema: Any


@dataclass(frozen=True)
class Reply:
    """A whole reply, or in a stream what is new since the last piece."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    tokens: list[int]  # These are the generated tokens, without the prompt.
    finish_reason: str | None  # It is stop, length or tool_calls. In a stream it is None until the last piece.
    usage: Usage  # In a stream, it counts all pieces so far.
    index: int = 0  # This is the place of the reply's prompt or conversation in a list of them.
    choice: int = 0  # This is the reply's place among the `n` of its prompt.
    logprobs: list[Logprob] | None = None  # It has an entry for each of `tokens`, if they were asked for.
    # With `echo` too, it has an entry for each token of the prompt. The first is None, since nothing predicts it.
    prompt_logprobs: list[Logprob | None] | None = None

    @property
    def parsed(self) -> Any:
        """The answer to a schema: an instance of the pydantic class if one was given, and otherwise the JSON value.

        It is None with no schema, if the model called a tool instead, and in a stream until the last piece. A reply
        that was cut off has no such value, and raises an error.
        """
        answer: _Json | None = vars(self).get("_json")
        if answer is None or self.finish_reason == "tool_calls":
            return None
        if self.finish_reason == "length":
            raise Error(
                f"the reply was cut off after {self.usage.completion_tokens} tokens, so its JSON is not whole; "
                "raise max_tokens, or n_ctx if the context was full"
            )
        read = getattr(answer.schema, "model_validate_json", json.loads)
        try:
            return read(answer.text)
        except ValueError as error:
            # A class's own validators are no part of its JSON schema, so the model could not keep to them.
            raise Error(f"the reply cannot be parsed: {' '.join(str(error).split())}") from error


class ReplyBuilder:
    """Turns the deltas of one answer into replies."""

    def __init__(self, answer: Answer, index: int, choice: int, tokenizer: Tokenizer | None, schema: Any) -> None:
        """Replies have log probabilities if there is a `tokenizer` to name their tokens."""
        self.sequence = answer.sequence
        self.index = index
        self._choice = choice
        self._tokenizer = tokenizer
        self._schema = schema
        self._n_echoed = len(answer.output.echo)
        self._deltas: list[Delta] = []
        self._texts: list[str] = []
        self._n_generated = 0

    def add(self, delta: Delta) -> None:
        self._deltas.append(delta)

    def take(self) -> Reply:
        """Join the deltas that were added since the last reply."""
        deltas = self._deltas
        self._deltas = []
        parts = [part for delta in deltas for part in delta.parts]
        tokens = [token for delta in deltas for token in delta.tokens]
        self._n_generated += len(tokens)
        reply = Reply(
            text="".join(part.text for part in parts if part.kind == "content"),
            reasoning="".join(part.text for part in parts if part.kind == "reasoning"),
            tool_calls=[ToolCall(part.name, json.loads(part.text)) for part in parts if part.kind == "call"],
            tokens=tokens,
            finish_reason=deltas[-1].finish,
            usage=Usage(self.sequence.n_prompt, self.sequence.n_cached or 0, self._n_generated),
            index=self.index,
            choice=self._choice,
            logprobs=self._logprobs(deltas),
            prompt_logprobs=self._prompt_logprobs(deltas[0]),
        )
        if self._schema is not None:
            self._texts.append(reply.text)
            if reply.finish_reason:
                # This is no field, so that `dataclasses.asdict(reply)` stays plain data.
                vars(reply)["_json"] = _Json("".join(self._texts)[self._n_echoed :], self._schema)
        return reply

    def _logprobs(self, deltas: list[Delta]) -> list[Logprob] | None:
        if self._tokenizer is None:
            return None
        return [_logprob(self._tokenizer, entry) for delta in deltas if delta.tokens for entry in delta.logprobs]

    def _prompt_logprobs(self, delta: Delta) -> list[Logprob | None] | None:
        if self._tokenizer is None or not delta.prompt_logprobs:
            return None
        return [_logprob(self._tokenizer, entry) if entry else None for entry in delta.prompt_logprobs]


def _logprob(tokenizer: Tokenizer, entry: Logprobs) -> Logprob:
    (token, logprob), *likeliest = entry
    top = tuple(_logprob(tokenizer, [other]) for other in likeliest)
    return Logprob(token, tokenizer.piece(token).decode(errors="backslashreplace"), logprob, top)
