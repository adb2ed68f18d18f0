"""Converts Qwen 4's n-gram embeddings, which checkpoints and GGUF files call per-layer embeddings (PLE).

A checkpoint holds their table in hundreds of parts, perhaps as FP8 with one scale, and the constants of their hash as
tensors. A GGUF file has one tensor for the table, and keys for the constants.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, count, islice, takewhile
from math import isqrt
from typing import Any

import numpy as np

from gguf_io.conversion.converter import ModelConverter, TensorRule, copy_rule, plus_one
from gguf_io.errors import FileError

# These tensors become keys, so no rule uses them.
CONSTANT_SOURCES = r".*\.ple\.ple_embedding\.(layer_multipliers|ngram_heads_offsets|ngram_heads_vocab_sizes)"
_MAX_HEADS = 64  # llama.cpp has this limit too.
_DEFAULT_SEED = 1234


class _Config:
    """The settings of the layer that has n-gram embeddings, with the defaults of `transformers`."""

    def __init__(self, converter: ModelConverter) -> None:
        config = converter.config
        numbers = config.get("ple_layer_ids", list, [])
        # A GGUF file has keys for one hash and a name for one table.
        if len(numbers) != 1 or type(numbers[0]) is not int or not 1 <= numbers[0] <= converter.n_layers:
            raise config.error(f"ple_layer_ids should name one layer, from 1 to {converter.n_layers}")
        self.layer = numbers[0] - 1
        self.prefix = f"model.layers.{self.layer}.ple."
        self.ngram_size = config.positive_int("ngram_size", 3)
        self.heads_per_ngram = config.positive_int("heads_per_ngram", 8)
        self.taps = config.positive_int("ple_conv_kernel_size", 4)
        self.width = config.positive_int("ple_embed_dim", converter.hidden_size)
        self.n_heads = (self.ngram_size - 1) * self.heads_per_ngram
        if not 0 < self.n_heads <= _MAX_HEADS or self.width % self.n_heads:
            raise config.error(
                f"there are {self.n_heads} n-gram heads, and 1 to {_MAX_HEADS} are needed that divide {self.width}"
            )
        self.row_length = self.width // self.n_heads

        primes = filter(_is_prime, count(config.positive_int("ngram_vocab_size_base", 20_000_000)))
        sizes = list(islice(primes, self.n_heads))
        multipliers = _multipliers(config.get("seed", int, _DEFAULT_SEED), self.ngram_size, converter.n_vocab)
        self.multipliers = self._constant(converter, "layer_multipliers", multipliers)
        self.head_sizes = self._constant(converter, "ngram_heads_vocab_sizes", sizes)
        self.head_starts = self._constant(converter, "ngram_heads_offsets", list(accumulate(sizes[:-1], initial=0)))

    def _constant(self, converter: ModelConverter, name: str, implied: list[int]) -> np.ndarray:
        """Return uint64 constants of the hash. The checkpoint's own win over those that config.json has `implied`."""
        source = converter.source_tensors.get(f"{self.prefix}ple_embedding.{name}")
        if not source:
            return np.array(implied, np.uint64)
        if source.dtype != "I64" or source.shape != (len(implied),) or (source.load() < 0).any():
            raise FileError(f"{source.path}: {source.name} should hold {len(implied)} positive 64-bit integers")
        return source.load().astype(np.uint64)


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, isqrt(number) + 1))


def _multipliers(seed: int, n_multipliers: int, n_vocab: int) -> list[int]:
    """Draw odd numbers from SplitMix64, small enough that no product with a token overflows an int64."""
    n_choices = max(1, (2**63 - 1) // n_vocab // 2)
    multipliers = []
    for step in range(2, n_multipliers + 2):
        bits = (seed + step * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = (bits ^ bits >> shift) * factor % 2**64
        multipliers.append(2 * (bits % n_choices) + 1)
    return multipliers


def hyperparameters(converter: ModelConverter, is_linear: Sequence[bool]) -> dict[str, Any]:
    """Return the GGUF keys."""
    config = converter.config
    if not config.get("ple_layer_ids", list, []):
        return {}
    ple = _Config(converter)
    if not is_linear[ple.layer]:
        raise config.error("ple_layer_ids should name a layer of linear_attention")
    keys: dict[str, Any] = {
        "ple.layers": [ple.layer],
        "ple.ngram_size": ple.ngram_size,
        "ple.heads_per_ngram": ple.heads_per_ngram,
        "ple.conv_kernel": ple.taps,
        "ple.eos_token_id": _eos_token(converter),
        "ple.layer_multipliers": ple.multipliers,
        "ple.head_offsets": ple.head_starts,
        "ple.head_vocab_sizes": ple.head_sizes,
        "embedding_length_per_layer_input": ple.row_length,
    }
    if image_token := config.non_negative_int("image_token_id"):
        keys["ple.image_token_id"] = image_token
    return keys


def _eos_token(converter: ModelConverter) -> int:
    """Return the token that ends an n-gram. Of several, `transformers` takes the first."""
    token = converter.config.values.get("eos_token_id")
    if isinstance(token, list) and token:
        token = token[0]
    if type(token) is not int or not 0 <= token < converter.n_vocab:
        raise converter.config.error("eos_token_id should name a token, since n-gram embeddings end at it")
    return token


def tensors(converter: ModelConverter, n_streams: int) -> Iterator[TensorRule]:
    """Yield the rules of the layer's tensors and of the table, with their full names."""
    if not converter.config.get("ple_layer_ids", list, []):
        return
    ple = _Config(converter)
    name = f"blk.{ple.layer}.ple_"
    channels = n_streams * converter.hidden_size
    yield copy_rule(f"{name}key.weight", f"{ple.prefix}key_proj.weight", (channels, ple.width))
    yield copy_rule(f"{name}value.weight", f"{ple.prefix}value_proj.weight", (converter.hidden_size, ple.width))
    for norm in ("norm_key", "norm_query", "norm_conv"):
        yield copy_rule(f"{name}{norm}.weight", f"{ple.prefix}{norm}.weight", (channels,), plus_one)
    convolution = {f"{ple.prefix}conv1d.weight": (channels, 1, ple.taps)}
    yield TensorRule(f"{name}conv1d.weight", (channels, ple.taps), convolution, np.asarray, "f32")
    yield from _table(converter, ple)


def _table(converter: ModelConverter, ple: _Config) -> Iterator[TensorRule]:
    module = f"{ple.prefix}ple_embedding.ngram_embedding"
    shapes = converter.source_shapes
    n_needed = int((ple.head_starts + ple.head_sizes).max())
    numbered = (f"{module}.shard_{index}.weight" for index in count())
    names = list(takewhile(shapes.__contains__, numbered)) or [f"{module}.weight"]
    # A checkpoint pads the table, so it alone says how many rows each part has.
    parts = {name: ((shapes.get(name) or (n_needed,))[0], ple.row_length) for name in names}
    n_rows = sum(shape[0] for shape in parts.values())
    if n_rows < n_needed:
        raise converter.config.error(
            f"the n-gram table needs {n_needed} rows, and has {n_rows}; is {module}.shard_{len(names)}.weight missing?"
        )
    yield TensorRule("per_layer_token_embd.weight", (n_rows, ple.row_length), parts, np.asarray, is_stack=True)
    scale = f"{module}.weight_scale"
    if scale in shapes:
        # It may have any number of dimensions, but only one value.
        yield TensorRule("per_layer_token_embd.scale", (1,), {scale: (1,) * len(shapes[scale])}, np.asarray)
