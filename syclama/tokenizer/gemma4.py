"""Gemma 4's tokenizer is BPE over characters. The file lists its merges in order, and none crosses a line break."""

import re

from gguf_io import GGUFFile
from syclama.tokenizer.characters import CharacterVocabulary

_LINE_BREAKS = re.compile(r"(\n+)")


class Gemma4Vocabulary(CharacterVocabulary):
    """The vocabulary that GGUF calls `gemma4`. A pair's rank is its index in `tokenizer.ggml.merges`."""

    # The model needs BOS, and llama.cpp adds it even for the files that say not to.
    add_bos = True

    def __init__(self, file: GGUFFile) -> None:
        super().__init__(file)
        merges = self.read_array("merges", str)
        self._ranks = dict(zip(merges, range(len(merges)), strict=True))

    def rank(self, left: str, right: str) -> float | None:
        return self._ranks.get(f"{left} {right}")

    def split(self, text: str) -> list[str]:
        """Split a text into words that merge independently. Consecutive line breaks are a word of their own."""
        words = []
        for part in _LINE_BREAKS.split(text):
            words += super().split(part)
        return words

    def merge(self, word: str) -> list[str]:
        # Several line breaks may be one token even though no merges lead to it.
        if word.startswith("\n") and word in self.ids:
            return [word]
        return super().merge(word)
