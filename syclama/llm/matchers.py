"""llguidance's matchers, which tell the tokens that a grammar allows next, for one model's vocabulary.

A matcher follows one grammar through one text. "Marks" are the special tokens that belong to a reply's syntax, such as
<think> or <tool_call>. A grammar can match those by their text, and cannot match the text of other control tokens.
"""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from types import SimpleNamespace

import llguidance
import numpy as np

from sycl_backend import Error
from syclama.grammar.lark import Grammar
from syclama.tokenizer import Tokenizer

# Otherwise llguidance works out all text that a grammar forces, which can be millions of characters, before a mask.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


def _limits(is_by_character: bool = False) -> llguidance.LLParserLimits:
    """Bound the work for one token, during which every other request waits.

    A grammar that `is_by_character` has a terminal for each character, and so needs far more parser items.
    """
    return llguidance.LLParserLimits(
        max_items_in_row=50_000,
        step_max_items=4_000_000 if is_by_character else 200_000,
        step_lexer_fuel=2_000_000,
        initial_lexer_fuel=8_000_000,
        verbose_errors=False,
    )


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0][:300]


@lru_cache(maxsize=128)
def fault_of(grammar: str) -> str:
    """Return why a grammar cannot be compiled, or nothing."""
    is_error, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar, limits=_limits())
    return _first_line(messages[0]) if is_error else ""


class _Spelling(SimpleNamespace):
    """A vocabulary, in the shape that llguidance's `TokenizerWrapper` reads."""

    def __call__(self, text: str) -> list[int]:
        return self.encode(text)


class Matchers:
    """Makes matchers. The special tokens among `marks` count as their text, and other control tokens as no text."""

    def __init__(self, tokenizer: Tokenizer, n_vocab: int, marks: Collection[str]) -> None:
        if not tokenizer.end_ids:
            raise Error("the model has no end token, which constrained output needs")
        self._model_tokenizer = tokenizer
        self.n_vocab = n_vocab
        self.end_tokens = sorted(tokenizer.end_ids)
        spelled = {text: tokenizer.encode(text, special=True, bos=False) for text in marks}
        self._marks = {text: tokens[0] for text, tokens in spelled.items() if tokens[0] not in self.end_tokens}
        self._mark_pattern = re.compile(f"({'|'.join(map(re.escape, self._marks)) or '(?!)'})")
        pieces = tokenizer.pieces()
        shown = set(self._marks.values())
        hidden = [t for t, piece in enumerate(pieces) if not piece or (tokenizer.is_control(t) and t not in shown)]
        spelling = _Spelling(
            tokens=[piece or b"<unused>" for piece in pieces],
            special_token_ids=hidden,
            encode=self.encode,
            eos_token_id=self.end_tokens[0],
            bos_token_id=None,
        )
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(spelling), n_vocab, self.end_tokens)
        # This is each token's text as the parser sees it.
        self.pieces = pieces + [b""] * (n_vocab - len(pieces))
        for token in hidden:
            self.pieces[token] = b""
        # These are the single bytes and the marks. `InputMatcher` tries each of them, where a mask cannot tell.
        self.short_tokens = [token for token, piece in enumerate(self.pieces) if len(piece) == 1 or token in shown]

    def encode(self, text: str) -> list[int]:
        """Return the tokens of a text that follows other text."""
        tokens = []
        for index, part in enumerate(self._mark_pattern.split(text)):  # Plain text and marks alternate.
            tokens += [self._marks[part]] if index % 2 else self._model_tokenizer.encode_continuation(part)
        return tokens

    def new(self, grammar: Grammar | str) -> llguidance.LLMatcher:
        limits = _limits(isinstance(grammar, Grammar) and grammar.is_by_character)
        matcher = llguidance.LLMatcher(self._tokenizer, _OPTIONS + str(grammar), log_level=0, limits=limits)
        if matcher.is_error():
            raise Error(f"the schema or grammar cannot be used: {_first_line(matcher.get_error())}")
        return matcher

    def consume(self, matcher: llguidance.LLMatcher, text: bytes) -> bool:
        """Move a matcher past `text`. If that fails, the matcher is of no further use."""
        tokens = self._tokenizer.tokenize_bytes(text) if text else []
        return not tokens or matcher.try_consume_tokens(tokens) == len(tokens)

    def after(self, grammars: Sequence[Grammar], text: bytes) -> list[llguidance.LLMatcher]:
        """Return a matcher past `text` for each grammar that allows it."""
        return [matcher for matcher in map(self.new, grammars) if self.consume(matcher, text)]

    def allows_start(self, grammar: Grammar, text: str) -> bool:
        return bool(self.after([grammar], text.encode()))

    def allows(self, matcher: llguidance.LLMatcher, token: int) -> bool:
        if matcher.is_stopped():
            return token in self.end_tokens and not matcher.is_error()
        return matcher.validate_tokens([token]) == 1

    def mask(self, matcher: llguidance.LLMatcher) -> np.ndarray:
        """Return whether each token may come next."""
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise Error("the schema or grammar is too complex, or allows no text at this point")
        return np.unpackbits(bits, bitorder="little")[: self.n_vocab].astype(bool)
