"""Every option that Python and the commands share, as frozen dataclasses.

A keyword of `syclama.LLM` and a command's flag set the same field. The field's declaration gives its default, its
check, its flags and its help, and the commands' parsers are built from those.
"""

from syclama.options.base import Option, Options
from syclama.options.checks import AUTO_GPU_LAYERS, LONGEST_CONTEXT, FilePath, UpTo
from syclama.options.context import (
    DEFAULT_KV_EXACT,
    DEFAULT_N_CTX,
    DEFAULT_N_UBATCH,
    INT8_PREFILL_MODES,
    LARGEST_DEFAULT_N_UBATCH,
    LARGEST_STREAMED_N_UBATCH,
    MAX_BATCH,
    ContextOptions,
)
from syclama.options.generation import AnswerOptions, GenerationOptions, SamplingOptions
from syclama.options.llm import DEFAULT_N_PARALLEL, DraftOptions, ImageOptions, LLMOptions, LoadOptions
from syclama.options.model import ModelOptions
from syclama.options.placement import MAX_RANKS, PlacementOptions

__all__ = [
    "AUTO_GPU_LAYERS",
    "DEFAULT_KV_EXACT",
    "DEFAULT_N_CTX",
    "DEFAULT_N_PARALLEL",
    "DEFAULT_N_UBATCH",
    "INT8_PREFILL_MODES",
    "LARGEST_DEFAULT_N_UBATCH",
    "LARGEST_STREAMED_N_UBATCH",
    "LONGEST_CONTEXT",
    "MAX_BATCH",
    "MAX_RANKS",
    "AnswerOptions",
    "ContextOptions",
    "DraftOptions",
    "FilePath",
    "GenerationOptions",
    "ImageOptions",
    "LLMOptions",
    "LoadOptions",
    "ModelOptions",
    "Option",
    "Options",
    "PlacementOptions",
    "SamplingOptions",
    "UpTo",
]
