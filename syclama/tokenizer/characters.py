"""BPE over characters, which SentencePiece and Gemma 4 share.

Spaces are written as "▁". Neighbouring symbols merge in pairs, and a character that has no token falls back to byte
tokens such as <0xE2>. We merge here because `tokenizers` needs every merge listed and indexed first, which takes
seconds for Gemma's 262,144 tokens.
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
    """A subclass only has to say, in `rank`, which pairs merge first."""

    @abstractmethod
    def rank(self, left: str, right: str) -> float | None:
        """Return a pair's rank. Pairs of lower rank merge first, and a pair with no rank never merges."""

    def encode(self, text: str) -> list[int]:
        return self._encode_words(" " + text if self.adds_space else text)

    def encode_exactly(self, text: str) -> list[int]:
        # Inside a token, "▁" stands for a space. So a real "▁" in the text has to be spelled in byte tokens.
        first, *others = text.split(_SPACE_MARK)
        tokens = self._encode_words(first)
        for part in others:
            tokens += self._byte_fallback(_SPACE_MARK) + self._encode_words(part)
        return tokens

    def piece(self, token: int) -> bytes:
        text = self.texts[token]
        return _BYTE_OF_TEXT.get(text) or text.replace(_SPACE_MARK, " ").encode()

    def _encode_words(self, text: str) -> list[int]:
        words = self.split(text.replace(" ", _SPACE_MARK))
        # A word that occurs several times is merged only once.
        tokens_of_word = {word: self._encode_word(word) for word in set(words)}
        return [token for word in words for token in tokens_of_word[word]]

    def split(self, text: str) -> list[str]:
        """Split a text, whose spaces are "▁" by now, into words that no merge can cross."""
        return self._word_boundary.split(text)

    @cached_property
    def _word_boundary(self) -> re.Pattern[str]:
        """This matches before a space, unless some token joins the character on its left to a space."""
        joined_to_space = {_SPACE_MARK}
        for text in self.texts:
            if text.rfind(_SPACE_MARK) > 0:
                joined_to_space.update(part[-1:] for part in text.split(_SPACE_MARK)[:-1])
        characters = re.escape("".join(sorted(joined_to_space)))
        return re.compile(f"(?<=[^{characters}])(?={_SPACE_MARK})")

    def _encode_word(self, word: str) -> list[int]:
        tokens = []
        for symbol in self.merge(word):
            if symbol in self.ids:
                tokens.append(self.ids[symbol])
            elif len(symbol) > 1:
                raise self.error(f"a merge makes {symbol[:80]!r}, which is not in the vocabulary")
            else:
                tokens += self._byte_fallback(symbol)
        return tokens

    def _byte_fallback(self, character: str) -> list[int]:
        """Return the byte tokens of a character, or the unknown token if the vocabulary lacks one of them."""
        texts = [_TEXT_OF_BYTE[byte] for byte in character.encode()]
        if all(text in self.ids for text in texts):
            return [self.ids[text] for text in texts]
        return [self.special_id("unknown") or 0]

    def merge(self, word: str) -> list[str]:
        """Merge the best pair of neighbours, the leftmost among equals, until no pair is left. Return the symbols."""
        # A symbol sits at the index of its first character, and the other indices that it covers hold "".
        symbols = [*word, ""]
        # For the symbol at each index, this is the index of the symbol before it.
        previous = list(range(-1, len(word)))
        candidates: list[tuple[float, int, str, str]] = []

        def push_pair(start: int) -> None:
            """Queue the symbol at `start` and the one after it, if they can merge."""
            left = symbols[start]
            right = symbols[start + len(left)]
            rank = self.rank(left, right) if right else None
            if rank is not None:
                heapq.heappush(candidates, (rank, start, left, right))

        for start in range(len(word) - 1):
            push_pair(start)
        while candidates:
            _, start, left, right = heapq.heappop(candidates)
            middle = start + len(left)
            if symbols[start] != left or symbols[middle] != right:
                continue  # One of the two has merged with something else since the pair was queued.
            symbols[start] = left + right
            symbols[middle] = ""
            previous[middle + len(right)] = start
            push_pair(start)
            if start > 0:
                push_pair(previous[start])
        return [symbol for symbol in symbols if symbol]
