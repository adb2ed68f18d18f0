"""The part of tokenizing that is the same for every vocabulary: special tokens, BOS, and checks on the input."""

import re
import string
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import zip_longest

import numpy as np

from gguf_io import FileError, GGUFFile
from gguf_io.layout import TokenType
from sycl_backend.errors import Error
from syclama.tokenizer import roles
from syclama.tokenizer.byte_level import ByteLevelVocabulary
from syclama.tokenizer.gemma4 import Gemma4Vocabulary
from syclama.tokenizer.sentencepiece import SentencePieceVocabulary
from syclama.tokenizer.stream import TextStream
from syclama.tokenizer.vocabulary import Vocabulary
from syclama.tokenizer.wordpiece import WordPieceVocabulary

VOCABULARIES: dict[str, Callable[[GGUFFile], Vocabulary]] = {
    "gpt2": ByteLevelVocabulary,
    "llama": SentencePieceVocabulary,
    "gemma4": Gemma4Vocabulary,
    "bert": WordPieceVocabulary,
}

_STRETCH, _TOKENS_AT_A_CUT = 1 << 14, 64  # characters; and the most tokens that cutting there might add
_KEEP_SPACE = ("<unk>", "<s>", "<|endoftext|>")
_CONTROL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
_VERBATIM_TYPES = frozenset((*_CONTROL_TYPES, TokenType.USER_DEFINED))


