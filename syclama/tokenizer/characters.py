"""What SentencePiece and Gemma 4 share: characters are merged in pairs, spaces are marked, and bytes fill the gaps.

The merging is done here because `tokenizers` needs every merge listed and indexed first, which takes seconds for
Gemma's 262,144 tokens.
"""

import heapq
import re
from abc import abstractmethod
from functools import cached_property

from syclama.tokenizer.vocabulary import Vocabulary

_SPACE_MARK = "▁"
_TEXT_OF_BYTE = [f"<0x{byte:02X}>" for byte in range(0x100)]
_BYTE_OF_TEXT = {text: bytes([byte]) for byte, text in enumerate(_TEXT_OF_BYTE)}


class CharacterVocabulary(Vocabulary):
    @abstractmethod
    def rank(self, left: str, right: str) -> float | None:
        """Pairs of lower rank merge first, and a pair with none never does."""

    def encode(self, text: str) -> list[int]:
        return self._encode_words(" " + text if self.adds_space else text)

    def encode_exactly(self, text: str) -> list[int]:
        # Inside a token the mark stands for a space, so the character itself has to be spelled in bytes.
        first, *others = text.split(_SPACE_MARK)
        tokens = self._encode_words(first)
        for part in others:
            tokens += self._spell(_SPACE_MARK) + self._encode_words(part)
        return tokens

    def _encode_words(self, text: str) -> list[int]:
        words = self.split(text.replace(" ", _SPACE_MARK))
        encoded = {word: self._encode_word(word) for word in set(words)}
        return [token for word in words for token in encoded[word]]

    def piece(self, token: int) -> bytes:
        text = self.texts[token]
        return _BYTE_OF_TEXT.get(text) or text.replace(_SPACE_MARK, " ").encode()

    def split(self, text: str) -> list[str]:
        """The words, which merge independently, of a text whose spaces are marked."""
        return self._word_boundary.split(text)

    @cached_property
    def _word_boundary(self) -> re.Pattern[str]:
        """Matches before each space that no token joins to the character on its left, so no merge can cross."""
        joined = {_SPACE_MARK}
        for text in self.texts:
            if text.rfind(_SPACE_MARK) > 0:
                joined.update(part[-1:] for part in text.split(_SPACE_MARK)[:-1])
        return re.compile(f"(?<=[^{re.escape(''.join(sorted(joined)))}])(?={_SPACE_MARK})")

    def _encode_word(self, word: str) -> list[int]:
        tokens = []
        for symbol in self.merge(word):
            if symbol in self.ids:
                tokens.append(self.ids[symbol])
            elif len(symbol) > 1:
                raise self.fault(f"a merge makes {symbol[:80]!r}, which is not in the vocabulary")
            else:
                tokens += self._spell(symbol)
        return tokens

    def _spell(self, character: str) -> list[int]:
        texts = [_TEXT_OF_BYTE[byte] for byte in character.encode()]
        if all(text in self.ids for text in texts):
            return [self.ids[text] for text in texts]
        return [self.special_id("unknown") or 0]

    def merge(self, word: str) -> list[str]:
        """Merge the best pair of neighbours, the leftmost among equals, until none is left."""
        # A symbol sits at the position of its first character, and the positions that it covers are empty.
        symbols = [*word, ""]
        previous = list(range(-1, len(word)))
        queue: list[tuple[float, int, str, str]] = []

        def offer(start: int) -> None:
            left = symbols[start]
            right = symbols[start + len(left)]
            if right and (rank := self.rank(left, right)) is not None:
                heapq.heappush(queue, (rank, start, left, right))

        for start in range(len(word) - 1):
            offer(start)
        while queue:
            _, start, left, right = heapq.heappop(queue)
            middle = start + len(left)
            if symbols[start] != left or symbols[middle] != right:
                continue
            symbols[start], symbols[middle] = left + right, ""
            previous[middle + len(right)] = start
            offer(start)
            if start:
                offer(previous[start])
        return [symbol for symbol in symbols if symbol]
