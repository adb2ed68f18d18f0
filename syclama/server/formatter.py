"""The base class that writes generated output in one protocol's format, and the helpers that all protocols use.

An `Answer` is one generated choice of a request, and a `Delta` is what is new in it. A delta's parts are pieces of
"content", of "reasoning" or of a tool call. A call comes as "begin" and pieces of "arguments", and then once more as a
whole "call". If the call breaks off, it comes once more as "content" that has the tool's name.
"""

import json
import secrets
from abc import ABC, abstractmethod
from collections import abc
from collections.abc import Iterable

from syclama.chat import Part
from syclama.generation import Sequence
from syclama.llm.answer import Answer, Delta
from syclama.server.bodies import Json
from syclama.server.errors import HttpError


class Formatter(ABC):
    """Writes one request's answers, either as a full response or as server-sent events."""

    answers: abc.Sequence[Answer]
    sequences: abc.Sequence[Sequence]

    def begin(self, answers: abc.Sequence[Answer]) -> None:
        """Take the request's answers. This is called before any other method."""
        self.answers = answers
        self.sequences = [answer.sequence for answer in answers]

    def trim(self, delta: Delta) -> Delta:
        """Return the part of a delta to keep. Each passes through here, so that a protocol can end an answer early."""
        return delta

    @abstractmethod
    def full_response(self, deltas_by_choice: abc.Sequence[abc.Sequence[Delta]]) -> Json | list[Json]:
        """Return the body of a response that is not streamed."""

    def start_events(self) -> Iterable[str]:
        return ()

    @abstractmethod
    def delta_events(self, delta: Delta) -> Iterable[str]: ...

    def end_events(self) -> Iterable[str]:
        return ()

    def keep_alive(self, progress: Json | None) -> str:
        """Return an event that has no output. It may carry the prefill's `progress`, if the client asked for that."""
        return ": working\n\n"

    def error_event(self, error: HttpError) -> str:
        return sse_event(error.openai_body)


def sse_event(body: Json, named: bool = False) -> str:
    """Return the text of a server-sent event. A `named` one takes its name from the body's type."""
    data = f"data: {json.dumps(body)}\n\n"
    return f"event: {body['type']}\n{data}" if named else data


def new_call_id() -> str:
    """Return an id for a tool call. It has nine characters, because Mistral's templates accept no other length."""
    return secrets.token_hex(5)[:9]


def timings(sequence: Sequence) -> Json:
    """Return llama.cpp's `timings` object, in which prefill is "prompt" and decode is "predicted"."""
    n_cached = sequence.n_cached or 0
    n_prefilled = sequence.n_prompt - n_cached
    prefill_seconds, decode_seconds = sequence.seconds()
    fields: Json = {"cache_n": n_cached}
    fields |= _phase_timings("prompt", n_prefilled, n_prefilled, prefill_seconds)
    fields |= _phase_timings("predicted", sequence.n_generated, sequence.n_steps, decode_seconds)
    if sequence.n_drafted:
        fields["draft_n"] = sequence.n_drafted
        fields["draft_n_accepted"] = sequence.n_accepted
    return fields


def _phase_timings(phase: str, n_tokens: int, n_timed: int, seconds: float) -> Json:
    """`seconds` covers `n_timed` of the tokens. The first generated token comes from prefill, so decode omits it."""
    return {
        f"{phase}_n": n_tokens,
        f"{phase}_ms": 1e3 * seconds,
        f"{phase}_per_token_ms": 1e3 * seconds / max(n_timed, 1),
        f"{phase}_per_second": n_timed / seconds if seconds > 0 else 0.0,
    }


def prefill_progress(sequence: Sequence) -> Json:
    """Return the field that llama.cpp sends when a request has `return_progress`."""
    return {
        "prompt_progress": {
            "total": sequence.n_prompt,
            "cache": sequence.n_cached or 0,
            "processed": min(sequence.n_evaluated, sequence.n_prompt),
            "time_ms": round(timings(sequence)["prompt_ms"]),
        }
    }


def with_whole_calls(delta: Delta) -> Delta:
    """Drop the streamed pieces of tool calls. What stays is each whole call, or its plain text if it broke off."""
    parts = [
        Part(kind, text, name if kind == "call" else "")
        for kind, text, name in delta.parts
        if kind not in ("begin", "arguments")
    ]
    return delta._replace(parts=parts)


def join_deltas(deltas: abc.Sequence[Delta]) -> Delta:
    """Return all the deltas of one answer as one, with each call whole."""
    parts = [part for delta in deltas for part in delta.parts]
    logprobs = [token_logprobs for delta in deltas for token_logprobs in delta.logprobs]
    tokens = [token for delta in deltas for token in delta.tokens]
    joined = deltas[-1]._replace(parts=parts, logprobs=logprobs, tokens=tokens)
    return with_whole_calls(joined._replace(prompt_logprobs=deltas[0].prompt_logprobs))


def hit_context_limit(sequence: Sequence, delta: Delta, n_ctx: int) -> bool:
    """Return whether the answer was cut because the context is full, and not by its limit of tokens."""
    return delta.finish == "length" and sequence.n_prompt + sequence.n_generated >= n_ctx


def is_new_output(part: Part) -> bool:
    """Return False for the text of a call that broke off, which a stream has already sent in pieces."""
    return not (part.kind == "content" and part.name)
