"""SentencePiece BPE, which GGUF calls `llama`. Characters merge in pairs, and the file has scores, not merges."""

from gguf_io import GGUFFile
from gguf_io.layout import TokenType
from syclama.tokenizer.characters import CharacterVocabulary


class SentencePieceVocabulary(CharacterVocabulary):
    """Two symbols can merge if together they are a normal token. The token with the highest score is made first."""

    def __init__(self, file: GGUFFile) -> None:
        super().__init__(file, default_bos=1, default_eos=2)
        self.add_bos = file.get("tokenizer.ggml.add_bos_token", bool, True)
        self.adds_space = file.get("tokenizer.ggml.add_space_prefix", bool, True)
        self._scores = self.read_per_token("scores", float)

    def rank(self, left: str, right: str) -> float | None:
        token = self.ids.get(left + right)
        if token is None or self.types[token] != TokenType.NORMAL:
            return None
        return -self._scores[token]  # The lowest rank merges first.