class Tokenizer:
    """The tokenizer that a GGUF file describes. A file whose tokenizer model is `none` has no ids and refuses text."""

    def __init__(self, file: GGUFFile) -> None:
        self._path = file.path
        self._loaded = vocabulary = _load_vocabulary(file)
        self.bos_id = vocabulary.bos_id if vocabulary else None
        self.eos_id = vocabulary.eos_id if vocabulary else None
        self.end_ids = vocabulary.end_ids if vocabulary else frozenset()
        self.add_bos = vocabulary is not None and vocabulary.add_bos and self.bos_id is not None
        self._runs: tuple[tuple[str, ...], frozenset[tuple[int, ...]]] = (), frozenset()  # the latest asked for
        self._verbatim_patterns: dict[bool, re.Pattern[str]] = {}
        # Phi 3's tokenizer drops the white space after its markers. Files do not say so, and llama.cpp goes by name.
        self._strips = vocabulary is not None and re.search("phi-?3", str(file.metadata.get("general.name")).lower())

    @property
    def bos_and_eos(self) -> tuple[list[int], list[int]]:
        """What goes before and after a text that is embedded."""
        vocabulary = self._vocabulary
        adds_eos = vocabulary.add_eos or vocabulary.file.metadata.get("tokenizer.ggml.add_eos_token") is True
        before, after = ([] if token is None else [token] for token in (self.bos_id, self.eos_id))
        return before * self.add_bos, after * adds_eos

    def fim_id(self, role: str) -> int | None:
        """One of the tokens that frame a text whose middle is to be filled in."""
        return self._vocabulary.special_id(f"fim_{role}", roles.fim_default(self._vocabulary.ids, role))

    @property
    def normal_token_ids(self) -> list[int]:
        """The tokens that stand for ordinary text."""
        vocabulary = self._vocabulary
        words = [token for token, kind in enumerate(vocabulary.types) if kind == TokenType.NORMAL]
        return words or list(range(len(vocabulary.types)))

    def encode(self, text: str, special: bool = False, bos: bool | None = None, guard: str = "") -> list[int]:
        """`special` lets the text of a control token become that token. `bos=None` adds BOS if the file says to.

        The character `guard` is dropped, but only after it has kept the token that it stands in from being recognized.
        """
        vocabulary = self._vocabulary
        _check_text(text)
        tokens = []
        if self.add_bos if bos is None else bos:
            if self.bos_id is None:
                raise Error(f"{self._path}: the vocabulary has no BOS token to add")
            tokens.append(self.bos_id)
        parts = self._verbatim_pattern(special).split(text)
        for index, part in enumerate(parts):
            if index % 2:
                tokens.append(vocabulary.ids[part])
                if self._strips and part not in _KEEP_SPACE:
                    parts[index + 1] = parts[index + 1].lstrip(string.whitespace)
            elif part:
                tokens += vocabulary.encode(part.replace(guard, ""))
        return tokens + self.bos_and_eos[1] if vocabulary.add_eos and bos is not False else tokens

    def encode_prefix(self, text: str, count: int, special: bool = False) -> list[int]:
        """The first `count` tokens, with none added. Of a very long text, little more than those is read."""
        size = max(8 * count, _STRETCH)
        while len(tokens := self.encode(text[:size], special, False)) < count + _TOKENS_AT_A_CUT and size < len(text):
            size *= 2
        return tokens[:count]

    def encode_in_template(self, marked: Sequence[str], texts: Sequence[str]) -> list[int]:
        """Plain `texts` between the parts of a template, in which control tokens are recognized."""
        pattern, tokens, run = self._verbatim_pattern(True), list[int](), ""
        for part, text in zip_longest(marked, texts[: len(marked) - 1], fillvalue=""):
            first, *rest = pattern.split(part)
            run += first
            for marker, following in zip(rest[::2], rest[1::2], strict=True):
                tokens, run = [*tokens, *self.encode(run, bos=False), self._vocabulary.ids[marker]], following
            run += text
        return tokens + self.encode(run, bos=False)

    def encode_continuation(self, text: str) -> list[int]:
        """Plain text that follows other text. Grammars force these tokens, so they spell exactly its bytes."""
        return self._vocabulary.encode_exactly(text)

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Whether a very long text has more than `limit` tokens, found without reading all of it."""
        count = 0
        for start in range(0, len(text), _STRETCH) if len(text) > max(4 * limit, _STRETCH) else ():
            count += len(self.encode(text[start : start + _STRETCH], special=True)) - _TOKENS_AT_A_CUT
            if count > limit:
                return True
        return False

    def decode(self, tokens: Iterable[int]) -> str:
        """The text as `encode` normalized it. Control tokens are spelled out; a BOS or space that it adds is not."""
        vocabulary = self._vocabulary
        checked = [self._checked(token) for token in tokens]
        if self.add_bos and checked[:1] == [self.bos_id]:
            del checked[0]
        text = b"".join(map(self.piece, checked)).decode(errors="replace")
        return text.removeprefix(" ") if vocabulary.adds_space else text

    def stream(self, shown: Collection[str] = ()) -> TextStream:
        """A decoder for generated tokens: spaces are kept, and control tokens are hidden unless `shown`."""
        texts = self._vocabulary.texts
        return TextStream(
            lambda token: b"" if self.is_control(token) and texts[token] not in shown else self.piece(token)
        )

    def is_control(self, token: int) -> bool:
        return self._vocabulary.types[self._checked(token)] in _CONTROL_TYPES

    def markers(self) -> dict[str, bool]:
        """The text of each token that is recognized whole, and whether it is a control token."""
        entries = zip(self._vocabulary.texts, self._vocabulary.types, strict=True)
        return {text: kind in _CONTROL_TYPES for text, kind in entries if kind in _VERBATIM_TYPES and text}

    def pieces(self) -> list[bytes]:
        return [self.piece(token) for token in range(len(self._vocabulary.texts))]

    def sequences_containing(self, texts: tuple[str, ...]) -> frozenset[tuple[int, ...]]:
        """Each token that holds one of `texts`, and each that ends with the start of one, followed by its rest."""
        if (known := self._runs)[0] != texts:
            pieces, runs = self.pieces(), set[tuple[int, ...]]()
            for text in texts:
                _check_text(text)
                whole = text.encode()
                starts = {
                    text[:cut].encode(): tuple(self.encode_continuation(text[cut:])) for cut in range(1, len(text))
                }
                endings = tuple(starts)
                for token, piece in enumerate(pieces):
                    if whole in piece:
                        runs.add((token,))
                    elif piece.endswith(endings):
                        runs |= {(token, *rest) for start, rest in starts.items() if piece.endswith(start)}
            self._runs = known = texts, frozenset(runs)
        return known[1]

    @property
    def _vocabulary(self) -> Vocabulary:
        if self._loaded is None:
            raise Error(f"{self._path}: the file has no tokenizer, so the model works on token ids only")
        return self._loaded

    def _verbatim_pattern(self, special: bool) -> re.Pattern[str]:
        """Matches the tokens that are cut out of the text before merging, the longest first."""
        if special not in self._verbatim_patterns:
            texts = [text for text, is_control in self.markers().items() if special or not is_control]
            self._verbatim_patterns[special] = re.compile(f"({longest_of(texts)})")
        return self._verbatim_patterns[special]

    def _checked(self, token: int) -> int:
        size = len(self._vocabulary.texts)
        if not isinstance(token, int | np.integer) or not 0 <= token < size:
            raise Error(f"{token!r} is not a token: this model's are the integers from 0 to {size - 1}")
        return int(token)

    def piece(self, token: int) -> bytes:
        vocabulary = self._vocabulary
        if vocabulary.types[token] in _VERBATIM_TYPES:
            return vocabulary.texts[token].encode()
        return b"" if vocabulary.types[token] == TokenType.UNUSED else vocabulary.piece(token)


def _load_vocabulary(file: GGUFFile) -> Vocabulary | None:
    try:
        kind = file.require("tokenizer.ggml.model", str)
        if kind in ("none", "no_vocab"):
            return None
        if kind not in VOCABULARIES:
            raise Error(f"{file.path}: the tokenizer {kind!r} is not supported; these are: {', '.join(VOCABULARIES)}")
        return VOCABULARIES[kind](file)
    except FileError as error:
        raise Error(str(error)) from error


def longest_of(texts: list[str]) -> str:
    # Gemma 3 has thousands of these tokens, and grouping them saves trying each at every space.
    tails = defaultdict(list)
    for text in sorted(texts, key=len, reverse=True):
        tails[text[0]].append(re.escape(text[1:]))
    return "|".join(f"{re.escape(head)}(?:{'|'.join(group)})" for head, group in tails.items()) or "(?!)"


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise Error(f"the text to tokenize is {type(text).__name__}, and should be str")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(
            f"the text is not valid Unicode: character {error.start} is the lone surrogate "
            f"U+{ord(text[error.start]):04X}; supply it as UTF-8"
        ) from error
