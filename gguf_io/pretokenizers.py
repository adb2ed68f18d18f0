"""Defines the pre-tokenizer that each value of `tokenizer.ggml.pre` stands for.

A pre-tokenizer splits text into pieces with regular expressions before BPE merges the bytes of each piece. The
converter recognizes a checkpoint's pre-tokenizer by comparing patterns, so they are spelled as publishers spell them.
"""

import re
from typing import NamedTuple

GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
EACH_DIGIT = r"\p{N}"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_THREE_DIGITS = r"\p{N}{1,3}"


def _words(numbers: str, marks: bool = False) -> str:
    """Return Llama 3's pattern, with `numbers` as its rule for digits. With `marks`, combining marks are letters."""
    letters = r"\p{L}\p{M}" if marks else r"\p{L}"
    letter = f"[{letters}]" if marks else letters
    return rf"{_CONTRACTION}|{_WORD_LEAD}{letter}+|{numbers}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(numbers: str, ending: str = "") -> str:
    """Return GPT-4o's pattern, in which a word also ends where lower case turns to upper. `ending` may follow it."""
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_WORD_LEAD}{upper}*{lower}+{ending}|{_WORD_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{numbers}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DEEPSEEK3 = (
    _THREE_DIGITS,
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"""
    "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
_LINE_BREAK = "[\r\n]"
_EAST_ASIAN = "[一-龥ࠀ-一가-\ud7ff]+"
# DeepSeek's pattern spells out the letters that have case, but leaves out these ranges of hexadecimal code points.
# `_CASED` is the same set, written as a difference.
_UNLISTED = "560-588 10C7-10FF 1C80-1C88 2D00-2D2D A790-A7FA AB30-AB68 10570-105BC 16E40-16E7F 1D400-1DF1E"
_UNLISTED_RANGES = re.sub(r"(\w+) ?", r"\\x{\1}", _UNLISTED)
_CASED = r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^" + _UNLISTED_RANGES + "]]+"
_DEEPSEEK_SIGNS = r"\s?[!-/:-~！-／：-～‘-‟　-。]+"


def _without_han(pattern: str) -> str:
    """Turn GPT-4o's pattern into Kimi's, whose words have no Han characters and whose punctuation takes no "/"."""
    return pattern.replace(r"\p{Lo}\p{M}]", r"\p{Lo}\p{M}&&[^\p{Han}]]").replace(r"[\r\n/]*", r"[\r\n]*")


class PreTokenizer(NamedTuple):
    """The patterns of one pre-tokenizer, and the settings that its name implies."""

    patterns: tuple[str, ...]
    """Each splits the pieces that the one before it left. Merges never cross the final pieces."""
    ignore_merges: bool = False
    """A piece that is in the vocabulary is one token, whatever the merges would make of it."""
    add_bos: bool = False
    """This is the default for a file without `tokenizer.ggml.add_bos_token`."""
    nfc: bool = False
    """This is the default for a file without `tokenizer.ggml.normalizer.nfc`."""


PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((GPT2_WORDS,)),
    "deepseek-coder": PreTokenizer((_LINE_BREAK, r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, EACH_DIGIT)),
    "deepseek-llm": PreTokenizer((_LINE_BREAK, _CASED, _DEEPSEEK_SIGNS, r"\s+$", _EAST_ASIAN, r"\p{N}+")),
    "deepseek-v3": PreTokenizer(_DEEPSEEK3),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2_WORDS.removesuffix(r"|\s+"), r"\p{N}+", "[0-9][0-9][0-9]")),
    "kimi-k2": PreTokenizer((r"\p{Han}+|" + _without_han(_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?")),)),
    "gpt-4o": PreTokenizer((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "llama-bpe": PreTokenizer((_words(_THREE_DIGITS),), ignore_merges=True, add_bos=True),
    "glm4": PreTokenizer((_words(_THREE_DIGITS),), ignore_merges=True),
    "dbrx": PreTokenizer((_words(_THREE_DIGITS),)),
    "qwen2": PreTokenizer((_words(EACH_DIGIT),), nfc=True),
    "qwen35": PreTokenizer((_words(EACH_DIGIT, marks=True),), nfc=True),
    "smollm": PreTokenizer((EACH_DIGIT, GPT2_WORDS)),
    "tekken": PreTokenizer((_cased_words(EACH_DIGIT),), ignore_merges=True, add_bos=True),
}
# These are aliases of the pre-tokenizers above. The converter writes the first name that fits, so they come last.
_OTHER_NAMES = {
    "dbrx": ("chatglm-bpe", "smaug-bpe"),
    "glm4": ("glm5",),
    "gpt-2": ("gigachat", "phi-2"),
    "gpt-4o": ("kanana2", "llama4"),
    "llama-bpe": ("falcon3", "llama-v3", "llama3"),
    "qwen2": ("deepseek-r1-qwen",),
    "smollm": ("refact", "starcoder"),
    "tekken": ("pixtral",),
}
PRE_TOKENIZERS |= {other: PRE_TOKENIZERS[name] for name, others in _OTHER_NAMES.items() for other in others}
# These split words as another does, and normalize differently.
PRE_TOKENIZERS["command-r"] = PRE_TOKENIZERS["smollm"]._replace(nfc=True)
PRE_TOKENIZERS["megrez"] = PRE_TOKENIZERS["qwen2"]._replace(nfc=False)
PRE_TOKENIZERS["stablelm2"] = PRE_TOKENIZERS["qwen2"]._replace(nfc=False)
