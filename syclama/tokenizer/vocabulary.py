"""What every kind of vocabulary has: token texts, token types and special ids."""

from abc import ABC, abstractmethod
from typing import Any

from gguf_io import GGUFFile
from gguf_io.layout import TokenType
from sycl_backend.errors import Error

# Files name one end token at most, so llama.cpp knows the others by their text.
_END_TEXTS = (
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<｜end▁of▁sentence｜>",
    "[EOS]",
    "[EOT]",
    "_<EOT>",
)
# Code models also stop where padding, another repository or another file would begin.
_END_KEYS_AND_FALLBACK_TEXTS = {
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}


class Vocabulary(ABC):
    add_bos: bool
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
        self.end_ids = self._find_end_ids()
        for token in self.end_ids:
            if self.types[token] == TokenType.USER_DEFINED or self.texts[token] in _END_TEXTS:
                self.types[token] = TokenType.CONTROL

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The tokens of plain text, in which control and user-defined tokens are not looked for."""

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

    def _find_end_ids(self) -> frozenset[int]:
        found = [self.eos_id, *map(self.ids.get, _END_TEXTS)]
        for role, texts in _END_KEYS_AND_FALLBACK_TEXTS.items():
            fallback = next((self.ids[text] for text in texts if text in self.ids), None)
            found.append(self.special_id(role, fallback))
        return frozenset(token for token in found if token is not None)
