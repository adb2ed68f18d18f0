"""What every protocol does with a request's answers, and the figures that they all report."""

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


def event(body: Json, named: bool = False) -> str:
    data = f"data: {json.dumps(body)}\n\n"
    return f"event: {body['type']}\n{data}" if named else data


def call_id() -> str:
    """Mistral's templates take back only ids of nine characters."""
    return secrets.token_hex(5)[:9]


def timings(sequence: Sequence) -> Json:
    """As llama.cpp gives them."""
    cached, (reading, generating) = sequence.n_cached or 0, sequence.seconds()
    figures: Json = {"cache_n": cached}
    for name, count, steps, seconds in (
        ("prompt", sequence.n_prompt - cached, sequence.n_prompt - cached, reading),
        ("predicted", sequence.n_generated, sequence.n_steps, generating),
    ):
        figures |= {
            f"{name}_n": count,
            f"{name}_ms": 1e3 * seconds,
            f"{name}_per_token_ms": 1e3 * seconds / max(steps, 1),
        }
        figures[f"{name}_per_second"] = steps / seconds if seconds > 0 else 0.0
    return figures | (
        {"draft_n": sequence.n_drafted, "draft_n_accepted": sequence.n_accepted} if sequence.n_drafted else {}
    )


def progress(sequence: Sequence) -> Json:
    figures = {
        "total": sequence.n_prompt,
        "cache": sequence.n_cached or 0,
        "processed": min(sequence.n_evaluated, sequence.n_prompt),
    }
    return {"prompt_progress": figures | {"time_ms": round(timings(sequence)["prompt_ms"])}}


def unstreamed(delta: Delta) -> Delta:
    """Returns the delta with each call whole, and with one that broke off as text."""
    parts = [
        Part(kind, text, name if kind == "call" else "")
        for kind, text, name in delta.parts
        if kind not in ("begin", "arguments")
    ]
    return delta._replace(parts=parts)


def joined(deltas: abc.Sequence[Delta]) -> Delta:
    """Returns all the deltas of one answer as one, with each call whole."""
    parts = [part for delta in deltas for part in delta.parts]
    scores = [each for delta in deltas for each in delta.logprobs]
    tokens = [token for delta in deltas for token in delta.tokens]
    return unstreamed(deltas[-1]._replace(parts=parts, logprobs=scores, tokens=tokens))


def filled_context(sequence: Sequence, delta: Delta, n_ctx: int) -> bool:
    """Tells whether the answer was cut because the context is full, and not by its limit of tokens."""
    return delta.finish == "length" and sequence.n_prompt + sequence.n_generated >= n_ctx


def streamed(part: Part) -> bool:
    """A call that broke off has been sent already, as far as it went."""
    return not (part.kind == "content" and part.name)


class Shapes(ABC):
    """One request's answers, whole or as the events of a stream."""

    answers: abc.Sequence[Answer]
    sequences: abc.Sequence[Sequence]

    def begin(self, answers: abc.Sequence[Answer]) -> None:
        self.answers = answers
        self.sequences = [answer.sequence for answer in answers]

    def trimmed(self, delta: Delta) -> Delta:
        """Each delta passes through here as it arrives, so that a protocol can end an answer early."""
        return delta

    @abstractmethod
    def whole(self, gathered: abc.Sequence[abc.Sequence[Delta]]) -> Json | list[Json]:
        """`gathered` holds the deltas of each answer."""

    def opening(self) -> Iterable[str]:
        return ()

    @abstractmethod
    def events(self, delta: Delta) -> Iterable[str]: ...

    def closing(self) -> Iterable[str]:
        return ()

    def sign_of_life(self, news: Json | None) -> str:
        """With `news` of the prompt's progress, if that was asked for."""
        return ": working\n\n"

    def failure(self, refusal: HttpError) -> str:
        return event(refusal.body)
