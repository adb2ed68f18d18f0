"""What each value of `tokenizer.ggml.pre` means. The converter recognizes them, and the tokenizer runs them."""

from typing import NamedTuple

GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
EACH_DIGIT = r"\p{N}"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_THREE_DIGITS = r"\p{N}{1,3}"


def _words(numbers: str, marks: bool = False) -> str:
    """With `marks`, combining marks count as letters."""
    letters, letter = (r"\p{L}\p{M}", r"[\p{L}\p{M}]") if marks else (r"\p{L}", r"\p{L}")
    return rf"{_CONTRACTION}|{_WORD_LEAD}{letter}+|{numbers}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(numbers: str, ending: str = "") -> str:
    """Words also end where lower case turns to upper."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_WORD_LEAD}{upper}*{lower}+{ending}|{_WORD_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{numbers}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each splits the pieces that the one before it left. Merges never cross the final pieces."""
    whole_words: bool = False
    """A piece that is in the vocabulary is one token, whatever the merges would make of it."""
    add_bos: bool = False
    """What a file without `tokenizer.ggml.add_bos_token` gets."""


PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((GPT2_WORDS,)),
    "gpt-4o": PreTokenizer((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "llama-bpe": PreTokenizer((_words(_THREE_DIGITS),), whole_words=True, add_bos=True),
    "qwen2": PreTokenizer((_words(EACH_DIGIT),)),
    "qwen35": PreTokenizer((_words(EACH_DIGIT, marks=True),)),
    "smollm": PreTokenizer((EACH_DIGIT, GPT2_WORDS)),
    "tekken": PreTokenizer((_cased_words(EACH_DIGIT),), whole_words=True, add_bos=True),
}
# Other names that files use for the same ones. The converter writes the first name that fits, so these come last.
PRE_TOKENIZERS |= {
    "deepseek-r1-qwen": PRE_TOKENIZERS["qwen2"],
    "llama-v3": PRE_TOKENIZERS["llama-bpe"],
    "llama3": PRE_TOKENIZERS["llama-bpe"],
}
