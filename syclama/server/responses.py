"""OpenAI's shapes for answers, whole and in chunks."""

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from syclama.generation import Job
from syclama.llm.answer import Delta, Scores
from syclama.tokenizer import Tokenizer

Json = dict[str, Any]


def usage(jobs: Sequence[Job], n_choices: int) -> Json:
    """A prompt counts once, however many of the `n_choices` for each there are."""
    prompt, completion = sum(job.n_prompt for job in jobs[::n_choices]), sum(job.n_generated for job in jobs)
    drafted, accepted = sum(job.n_drafted for job in jobs), sum(job.n_accepted for job in jobs)
    guesses = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": drafted - accepted}
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(job.n_cached or 0 for job in jobs[::n_choices])},
        "completion_tokens_details": guesses,
    }


def joined(deltas: Sequence[Delta]) -> Delta:
    """Of one choice."""
    parts, scores = [part for d in deltas for part in d.parts], [each for d in deltas for each in d.scores]
    return Delta(deltas[0].choice, parts, scores, deltas[-1].finish)


class TextShapes:
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, tokenizer: Tokenizer, logprobs: bool) -> None:
        self._tokenizer, self._logprobs, self._sent = tokenizer, logprobs, Counter[int]()
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def whole(self, deltas: Sequence[Delta], usage: Json) -> Json:
        choices = [self._choice(delta, whole=True) for delta in deltas]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": usage}

    def chunk(self, delta: Delta | None, usage: Json | None = None) -> Json:
        choices = [self._choice(delta, whole=False)] if delta else []
        return self._head | {"object": self.chunk_object, "choices": choices} | ({"usage": usage} if usage else {})

    def _choice(self, delta: Delta, whole: bool) -> Json:
        logprobs = self._scores(delta) if self._logprobs else None
        return {"index": delta.choice, **self._text(delta, whole), "logprobs": logprobs, "finish_reason": delta.finish}

    def _text(self, delta: Delta, whole: bool) -> Json:
        return {"text": "".join(part.text for part in delta.parts)}

    def _spelled(self, token: int) -> str:
        return self._tokenizer.piece(token).decode(errors="backslashreplace")

    def _scores(self, delta: Delta) -> Json:
        tokens, offsets = [self._spelled(scores[0][0]) for scores in delta.scores], []
        for token in tokens:
            offsets.append(self._sent[delta.choice])
            self._sent[delta.choice] += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [scores[0][1] for scores in delta.scores],
            "top_logprobs": [{self._spelled(t): value for t, value in (*s[1:], s[0])} for s in delta.scores],
            "text_offset": offsets,
        }


class ChatShapes(TextShapes):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _text(self, delta: Delta, whole: bool) -> Json:
        message: Json = {} if delta.choice in self._sent else {"role": "assistant"}
        self._sent[delta.choice] += 0
        for kind, text, name in delta.parts:
            if kind == "call":
                # Mistral's templates take back only ids of nine characters.
                call = {
                    "id": secrets.token_hex(5)[:9],
                    "type": "function",
                    "function": {"name": name, "arguments": text},
                }
                message.setdefault("tool_calls", []).append(
                    call if whole else call | {"index": self._sent[delta.choice]}
                )
                self._sent[delta.choice] += 1
            else:
                key = "content" if kind == "content" else "reasoning_content"
                message[key] = message.get(key, "") + text
        return (
            {"message": {"content": None if "tool_calls" in message else ""} | message} if whole else {"delta": message}
        )

    def _entry(self, token: int, value: float) -> Json:
        return {"token": self._spelled(token), "logprob": value, "bytes": list(self._tokenizer.piece(token))}

    def _scored(self, scores: Scores) -> Json:
        return self._entry(*scores[0]) | {"top_logprobs": [self._entry(*each) for each in scores[1:]]}

    def _scores(self, delta: Delta) -> Json:
        return {"content": [self._scored(scores) for scores in delta.scores]}
