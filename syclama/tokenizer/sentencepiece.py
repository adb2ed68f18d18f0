"""SentencePiece, which GGUF calls `llama`: the pair whose result scores highest merges first."""

from gguf_io import GGUFFile
from gguf_io.layout import TokenType
from syclama.tokenizer.characters import CharacterVocabulary


class SentencePieceVocabulary(CharacterVocabulary):
    def __init__(self, file: GGUFFile) -> None:
        super().__init__(file, default_bos=1, default_eos=2)
        self.add_bos = file.get("tokenizer.ggml.add_bos_token", bool, True)
        self.adds_space = file.get("tokenizer.ggml.add_space_prefix", bool, True)
        self._scores = self.per_token("scores", float)

    def rank(self, left: str, right: str) -> float | None:
        token = self.ids.get(left + right)
        return None if token is None or self.types[token] != TokenType.NORMAL else -self._scores[token]
