"""Turns text into tokens and back, with the vocabulary in a GGUF file. Each kind of vocabulary has its own module."""

from syclama.tokenizer.stream import TextStream
from syclama.tokenizer.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]
