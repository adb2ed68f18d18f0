"""WordPiece, which GGUF calls `bert`. Each word is spelled from its start with the longest tokens that fit."""

import string

import tokenizers

from gguf_io import GGUFFile
from gguf_io.layout import TokenType
from syclama.tokenizer.vocabulary import Vocabulary, encode_with

# GGUF marks the tokens that start a word, whereas BERT marks the tokens that continue one.
_GGUF_WORD_START = "▁"
_BERT_CONTINUATION = "##"


class WordPieceVocabulary(Vocabulary):
    """Rebuilds BERT's tokenizer in Hugging Face's `tokenizers`. [CLS] serves as BOS, and [SEP] as EOS."""

    add_bos = True
    add_eos = True
    adds_space = True

    def __init__(self, file: GGUFFile) -> None:
        super().__init__(file)
        self.bos_id = self._required_token("[CLS]", "bos", "cls")
        self.eos_id = self._required_token("[SEP]", "seperator", "eos")  # GGUF's key is misspelled like this.
        bert_ids = {
            _bert_spelling(text): token
            for token, text in enumerate(self.texts)
            if self.types[token] == TokenType.NORMAL
        }
        bert_ids["[UNK]"] = self._required_token("[UNK]", "unknown")
        self._tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(bert_ids, unk_token="[UNK]"))

        # Most published files do not say whether to lowercase. A tokenizer that does has no use for capital letters.
        has_capitals = all(letter in bert_ids for letter in string.ascii_uppercase)
        lowercase = file.get("tokenizer.ggml.normalizer.lowercase", bool, not has_capitals)
        strip_accents = file.get("tokenizer.ggml.normalizer.strip_accents", bool, lowercase)
        normalizer = tokenizers.normalizers.BertNormalizer(strip_accents=strip_accents, lowercase=lowercase)
        self._tokenizer.normalizer = normalizer
        self._tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()

    def _required_token(self, text: str, *roles: str) -> int:
        """Return the token that the file names for the first of `roles`, or else the token with this text."""
        candidates = [*map(self.special_id, roles), self.ids.get(text)]
        for token in candidates:
            if token is not None:
                return token
        raise self.error(f"the vocabulary has no {text} token, which a WordPiece tokenizer needs")

    def encode(self, text: str) -> list[int]:
        return encode_with(self._tokenizer, text)

    def piece(self, token: int) -> bytes:
        return self.texts[token].replace(_GGUF_WORD_START, " ").encode()


def _bert_spelling(text: str) -> str:
    if text.startswith(_GGUF_WORD_START):
        return text.removeprefix(_GGUF_WORD_START)
    return _BERT_CONTINUATION + text
