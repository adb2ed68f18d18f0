"""What each value of `tokenizer.ggml.pre` means. The converter recognizes them, and the tokenizer runs them."""

from typing import NamedTuple

GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
EACH_DIGIT = r"\p{N}"


def _words_with_numbers(numbers: str) -> str:
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + numbers
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each splits the pieces that the one before it left. Merges never cross the final pieces."""
    whole_words: bool = False
    """A piece that is in the vocabulary is one token, whatever the merges would make of it."""
    add_bos: bool = False
    """What a file without `tokenizer.ggml.add_bos_token` gets."""


PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((GPT2_WORDS,)),
    "llama-bpe": PreTokenizer((_words_with_numbers(r"\p{N}{1,3}"),), whole_words=True, add_bos=True),
    "qwen2": PreTokenizer((_words_with_numbers(EACH_DIGIT),)),
    "smollm": PreTokenizer((EACH_DIGIT, GPT2_WORDS)),
}
