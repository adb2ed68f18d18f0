"""The indexer of sparse attention, as in Qwen 4. It chooses the blocks of positions that each query attends to.

It has a few query heads and one key head. A block's key is the mean of its positions' keys, with a norm and the RoPE of
its first position. A block's score is the sum over the heads of relu(q . key). A query attends to its best blocks, and
to the block that is still open. Under tensor parallelism every rank runs the whole indexer, so all choose alike.
"""

from graphs.rope import Rope
from graphs.rowwise import LazyRows
from sycl_backend import Error
from syclama.layers.decoder import Decoder
from syclama.layers.network import IndexerShape
from syclama.layers.step import IndexerInputs, IndexerNorms, Step

_BLOCK_SIZES = (2, 4, 8, 16)


def read_indexer_shape(model: Decoder, layer: int, rope: Rope) -> IndexerShape | None:
    """Return the sizes of a layer's indexer, or None if the file gives the layer no compression ratio."""
    hparams = model.hparams
    key = "attention.compress_ratios"
    ratios = hparams.per_layer(key, layer + 1)
    block_size = hparams.size_or_zero(key) if ratios is None else ratios[layer]
    if not block_size:
        return None
    n_positions = hparams.size("attention.indexer.top_k")
    if block_size not in _BLOCK_SIZES or n_positions % block_size:
        raise model.weights.error(
            f"its indexer chooses {n_positions} positions in blocks of {block_size}; "
            f"supported are whole blocks of {', '.join(map(str, _BLOCK_SIZES))}"
        )
    if ratios and not {0, block_size}.issuperset(ratios):
        raise model.weights.error(f"{model.architecture}.{key} gives its layers blocks of different sizes")
    if model.weights.shard.period > 1:
        raise Error("-sm context would divide the blocks of this model's indexer among the ranks; use -sm tensor")
    n_heads = hparams.size("attention.indexer.head_count")
    head_dim = hparams.size("attention.indexer.key_length")
    return IndexerShape(n_heads, head_dim, rope.dims, block_size, n_positions // block_size)


class Indexer:
    """Declares an indexer's weights, and projects its queries and keys."""

    def __init__(self, model: Decoder, layer: int, shape: IndexerShape) -> None:
        outputs = {"indexer.q_proj": shape.n_heads * shape.head_dim, "indexer.k_proj": shape.head_dim}
        self._qk_proj = model.projection(layer, model.n_embd, **outputs)
        q_norm = model.norm(layer, "indexer.q_norm", shape.head_dim)
        k_norm = model.norm(layer, "indexer.k_norm", shape.head_dim)
        self._norms = model.indexer_norms[layer] = IndexerNorms(q_norm, k_norm)

    def __call__(self, step: Step, x: LazyRows) -> IndexerInputs:
        q, k = step.matmul(x, self._qk_proj)
        return IndexerInputs(q, k, self._norms)
