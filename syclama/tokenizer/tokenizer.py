"""The part of tokenization that all vocabularies share: special tokens, BOS and EOS, and checks on the input.

Special tokens are cut out of a text whole, and a `Vocabulary` tokenizes what lies between them. There are two kinds.
A user-defined token, such as <think>, is always recognized. A control token, such as <|im_end|>, is recognized only
when the caller asks for that, and is hidden from generated text.
"""

import re
import string
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import zip_longest

import numpy as np

from gguf_io import FileError, GGUFFile
from gguf_io.layout import TokenType
from sycl_backend.errors import Error
from syclama.tokenizer.byte_level import ByteLevelVocabulary
from syclama.tokenizer.gemma4 import Gemma4Vocabulary
from syclama.tokenizer.sentencepiece import SentencePieceVocabulary
from syclama.tokenizer.special_tokens import find_fim_id
from syclama.tokenizer.stream import TextStream
from syclama.tokenizer.vocabulary import Vocabulary
from syclama.tokenizer.wordpiece import WordPieceVocabulary

# The keys are the values of `tokenizer.ggml.model`.
VOCABULARIES: dict[str, Callable[[GGUFFile], Vocabulary]] = {
    "gpt2": ByteLevelVocabulary,
    "llama": SentencePieceVocabulary,
    "gemma4": Gemma4Vocabulary,
    "bert": WordPieceVocabulary,
}

# A very long text is read in chunks of this many characters.
_CHUNK_CHARACTERS = 1 << 14
# Cutting a text at an arbitrary character adds at most this many tokens.
_MAX_TOKENS_PER_CUT = 64
# Phi 3 strips the white space after every special token but these.
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")
_CONTROL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
_SPECIAL_TYPES = frozenset((*_CONTROL_TYPES, TokenType.USER_DEFINED))

TokenSequences = frozenset[tuple[int, ...]]


