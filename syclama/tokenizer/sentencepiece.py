"""SentencePiece, which GGUF calls `llama`: characters are merged by score, and unknown ones fall back to bytes."""

import tokenizers

from gguf_io import GGUFFile
from gguf_io.layout import TokenType
from syclama.tokenizer.vocabulary import Vocabulary

_SPACE_MARK = "▁"
_BYTE_OF_TEXT = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(0x100)}
# SentencePiece's trainer allows no longer piece, and the work of finding merges grows with the square of the length.
_MAX_PIECE_LENGTH = 512


class SentencePieceVocabulary(Vocabulary):
    def __init__(self, file: GGUFFile) -> None:
        super().__init__(file, default_bos=1, default_eos=2)
        self.add_bos = file.get("tokenizer.ggml.add_bos_token", bool, True)
        self.adds_space = file.get("tokenizer.ggml.add_space_prefix", bool, True)
        unknown = self.texts[self.special_id("unknown") or 0]
        model = tokenizers.models.BPE(self.ids, self._merges(), unk_token=unknown, fuse_unk=True, byte_fallback=True)
        self._engine = tokenizers.Tokenizer(model)

    def encode(self, text: str) -> list[int]:
        spaced = " " + text if self.adds_space else text
        return self._engine.encode(spaced.replace(" ", _SPACE_MARK)).ids

    def piece(self, token: int) -> bytes:
        text = self.texts[token]
        return _BYTE_OF_TEXT.get(text) or text.replace(_SPACE_MARK, " ").encode()

    def _merges(self) -> list[tuple[str, str]]:
        """Every way to make a token from two others, best score first."""
        scores = self.per_token("scores", float)
        pieces = {
            text: score
            for text, score, token_type in zip(self.texts, scores, self.types, strict=True)
            if token_type == TokenType.NORMAL and len(text) <= _MAX_PIECE_LENGTH
        }
        # Among equal scores SentencePiece merges the leftmost pair, so a run of spaces grows from its start.
        # Ranking longer left halves first does the same.
        ranked = sorted(
            (-score, -cut, text)
            for text, score in pieces.items()
            for cut in range(1, len(text))
            if text[cut:] in pieces and text[:cut] in pieces
        )
        return [(text[:-minus_cut], text[-minus_cut:]) for _, minus_cut, text in ranked]
