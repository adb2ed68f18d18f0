"""Qwen 4's n-gram embeddings, which its files call per-layer embeddings (PLE).

Each token's last few tokens are hashed to rows of a huge table, one row for each head. The rows give one value, and a
key for each residual stream. A stream takes more of the value the better it matches its key, and also takes a dilated
convolution of what it took.
"""

import numpy as np

from graphs.recurrent.ngram import CHANNEL_STEP, NgramShape
from graphs.rows import Rows
from syclama.layers.decoder import Decoder
from syclama.layers.hyper_connections import stream_norm
from syclama.layers.step import NgramWeights, Step
from syclama.weights.file_table import FileTable

# The kernels unroll their loops over these. The first two limits are llama.cpp's too.
_MAX_NGRAM_SIZE = 8
_MAX_HEADS = 64
_MAX_TAPS = 16
_MAX_TABLE_ROWS = (1 << 31) - 1


def ngram_layer(model: Decoder) -> int | None:
    """Return the index of the layer that has n-gram embeddings, if any does."""
    layers = model.weights.file.get(f"{model.architecture}.ple.layers", list, [])
    if not layers:
        return None
    if len(layers) > 1 or type(layers[0]) is not int or not 0 <= layers[0] < model.n_layers:
        raise model.weights.error(f"{model.architecture}.ple.layers should name one of the {model.n_layers} layers")
    return layers[0]


def _numbers(model: Decoder, key: str, count: int, lowest: int) -> tuple[int, ...]:
    key = f"{model.architecture}.ple.{key}"
    numbers = model.weights.file.require(key, list)
    if len(numbers) != count or not all(type(number) is int and number >= lowest for number in numbers):
        raise model.weights.error(f"{key} should hold {count} whole numbers of at least {lowest}")
    return tuple(numbers)


def _read_shape(model: Decoder) -> NgramShape:
    hparams = model.hparams
    ngram_size = hparams.size("ple.ngram_size")
    n_heads = (ngram_size - 1) * hparams.size("ple.heads_per_ngram")
    taps = hparams.size("ple.conv_kernel")
    if not 2 <= ngram_size <= _MAX_NGRAM_SIZE or n_heads > _MAX_HEADS or taps > _MAX_TAPS:
        raise model.weights.error(
            f"its n-gram embeddings have {ngram_size} tokens, {n_heads} heads and {taps} taps; supported are 2 to "
            f"{_MAX_NGRAM_SIZE} tokens, {_MAX_HEADS} heads and {_MAX_TAPS} taps"
        )
    if model.n_embd % CHANNEL_STEP:
        raise model.weights.error(
            f"its width is {model.n_embd}, and n-gram embeddings need a multiple of {CHANNEL_STEP}"
        )
    model.weights.file.require(f"{model.architecture}.ple.eos_token_id", int)
    eos_token = hparams.size_or_zero("ple.eos_token_id")
    return NgramShape(
        multipliers=_numbers(model, "layer_multipliers", ngram_size, lowest=0),
        head_sizes=_numbers(model, "head_vocab_sizes", n_heads, lowest=1),
        head_starts=_numbers(model, "head_offsets", n_heads, lowest=0),
        eos_token=eos_token,
        image_token=hparams.size_or_zero("ple.image_token_id") or eos_token,
        channels=model.residual_width,
        taps=taps,
    )


class NgramEmbedding:
    """The n-gram embeddings of one layer. Every rank computes all of them."""

    def __init__(self, model: Decoder, layer: int) -> None:
        weights = model.weights
        if not model.has_tensor(layer, "ssm_out"):
            raise weights.error(f"layer {layer} has n-gram embeddings, which only a recurrent layer may have")
        shape = _read_shape(model)
        table = FileTable(weights, "per_layer_token_embd", model.hparams.size("embedding_length_per_layer_input"))
        n_needed = max(start + size for start, size in zip(shape.head_starts, shape.head_sizes, strict=True))
        if n_needed > min(table.n_rows, _MAX_TABLE_ROWS):
            raise weights.error(
                f"its n-gram heads need {n_needed} rows; {table.tensor.name} has {table.n_rows}, and at most "
                f"{_MAX_TABLE_ROWS} can be used"
            )
        width = shape.n_heads * table.row_length
        self._key_value = model.projection(layer, width, ple_key=shape.channels, ple_value=model.n_embd)
        self._key_norm = stream_norm(model, f"blk.{layer}.ple_norm_key")
        self._query_norm = stream_norm(model, f"blk.{layer}.ple_norm_query")
        self._conv_norm = stream_norm(model, f"blk.{layer}.ple_norm_conv")
        taps = weights.vector(f"blk.{layer}.ple_conv1d.weight", shape.channels, shape.taps, transform=np.transpose)
        self._layer = layer
        model.ngrams[layer] = NgramWeights(shape, table, taps)
        self._weights = model.ngrams[layer]

    def __call__(self, step: Step, x: Rows) -> None:
        """Add the embeddings to the residual streams, [tokens, n_streams * n_embd], in place."""
        embeddings = step.ngram_embeddings(self._layer, self._weights)
        keys, value = step.matmul(embeddings, self._key_value)
        gated = step.stream_gate(keys, x, value, self._key_norm, self._query_norm)
        step.add(gated, onto=x)
        normalized = step.norm(gated, self._conv_norm, head_dim=value.width, out=gated)
        step.add(step.ngram_convolution(self._layer, self._weights, normalized), onto=x)
