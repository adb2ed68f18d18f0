"""Gemma 4's vocabulary: characters merge in the order of a list, and never across the ends of lines."""

import re

from gguf_io import GGUFFile
from syclama.tokenizer.characters import CharacterVocabulary

_LINE_BREAKS = re.compile(r"(\n+)")


class Gemma4Vocabulary(CharacterVocabulary):
    # The model needs BOS, and llama.cpp adds it even to the files that say not to.
    add_bos = True

    def __init__(self, file: GGUFFile) -> None:
        super().__init__(file)
        merges = self.array("merges", str)
        self._ranks = dict(zip(merges, range(len(merges)), strict=True))

    def rank(self, left: str, right: str) -> float | None:
        return self._ranks.get(f"{left} {right}")

    def split(self, text: str) -> list[str]:
        split_line = super().split
        return [word for part in _LINE_BREAKS.split(text) for word in split_line(part)]

    def merge(self, word: str) -> list[str]:
        # A run of line breaks that is a token need not be reachable by merges.
        return [word] if word.startswith("\n") and word in self.ids else super().merge(word)
