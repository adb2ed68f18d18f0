"""Text generation with continuous batching: the scheduler, the engine's step, and speculative decoding."""

from syclama.generation.loop import Loop
from syclama.generation.sequence import Sequence
from syclama.runtime.prompt import EmbeddingSpan, Prompt

__all__ = ["EmbeddingSpan", "Loop", "Prompt", "Sequence"]
