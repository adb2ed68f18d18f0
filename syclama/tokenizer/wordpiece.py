"""WordPiece, which GGUF calls `bert`: each word is spelled with the longest tokens that fit, from its start on."""

import string

import tokenizers

from gguf_io import GGUFFile
from gguf_io.layout import TokenType
from syclama.tokenizer.vocabulary import Vocabulary, encode_with

_WORD_START, _WORD_REST = "▁", "##"  # GGUF marks the tokens that start a word, and BERT marks the others


class WordPieceVocabulary(Vocabulary):
    add_bos = add_eos = adds_space = True

    def __init__(self, file: GGUFFile) -> None:
        super().__init__(file)
        self.bos_id = self._known("[CLS]", "bos", "cls")
        self.eos_id = self._known("[SEP]", "seperator", "eos")  # so the key is spelled
        spelled = {
            text[1:] if text.startswith(_WORD_START) else _WORD_REST + text: token
            for token, text in enumerate(self.texts)
            if self.types[token] == TokenType.NORMAL
        }
        self._executor = tokenizers.Tokenizer(
            tokenizers.models.WordPiece(spelled | {"[UNK]": self._known("[UNK]", "unknown")}, unk_token="[UNK]")
        )
        # Most published files lack the key. A tokenizer that lowers the case has no use for capital letters.
        has_capitals = all(letter in spelled for letter in string.ascii_uppercase)
        lowercase = file.get("tokenizer.ggml.normalizer.lowercase", bool, not has_capitals)
        strip_accents = file.get("tokenizer.ggml.normalizer.strip_accents", bool, lowercase)
        self._executor.normalizer = tokenizers.normalizers.BertNormalizer(
            strip_accents=strip_accents, lowercase=lowercase
        )
        self._executor.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()

    def _known(self, text: str, *roles: str) -> int:
        for token in (*map(self.special_id, roles), self.ids.get(text)):
            if token is not None:
                return token
        raise self.fault(f"the vocabulary has no {text} token")

    def encode(self, text: str) -> list[int]:
        return encode_with(self._executor, text)

    def piece(self, token: int) -> bytes:
        return self.texts[token].replace(_WORD_START, " ").encode()
