"""The base class of all vocabularies. It reads the tokens' texts, their types and the special ids from a GGUF file."""

from abc import ABC, abstractmethod
from typing import Any

from gguf_io import GGUFFile
from gguf_io.layout import TokenType
from sycl_backend.errors import Error
from syclama.tokenizer import special_tokens

_LONG_TEXT_CHARACTERS = 1 << 15
# Converters write "no such token" as -1, signed or not.
_NO_TOKEN = (-1, 2**32 - 1)


def encode_with(tokenizer: Any, text: str) -> list[int]:
    """Encode text with a tokenizer of Hugging Face's `tokenizers` library."""
    # The library releases the GIL only while it encodes a batch, but for a short text a batch is slower.
    if len(text) > _LONG_TEXT_CHARACTERS:
        return tokenizer.encode_batch_fast([text])[0].ids
    return tokenizer.encode(text).ids


class Vocabulary(ABC):
    """One tokenization algorithm, for plain text. The `Tokenizer` around it cuts special tokens out of a text first."""

    add_bos: bool
    add_eos = False
    """Whether every text ends in EOS, as BERT's do. A file may also ask for that in embeddings alone."""
    adds_space = False
    """Whether `encode` puts a space before the text."""

    def __init__(self, file: GGUFFile, default_bos: int | None = None, default_eos: int | None = None) -> None:
        self.file = file
        self.texts: list[str] = self.read_array("tokens", str)
        self.ids = dict(zip(self.texts, range(len(self.texts)), strict=True))
        has_types = "tokenizer.ggml.token_type" in file.metadata
        self.types = self.read_per_token("token_type", int) if has_types else [TokenType.NORMAL] * len(self.texts)
        self.bos_id = self.special_id("bos", default_bos)
        self.eos_id = self.special_id("eos", default_eos)
        self.end_ids = special_tokens.find_end_ids(self.ids, self.special_id, self.eos_id)
        special_tokens.correct_types(self.ids, self.types, self.end_ids)

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Tokenize plain text, without looking for control or user-defined tokens in it."""

    def encode_exactly(self, text: str) -> list[int]:
        """Return tokens that spell exactly the text's bytes, with no space added and nothing normalized.

        A vocabulary that cannot spell every text, such as WordPiece, gives the nearest that it has.
        """
        return self.encode(text)

    @abstractmethod
    def piece(self, token: int) -> bytes:
        """Return the bytes that a normal or byte token stands for. They need not be whole characters."""

    def error(self, message: str) -> Error:
        """Return an error that names the model's file."""
        return Error(f"{self.file.path}: {message}")

    def read_array(self, name: str, item_type: type) -> list[Any]:
        """Read the array `tokenizer.ggml.<name>`."""
        values = self.file.require(f"tokenizer.ggml.{name}", list)
        if not values or type(values[0]) is not item_type:
            raise self.error(f"key tokenizer.ggml.{name} should be an array of at least one {item_type.__name__}")
        return values

    def read_per_token(self, name: str, item_type: type) -> list[Any]:
        """Read an array that must have one entry for each token."""
        values = self.read_array(name, item_type)
        if len(values) != len(self.texts):
            raise self.error(f"key tokenizer.ggml.{name} has {len(values)} entries for {len(self.texts)} tokens")
        return values

    def special_id(self, role: str, default: int | None = None) -> int | None:
        """Return the token that the file names for a role, such as "bos" or "fim_pre"."""
        key = f"tokenizer.ggml.{role}_token_id"
        token = self.file.get(key, int, default)
        if token is None or token in _NO_TOKEN:
            return None
        if not 0 <= token < len(self.texts):
            raise self.error(f"key {key} is {token}, and there are {len(self.texts)} tokens")
        return token
