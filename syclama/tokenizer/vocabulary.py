"""What every kind of vocabulary has: token texts, token types and special ids."""

from abc import ABC, abstractmethod
from typing import Any

from gguf_io import GGUFFile
from gguf_io.layout import TokenType
from sycl_backend.errors import Error
from syclama.tokenizer import roles

_LONG_TEXT = 1 << 15  # characters


def encode_with(executor: Any, text: str) -> list[int]:
    """`tokenizers` lets other threads run only while it encodes a batch, which costs a short text more."""
    return (executor.encode_batch_fast([text])[0] if len(text) > _LONG_TEXT else executor.encode(text)).ids


class Vocabulary(ABC):
    add_bos: bool
    add_eos = False
    """To a text that is embedded, unless the file says otherwise."""
    adds_space = False
    """Whether `encode` puts a space before the text."""

    def __init__(self, file: GGUFFile, default_bos: int | None = None, default_eos: int | None = None) -> None:
        self.file = file
        self.texts: list[str] = self.array("tokens", str)
        self.ids = dict(zip(self.texts, range(len(self.texts)), strict=True))
        has_types = "tokenizer.ggml.token_type" in file.metadata
        self.types = self.per_token("token_type", int) if has_types else [TokenType.NORMAL] * len(self.texts)
        self.bos_id = self.special_id("bos", default_bos)
        self.eos_id = self.special_id("eos", default_eos)
        self.end_ids = roles.end_ids(self.ids, self.special_id, self.eos_id)
        roles.correct_types(self.ids, self.types, self.end_ids)

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The tokens of plain text, in which control and user-defined tokens are not looked for."""

    def encode_exactly(self, text: str) -> list[int]:
        """Tokens whose pieces are the text's own bytes, with no space added and nothing normalized.

        A vocabulary that cannot spell every text, such as WordPiece, gives the nearest that it has.
        """
        return self.encode(text)

    @abstractmethod
    def piece(self, token: int) -> bytes:
        """The bytes that a normal or byte token stands for, which need not be whole characters."""

    def fault(self, fault: str) -> Error:
        return Error(f"{self.file.path}: {fault}")

    def array(self, name: str, kind: type) -> list[Any]:
        values = self.file.require(f"tokenizer.ggml.{name}", list)
        if not values or type(values[0]) is not kind:
            raise self.fault(f"key tokenizer.ggml.{name} should be an array of at least one {kind.__name__}")
        return values

    def per_token(self, name: str, kind: type) -> list[Any]:
        values = self.array(name, kind)
        if len(values) != len(self.texts):
            raise self.fault(f"key tokenizer.ggml.{name} has {len(values)} entries for {len(self.texts)} tokens")
        return values

    def special_id(self, role: str, default: int | None = None) -> int | None:
        key = f"tokenizer.ggml.{role}_token_id"
        token = self.file.get(key, int, default)
        # Converters write "no such token" as -1, signed or not.
        if token is None or token in (-1, 2**32 - 1):
            return None
        if not 0 <= token < len(self.texts):
            raise self.fault(f"key {key} is {token}, and there are {len(self.texts)} tokens")
        return token
