"""Byte-level BPE, which GGUF calls `gpt2`. Regular expressions split a text into words, and each word's bytes merge."""

import tokenizers
from tokenizers import pre_tokenizers

from gguf_io import GGUFFile
from gguf_io.pretokenizers import PRE_TOKENIZERS
from syclama.tokenizer.vocabulary import Vocabulary, encode_with

# A token's text spells a visible byte as its Latin-1 character. The other bytes take the characters from U+0100 on.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = sorted(set(range(0x100)) - set(_VISIBLE_BYTES))
_BYTE_OF_CHARACTER = {chr(byte): bytes([byte]) for byte in _VISIBLE_BYTES}
_BYTE_OF_CHARACTER |= {chr(0x100 + index): bytes([byte]) for index, byte in enumerate(_OTHER_BYTES)}


class ByteLevelVocabulary(Vocabulary):
    """Runs the file's merges in Hugging Face's `tokenizers`, after the pre-tokenizer that the file names."""

    def __init__(self, file: GGUFFile) -> None:
        super().__init__(file)
        name = file.require("tokenizer.ggml.pre", str)
        if name not in PRE_TOKENIZERS:
            raise self.error(f"the pre-tokenizer {name!r} is not supported; these are: {', '.join(PRE_TOKENIZERS)}")
        pre_tokenizer = PRE_TOKENIZERS[name]
        self.add_bos = file.get("tokenizer.ggml.add_bos_token", bool, pre_tokenizer.add_bos)

        model = tokenizers.models.BPE(self.ids, self._read_merges(), ignore_merges=pre_tokenizer.ignore_merges)
        splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        # The two tokenizers share the model. Only the first may have a normalizer.
        self._tokenizer = tokenizers.Tokenizer(model)
        self._exact_tokenizer = tokenizers.Tokenizer(model)
        for tokenizer in (self._tokenizer, self._exact_tokenizer):
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        if file.get("tokenizer.ggml.normalizer.nfc", bool, pre_tokenizer.nfc):
            self._tokenizer.normalizer = tokenizers.normalizers.NFC()

    def encode(self, text: str) -> list[int]:
        return encode_with(self._tokenizer, text)

    def encode_exactly(self, text: str) -> list[int]:
        return encode_with(self._exact_tokenizer, text)

    def piece(self, token: int) -> bytes:
        return b"".join(_BYTE_OF_CHARACTER.get(character) or character.encode() for character in self.texts[token])

    def _read_merges(self) -> list[tuple[str, str]]:
        ids = self.ids
        pairs = []
        for merge in self.read_array("merges", str):
            left, _, right = merge.partition(" ")
            # We check this here because the library panics on some merges that it cannot resolve.
            if left not in ids or right not in ids or left + right not in ids:
                raise self.error(f"the merge {merge[:80]!r} names a token that is not in the vocabulary")
            pairs.append((left, right))
        return pairs
