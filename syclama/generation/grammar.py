"""Holding generated text to a JSON schema, through llguidance."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import llguidance
import numpy as np

from sycl_backend import Error
from syclama.tokenizer import Tokenizer

# With any amount of space allowed, a small model can fill its context with it.
_SPACING: Any = {"whitespace_pattern": r"[ ]?|\n[ \t]{0,20}"}


class _Spelling(SimpleNamespace):
    def __call__(self, text: str) -> list[int]:
        return self.encode(text)


class Grammars:
    def __init__(self, tokenizer: Tokenizer, n_vocab: int) -> None:
        if not tokenizer.end_ids:
            raise Error("the model has no end token, which constrained output needs")
        pieces, ends = tokenizer.pieces(), sorted(tokenizer.end_ids)
        hidden = [token for token, piece in enumerate(pieces) if not piece or tokenizer.is_control(token)]
        spelling = _Spelling(tokens=[piece or b"<unused>" for piece in pieces], special_token_ids=hidden)
        vars(spelling).update(eos_token_id=ends[0], bos_token_id=None, encode=tokenizer.encode_continuation)
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(spelling), n_vocab, ends)

    def json(self, schema: Mapping[str, Any], after: Sequence[int] = ()) -> "JsonConstraint":
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(dict(schema), defaults=_SPACING)
        except (TypeError, ValueError) as error:
            raise Error(f"the JSON schema cannot be used: {error}") from None
        return JsonConstraint(llguidance.LLMatcher(self._tokenizer, grammar, log_level=0), after)


class JsonConstraint:
    def __init__(self, matcher: llguidance.LLMatcher, after: Sequence[int]) -> None:
        """Text is free until the tokens of `after` have come, such as those that end the reasoning."""
        self._matcher, self._awaited, self._recent = matcher, list(after), list[int]()
        self._check("the JSON schema cannot be used")

    def _check(self, what: str) -> None:
        if self._matcher.is_error():
            raise Error(f"{what}: {self._matcher.get_error().splitlines()[0][:300]}")

    def restrict(self, logits: np.ndarray) -> np.ndarray:
        if self._awaited:
            return logits
        allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        self._check("the JSON schema is too complex")
        return np.where(allowed[: len(logits)], logits, -np.inf)

    def advance(self, token: int) -> bool:
        if self._awaited:
            self._recent = [*self._recent, token][-len(self._awaited) :]
            self._awaited = [] if self._recent == self._awaited else self._awaited
            return False
        self._matcher.consume_token(token)
        self._check("the JSON schema is too complex")
        return self._matcher.is_stopped()
