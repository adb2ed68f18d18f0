"""Byte-level BPE, which GGUF calls `gpt2`: text is split into words, and each word's bytes are merged by rank."""

import tokenizers
from tokenizers import pre_tokenizers

from gguf_io import GGUFFile
from gguf_io.pretokenizers import PRE_TOKENIZERS
from syclama.tokenizer.vocabulary import Vocabulary, encode_with

# Token texts spell a visible byte as its Latin-1 character, and the others, in order, as the characters from U+0100.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = sorted(set(range(0x100)) - set(_VISIBLE_BYTES))
_BYTE_OF_CHARACTER = {chr(byte): bytes([byte]) for byte in _VISIBLE_BYTES} | {
    chr(0x100 + rank): bytes([byte]) for rank, byte in enumerate(_OTHER_BYTES)
}


class ByteLevelVocabulary(Vocabulary):
    def __init__(self, file: GGUFFile) -> None:
        super().__init__(file)
        name = file.require("tokenizer.ggml.pre", str)
        if name not in PRE_TOKENIZERS:
            raise self.fault(f"the pre-tokenizer {name!r} is not supported; these are: {', '.join(PRE_TOKENIZERS)}")
        pre = PRE_TOKENIZERS[name]
        self.add_bos = file.get("tokenizer.ggml.add_bos_token", bool, pre.add_bos)

        model = tokenizers.models.BPE(self.ids, self._merges(), ignore_merges=pre.ignore_merges)
        splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in pre.patterns]
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        # The two engines share the model, and differ only in the normalizer.
        self._executor = tokenizers.Tokenizer(model)
        self._exact_engine = tokenizers.Tokenizer(model)
        for executor in (self._executor, self._exact_engine):
            executor.pre_tokenizer = pre_tokenizers.Sequence([*splits, spelling])
        if file.get("tokenizer.ggml.normalizer.nfc", bool, pre.nfc):
            self._executor.normalizer = tokenizers.normalizers.NFC()

    def encode(self, text: str) -> list[int]:
        return encode_with(self._executor, text)

    def encode_exactly(self, text: str) -> list[int]:
        return encode_with(self._exact_engine, text)

    def piece(self, token: int) -> bytes:
        return b"".join(_BYTE_OF_CHARACTER.get(char) or char.encode() for char in self.texts[token])

    def _merges(self) -> list[tuple[str, str]]:
        # Checked here because the library panics on some merges that it cannot resolve.
        ids, pairs = self.ids, []
        for merge in self.array("merges", str):
            left, _, right = merge.partition(" ")
            if left not in ids or right not in ids or left + right not in ids:
                raise self.fault(f"the merge {merge[:80]!r} names a token that is not in the vocabulary")
            pairs.append((left, right))
        return pairs
