"""Holding generated text to a JSON schema, a grammar or a tool's parameters, through llguidance."""

import json
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import gbnf_to_lark

from sycl_backend import Error
from syclama import schemas
from syclama.chat import Parameters, ReplyParser
from syclama.chat.arguments import UNENDING
from syclama.chat.reply import Expectation
from syclama.llm.request import BadRequest
from syclama.tokenizer import Tokenizer

LONGEST_GRAMMAR, _LONGEST_PATTERN = 1 << 16, 1 << 11  # characters
_MOST_RULES = 500


class _Spelling(SimpleNamespace):
    def __call__(self, text: str) -> list[int]:
        return self.encode(text)


def _fault(grammar: str) -> str:
    is_error, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
    return messages[0].strip().splitlines()[0][:300] if is_error else ""


def _of_schema(schema: Mapping[str, Any]) -> str:
    return f"start: %json {json.dumps(schema)}"


@lru_cache(maxsize=256)
def _compiles(pattern: str) -> bool:
    return len(pattern) <= _LONGEST_PATTERN and not _fault(_of_schema({"type": "string", "pattern": pattern}))


def _holdable(schema: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """And what is wrong with it."""
    held, dropped = schemas.holdable(schema, _compiles)
    if dropped:
        warnings.warn(f"a grammar cannot express a schema's {', '.join(dropped)}; the rest of it is held", stacklevel=1)
    try:
        return held, _fault(_of_schema(held))
    except (TypeError, ValueError) as error:
        return held, str(error)


def json_grammar(schema: Mapping[str, Any]) -> str:
    held, fault = _holdable(schema)
    if fault:
        raise BadRequest("the JSON schema cannot be used", "schema", detail=fault)
    return _of_schema(held)


def tool_parameters(schema: Any, must_hold: bool) -> Parameters:
    held, fault = _holdable(schema) if isinstance(schema, Mapping) else ({}, "it is no object")
    if fault and must_hold:
        raise BadRequest("a tool's JSON schema cannot be used", "tools", detail=fault)
    if fault:
        warnings.warn("a tool's schema cannot be made a grammar, so its arguments are not held to it", stacklevel=1)
    return Parameters(held, is_held=not fault)


def gbnf_grammar(text: Any) -> str:
    """llama.cpp's notation. The limits keep llguidance's recursion within its stack."""
    if not isinstance(text, str) or len(text) > LONGEST_GRAMMAR or text.count("::=") > _MOST_RULES:
        raise BadRequest(
            f"a grammar is text of at most {LONGEST_GRAMMAR} characters and {_MOST_RULES} rules", "grammar"
        )
    try:
        grammar = gbnf_to_lark(text.replace("\r\n", "\n") + "\n")
        fault = _fault(grammar)
    except Exception as error:  # its parser raises no narrower class
        fault = str(error).partition("\n")[0][:300] or type(error).__name__
    if fault:
        raise BadRequest("the grammar cannot be used", "grammar", detail=fault)
    return grammar


class Grammars:
    def __init__(self, tokenizer: Tokenizer, n_vocab: int, shown: Collection[str] = ()) -> None:
        """Control tokens that are `shown` count as their text."""
        if not tokenizer.end_ids:
            raise Error("the model has no end token, which constrained output needs")
        pieces, self.ends, self.shown = tokenizer.pieces(), sorted(tokenizer.end_ids), shown
        marks = {pieces[token].decode(): token for token in range(len(pieces)) if tokenizer.is_control(token)}
        marks = {text: token for text, token in marks.items() if text in shown and token not in self.ends}
        hidden = [
            t for t, piece in enumerate(pieces) if not piece or (tokenizer.is_control(t) and t not in marks.values())
        ]
        pattern = re.compile(f"({'|'.join(map(re.escape, marks)) or '(?!)'})")

        def encode(text: str) -> list[int]:
            parts = enumerate(pattern.split(text))
            return [t for n, part in parts for t in ([marks[part]] if n % 2 else tokenizer.encode_continuation(part))]

        spelling = _Spelling(tokens=[piece or b"<unused>" for piece in pieces], special_token_ids=hidden, encode=encode)
        vars(spelling).update(eos_token_id=self.ends[0], bos_token_id=None)
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(spelling), n_vocab, self.ends)
        self.encode: Callable[[str], list[int]] = encode
        self.new_stream = lambda: tokenizer.stream(shown)

    def matcher(self, grammar: str) -> llguidance.LLMatcher:
        return llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)


class Held:
    """A job's constraint. With a parser, it follows what that expects; without, all of the text keeps to `answer`."""

    def __init__(
        self, grammars: Grammars, answer: str | None, parser: ReplyParser | None = None, opening: str = ""
    ) -> None:
        self._grammars, self._parser, self._stream = grammars, parser, grammars.new_stream()
        self._expected, self._matchers = Expectation(), list[llguidance.LLMatcher]()
        self._answer = answer
        self.is_complete = False
        self._ready = grammars.matcher(answer) if answer else None  # here, since the scheduler's thread must not wait
        if self._ready and self._ready.is_error():
            raise BadRequest(
                "the schema or grammar cannot be used", detail=self._ready.get_error().splitlines()[0][:300]
            )
        if parser:
            parser.push(opening)
        self._heed(parser.expectation if parser else Expectation([answer or ""]))

    def _heed(self, expected: Expectation) -> None:
        if expected is self._expected or self._stream.is_within_character:
            return
        self._expected, self._matchers = expected, []
        written = (
            self._grammars.encode(self._parser.text[expected.start :]) if self._parser and expected.grammars else []
        )
        for grammar in filter(None, expected.grammars):
            matcher = (
                self._ready.deep_copy() if self._ready and grammar == self._answer else self._grammars.matcher(grammar)
            )
            if matcher.is_error():
                warnings.warn("a part of a tool's schema cannot be made a grammar, and is not held", stacklevel=1)
            # The token that led here may have gone on in a way that this grammar does not allow.
            elif matcher.try_consume_tokens(written) == len(written):
                self._matchers.append(matcher)

    def choose(self, logits: np.ndarray, sample: Callable[[np.ndarray], int]) -> int:
        token = sample(self.restrict(logits))
        self.is_complete = token in self._grammars.ends or self.advance(token)
        return token

    def restrict(self, logits: np.ndarray) -> np.ndarray:
        if UNENDING in self._expected.grammars:
            (logits := logits.copy())[self._grammars.ends] = -np.inf
        if not self._matchers:
            return logits
        masks = [np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in self._matchers]
        if any(matcher.is_error() for matcher in self._matchers):
            raise Error("the schema or grammar is too complex")
        allowed = np.unpackbits(np.bitwise_or.reduce(masks), bitorder="little")
        return np.where(allowed[: len(logits)], logits, -np.inf)

    def advance(self, token: int) -> bool:
        self._matchers = [matcher for matcher in self._matchers if matcher.try_consume_tokens([token])]
        if self._parser:
            self._parser.push(self._stream.push(token))
            self._heed(self._parser.expectation)
        return bool(self._matchers) and all(matcher.is_stopped() for matcher in self._matchers)
