"""What every protocol does with a request's answers, and the figures that they all report."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from syclama.chat import Part
from syclama.generation import Job
from syclama.llm.answer import Delta
from syclama.server.bodies import Json
from syclama.server.errors import Refusal


def event(body: Json, named: bool = False) -> str:
    return f"event: {body.get('type')}\n" * named + f"data: {json.dumps(body)}\n\n"


def call_id() -> str:
    """Mistral's templates take back only ids of nine characters."""
    return secrets.token_hex(5)[:9]


def timings(job: Job) -> Json:
    """As llama.cpp gives them."""
    cached, (reading, generating) = job.n_cached or 0, job.seconds()
    figures: Json = {"cache_n": cached}
    for name, count, steps, seconds in (
        ("prompt", job.n_prompt - cached, job.n_prompt - cached, reading),
        ("predicted", job.n_generated, job.n_steps, generating),
    ):
        figures |= {
            f"{name}_n": count,
            f"{name}_ms": 1e3 * seconds,
            f"{name}_per_token_ms": 1e3 * seconds / max(steps, 1),
        }
        figures[f"{name}_per_second"] = steps / seconds if seconds > 0 else 0.0
    return figures | ({"draft_n": job.n_drafted, "draft_n_accepted": job.n_accepted} if job.n_drafted else {})


def progress(job: Job) -> Json:
    figures = {"total": job.n_prompt, "cache": job.n_cached or 0, "processed": min(job.n_evaluated, job.n_prompt)}
    return {"prompt_progress": figures | {"time_ms": round(timings(job)["prompt_ms"])}}


def joined(deltas: Sequence[Delta]) -> Delta:
    """All of one choice, with each call whole."""
    parts = [
        Part(kind, text, name * (kind == "call"))
        for d in deltas
        for kind, text, name in d.parts
        if kind not in ("begin", "arguments")
    ]
    scores, tokens = [each for d in deltas for each in d.scores], [token for d in deltas for token in d.tokens]
    return deltas[-1]._replace(parts=parts, scores=scores, tokens=tokens)


def streamed(part: Part) -> bool:
    """A call that broke off has been sent already, as far as it went."""
    return not (part.kind == "content" and part.name)


class Shapes(ABC):
    """One request's answers, whole or as the events of a stream."""

    jobs: Sequence[Job]

    @abstractmethod
    def whole(self, deltas: Sequence[Delta]) -> Json | list[Json]: ...

    def opening(self) -> Iterable[str]:
        return ()

    @abstractmethod
    def events(self, delta: Delta) -> Iterable[str]: ...

    def closing(self) -> Iterable[str]:
        return ()

    def sign_of_life(self, news: Json | None) -> str:
        """With `news` of the prompt's progress, if that was asked for."""
        return ": working\n\n"

    def failure(self, refusal: Refusal) -> str:
        return event(refusal.body)