class Tokenizer:
    """The tokenizer that a GGUF file describes. If the file has none, the ids are None and any text is refused."""

    def __init__(self, file: GGUFFile) -> None:
        self._path = file.path
        vocabulary = _load_vocabulary(file)
        self._vocabulary_or_none = vocabulary
        self.bos_id = vocabulary.bos_id if vocabulary else None
        self.eos_id = vocabulary.eos_id if vocabulary else None
        # Generation stops at any of these tokens.
        self.end_ids = vocabulary.end_ids if vocabulary else frozenset()
        self.add_bos = vocabulary is not None and vocabulary.add_bos and self.bos_id is not None
        # Files do not say that Phi 3 strips white space after special tokens, so we go by name, as llama.cpp does.
        self._is_phi3 = re.search("phi-?3", str(file.metadata.get("general.name")).lower()) is not None
        self._special_patterns: dict[bool, re.Pattern[str]] = {}
        # This caches the latest call of `sequences_containing`, as one tuple so that threads see a consistent pair.
        self._latest_sequences: tuple[tuple[str, ...], TokenSequences] = ((), frozenset())

    @property
    def _vocabulary(self) -> Vocabulary:
        if self._vocabulary_or_none is None:
            raise Error(f"{self._path}: the file has no tokenizer, so the model works on token ids only")
        return self._vocabulary_or_none

    # These turn text into tokens.

    def encode(self, text: str, special: bool = False, bos: bool | None = None, guard: str = "") -> list[int]:
        """Tokenize a text.

        Args:
            special: The text of a control token becomes that token.
            bos: Whether to start with BOS. None does what the file says. False also leaves out BERT's final [SEP].
            guard: A character that is dropped after special tokens have been found. A chat template puts it inside
                the special tokens that a user typed, so that they stay plain text.
        """
        vocabulary = self._vocabulary
        _check_text(text)
        tokens = []
        wants_bos = self.add_bos if bos is None else bos
        if wants_bos:
            if self.bos_id is None:
                raise Error(f"{self._path}: the vocabulary has no BOS token to add")
            tokens.append(self.bos_id)

        # The split has plain text at even indices, and special tokens at odd ones.
        parts = self._special_pattern(special).split(text)
        for index, part in enumerate(parts):
            if index % 2 == 1:
                tokens.append(vocabulary.ids[part])
                if self._is_phi3 and part not in _PHI3_KEEPS_SPACE_AFTER:
                    parts[index + 1] = parts[index + 1].lstrip(string.whitespace)
            elif part:
                tokens += vocabulary.encode(part.replace(guard, ""))

        if vocabulary.add_eos and bos is not False and self.eos_id is not None:
            tokens.append(self.eos_id)
        return tokens

    def encode_prefix(self, text: str, count: int, special: bool = False) -> list[int]:
        """Return the text's first `count` tokens, without BOS or EOS. Little more of the text than that is read."""
        # The first guess is a generous 8 characters for each token. The cut may change the last tokens before it, so
        # the text is read until there are some to spare.
        n_characters = max(8 * count, _CHUNK_CHARACTERS)
        while True:
            tokens = self.encode(text[:n_characters], special, bos=False)
            if len(tokens) >= count + _MAX_TOKENS_PER_CUT or n_characters >= len(text):
                return tokens[:count]
            n_characters *= 2

    def encode_in_template(self, template_parts: Sequence[str], texts: Sequence[str]) -> list[int]:
        """Tokenize a template with one of `texts` in each gap. Control tokens count in the template only."""
        pattern = self._special_pattern(include_control=True)
        tokens: list[int] = []
        # Plain text is gathered up to the next special token, because merges may cross the edge of a gap.
        plain_text = ""
        for part, text in zip_longest(template_parts, texts[: len(template_parts) - 1], fillvalue=""):
            leading_text, *rest = pattern.split(part)
            plain_text += leading_text
            for special_text, following_text in zip(rest[::2], rest[1::2], strict=True):
                tokens += self.encode(plain_text, bos=False)
                tokens.append(self._vocabulary.ids[special_text])
                plain_text = following_text
            plain_text += text
        return tokens + self.encode(plain_text, bos=False)

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenize plain text that follows other text. Grammars force these tokens, so they spell exactly its bytes."""
        return self._vocabulary.encode_exactly(text)

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Return True if a very long text has more than `limit` tokens, without reading all of it.

        False proves nothing: the caller must still count the tokens.
        """
        # At about 4 characters for each token, a shorter text is cheap enough for the caller to count in full.
        if len(text) <= max(4 * limit, _CHUNK_CHARACTERS):
            return False
        lower_bound = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            chunk = text[start : start + _CHUNK_CHARACTERS]
            lower_bound += len(self.encode(chunk, special=True)) - _MAX_TOKENS_PER_CUT
            if lower_bound > limit:
                return True
        return False

    def _special_pattern(self, include_control: bool) -> re.Pattern[str]:
        """Return a pattern with one group, which matches the longest special token."""
        if include_control not in self._special_patterns:
            texts = [text for text, is_control in self.special_tokens().items() if include_control or not is_control]
            self._special_patterns[include_control] = re.compile(f"({longest_match_regex(texts)})")
        return self._special_patterns[include_control]

    # These turn tokens into text.

    def decode(self, tokens: Iterable[int]) -> str:
        """Undo `encode`, except for its normalization. Control tokens are spelled out, but an added BOS is not."""
        vocabulary = self._vocabulary
        checked = [self._check_token(token) for token in tokens]
        if self.add_bos and checked[:1] == [self.bos_id]:
            del checked[0]
        text = b"".join(map(self.piece, checked)).decode(errors="replace")
        return text.removeprefix(" ") if vocabulary.adds_space else text

    def stream(self, visible: Collection[str] = ()) -> TextStream:
        """Return a decoder for generated tokens. It keeps spaces, and hides control tokens that are not `visible`."""
        texts = self._vocabulary.texts

        def token_to_bytes(token: int) -> bytes:
            is_hidden = self.is_control(token) and texts[token] not in visible
            return b"" if is_hidden else self.piece(token)

        return TextStream(token_to_bytes)

    def piece(self, token: int) -> bytes:
        """Return the bytes that a token stands for. They need not be whole characters."""
        vocabulary = self._vocabulary
        token_type = vocabulary.types[token]
        if token_type in _SPECIAL_TYPES:
            return vocabulary.texts[token].encode()
        return b"" if token_type == TokenType.UNUSED else vocabulary.piece(token)

    def pieces(self) -> list[bytes]:
        """Return the bytes of every token, by id."""
        return [self.piece(token) for token in range(len(self._vocabulary.texts))]

    # These describe the vocabulary.

    @property
    def bos_and_eos(self) -> tuple[list[int], list[int]]:
        """The tokens that go before and after a text that is embedded. Each list has one token or none."""
        vocabulary = self._vocabulary
        add_eos = vocabulary.add_eos or vocabulary.file.metadata.get("tokenizer.ggml.add_eos_token") is True
        before = [self.bos_id] if self.add_bos and self.bos_id is not None else []
        after = [self.eos_id] if add_eos and self.eos_id is not None else []
        return before, after

    def fim_id(self, role: str) -> int | None:
        """Return a fill-in-the-middle token. The roles are "pre", "suf", "mid", "rep" and "sep"."""
        return self._vocabulary.special_id(f"fim_{role}", find_fim_id(self._vocabulary.ids, role))

    @property
    def normal_token_ids(self) -> list[int]:
        """The tokens that stand for ordinary text, or all tokens if the file marks none as normal."""
        types = self._vocabulary.types
        normal = [token for token, token_type in enumerate(types) if token_type == TokenType.NORMAL]
        return normal or list(range(len(types)))

    def is_control(self, token: int) -> bool:
        return self._vocabulary.types[self._check_token(token)] in _CONTROL_TYPES

    def special_tokens(self) -> dict[str, bool]:
        """Map the text of each special token to whether it is a control token."""
        return {
            text: token_type in _CONTROL_TYPES
            for text, token_type in zip(self._vocabulary.texts, self._vocabulary.types, strict=True)
            if token_type in _SPECIAL_TYPES and text
        }

    def sequences_containing(self, texts: tuple[str, ...]) -> TokenSequences:
        """Return the token sequences that spell one of `texts`. These are the DRY sampler's sequence breakers.

        A sequence is either one token that contains a whole text, or a token that ends with the start of a text,
        followed by the tokens for the rest of that text.
        """
        latest_texts, sequences = self._latest_sequences
        if latest_texts != texts:
            pieces = self.pieces()
            sequences = frozenset(sequence for text in texts for sequence in self._sequences_of(text, pieces))
            self._latest_sequences = (texts, sequences)
        return sequences

    def _sequences_of(self, text: str, pieces: list[bytes]) -> set[tuple[int, ...]]:
        _check_text(text)
        whole = text.encode()
        rest_after = {text[:cut].encode(): self.encode_continuation(text[cut:]) for cut in range(1, len(text))}
        prefixes = tuple(rest_after)
        sequences: set[tuple[int, ...]] = set()
        for token, piece in enumerate(pieces):
            if whole in piece:
                sequences.add((token,))
            elif piece.endswith(prefixes):
                sequences.update((token, *rest) for prefix, rest in rest_after.items() if piece.endswith(prefix))
        return sequences

    def _check_token(self, token: int) -> int:
        n_vocab = len(self._vocabulary.texts)
        if not isinstance(token, int | np.integer) or not 0 <= token < n_vocab:
            raise Error(f"{token!r} is not a token: this model's are the integers from 0 to {n_vocab - 1}")
        return int(token)


def longest_match_regex(texts: list[str]) -> str:
    """Return a regular expression that matches the longest of `texts` at a position, or nothing if there are none."""
    # Gemma 3 has thousands of special tokens. Grouping them by first character saves trying each at every space.
    rests_by_first = defaultdict(list)
    for text in sorted(texts, key=len, reverse=True):
        rests_by_first[text[0]].append(re.escape(text[1:]))
    groups = [f"{re.escape(first)}(?:{'|'.join(rests)})" for first, rests in rests_by_first.items()]
    return "|".join(groups) or "(?!)"


def _load_vocabulary(file: GGUFFile) -> Vocabulary | None:
    try:
        name = file.require("tokenizer.ggml.model", str)
        if name in ("none", "no_vocab"):
            return None
        if name not in VOCABULARIES:
            raise Error(f"{file.path}: the tokenizer {name!r} is not supported; these are: {', '.join(VOCABULARIES)}")
        return VOCABULARIES[name](file)
    except FileError as error:
        raise Error(str(error)) from error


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
