"""Lets Hugging Face models use syclama's attention and quantized cache. Importing this registers the name "syclama".

    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="syclama")
    model.generate(**inputs, cache=PagedCache(4096, "q8_0", "q8_0"))

`transformers` calls three hooks. `_make_mask` checks that the model's mask is causal, and keeps only its padding and
its window. `_CacheLayer.update` gets a step's new K and V, and tags K with the layer. `_attend` finds the layer by that
tag, stores K and V without their padding, and attends.

Tensors from the model are [batch, heads, tokens, head_dim]. What `__all__` lists is public API.
"""

from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from sycl_backend import Error
from syclama.checks import whole_number
from syclama.kv import KVCache, attention

try:
    import torch
    from transformers import AttentionInterface, AttentionMaskInterface, Cache
    from transformers.cache_utils import CacheLayerMixin
except ImportError as error:
    raise ImportError(f'{error}; pip install ".[torch]" in the clone of syclama') from error

__all__ = ["PagedCache"]

_PAGE_SIZE = 64
# A model's mask is checked for this many pairs of a query and a key at a time.
_PAIRS_AT_ONCE = 1 << 22


class PagedCache(Cache):
    """A cache with room for `capacity` tokens in each row of a batch. The other arguments are `syclama.KVCache`'s."""

    def __init__(
        self,
        capacity: int = 4096,
        type_k: str = "f16",
        type_v: str = "f16",
        rotate: bool = True,
        device: Any = None,
        kv_exact: int = 0,
    ) -> None:
        capacity = whole_number("capacity", capacity, 1)
        make_layer = partial(
            _CacheLayer, capacity, type_k=type_k, type_v=type_v, rotate=rotate, device=device, kv_exact=kv_exact
        )
        super().__init__(layer_class_to_replicate=make_layer)

    @property
    def nbytes(self) -> int:
        """The device memory that the cache's pages take."""
        return sum(layer.cache.nbytes for layer in self.layers if layer.cache)


class _CacheLayer(CacheLayerMixin):
    """One layer's `KVCache`, in which each row of the batch is a sequence.

    An `is_token` argument is a boolean tensor of shape [batch, tokens] that is False for padding, or None if there is
    no padding.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, capacity: int, **cache_options: Any) -> None:
        super().__init__()
        self._capacity = capacity
        self._cache_options = cache_options
        self._new_seq_ids = count()
        self.reset()

    def reset(self) -> None:
        self.cache: KVCache | None = None
        self._seq_ids: list[int] = []
        self._padded_length = 0
        self._has_unstored_step = False

    def lazy_initialization(self, key_states: Any, value_states: Any) -> None:
        """Do nothing. `store` creates the cache, because only then is the window known."""

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Pass the new K and V on. The attention stores them, because only it knows which tokens are padding."""
        if self._has_unstored_step:
            raise Error('a PagedCache needs a model with attn_implementation="syclama", and no step that failed')
        self._padded_length += key_states.shape[2]
        self._has_unstored_step = True
        tagged_keys = key_states.view_as(key_states)
        tagged_keys.syclama_layer = self
        return tagged_keys, value_states

    def store(self, keys: Any, values: Any, is_token: Any, window: int | None) -> KVCache:
        """Append the step's K and V. Layers that share this one's K and V call this too, and then it adds nothing."""
        if self.cache is None:
            n_rows, n_kv_heads, _, head_dim = keys.shape
            # A beam needs a page of its own before it can let go of the one that it shares.
            capacity = n_rows * (self._capacity + 2 * _PAGE_SIZE)
            options = dict(self._cache_options)
            if not options["device"]:
                options["device"] = "cpu" if keys.is_cpu else None
            self.cache = KVCache(n_kv_heads, head_dim, capacity, head_dim_v=values.shape[3], window=window, **options)
            self._seq_ids = [next(self._new_seq_ids) for _ in range(n_rows)]
        if self._has_unstored_step:
            self.cache.append(_unpad(keys, is_token), _unpad(values, is_token), self.token_counts(keys, is_token))
            self._has_unstored_step = False
        return self.cache

    def token_counts(self, states: Any, is_token: Any) -> dict[int, int]:
        """Map each row's sequence id to its number of tokens in `states`, not counting padding."""
        n_rows, _, n_tokens, _ = states.shape
        if n_rows != len(self._seq_ids):
            raise Error(f"the cache holds a batch of {len(self._seq_ids)}, and this one has {n_rows} rows")
        counts = [n_tokens] * n_rows if is_token is None else is_token.sum(1).tolist()
        return dict(zip(self._seq_ids, counts, strict=True))

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._padded_length + query_length, 0

    def get_seq_length(self) -> int:
        return self._padded_length

    def get_max_length(self) -> int:
        return self._capacity

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the last tokens of every row. `transformers` passes their number as a negative one."""
        n_removed = whole_number("the number of tokens to crop, negated,", -tokens_to_remove, 0, self._padded_length)
        if self.cache:
            for seq_id in self._seq_ids:
                self.cache.truncate(max(self.cache.length(seq_id) - n_removed, 0), seq_id)
        self._padded_length -= n_removed

    def reorder_cache(self, beam_idx: Any) -> None:
        """Make row i a copy of the old row beam_idx[i], for beam search. The copies share their pages."""
        if not self.cache:
            return
        old_seq_ids = self._seq_ids
        self._seq_ids = [next(self._new_seq_ids) for _ in range(len(beam_idx))]
        for old_row, seq_id in zip(beam_idx.tolist(), self._seq_ids, strict=True):
            self.cache.fork(old_seq_ids[old_row], seq_id)
        for seq_id in old_seq_ids:
            self.cache.free(seq_id)


def _unpad(states: Any, is_token: Any) -> Any:
    """Turn [batch, heads, tokens, head_dim] into [all rows' tokens, heads, head_dim], without the padding."""
    states = states.transpose(1, 2)
    return states.flatten(0, 1) if is_token is None else states[is_token]


@dataclass(frozen=True)
class _Mask:
    """All that our attention needs to know of a mask. No whole table of queries by keys is ever made."""

    is_token: Any
    """A tensor of shape [batch, keys] that is False for padding, or None if there is no padding."""
    window: int | None

    def __getitem__(self, queries: Any) -> "_Mask":
        """Some models slice a mask down to their newest queries, which changes nothing here."""
        return self


def _make_mask(
    batch_size: int, q_length: int, kv_length: int, q_offset: int = 0, kv_offset: int = 0, **options: Any
) -> _Mask:
    """Check that the model's `mask_function` is causal, with or without a window, and return the padding."""
    window = options.get("local_size")
    device = options.get("device")
    rows = torch.arange(batch_size, device=device)[:, None, None]
    keys = kv_offset + torch.arange(kv_length, device=device)
    all_queries = q_offset + torch.arange(q_length, device=device)[:, None]
    queries_at_once = max(_PAIRS_AT_ONCE // (batch_size * kv_length), 1)
    for queries in all_queries.split(queries_at_once):
        expected = keys <= queries
        if window:
            expected &= keys > queries - window
        if options.get("use_vmap") or (options["mask_function"](rows, 0, queries, keys) != expected).any():
            raise Error("syclama's attention is causal, with or without a window, and this model wants another mask")

    is_token = options.get("attention_mask")
    if is_token is None or is_token.all():
        return _Mask(None, window)
    if window and any(_window_spans_padding(row, window) for row in is_token):
        raise Error("with a sliding window, syclama's attention takes no padding between tokens; pad on the left")
    return _Mask(is_token, window)


def _window_spans_padding(is_token: Any, window: int) -> bool:
    """Return whether padding between a row's tokens matters. It counts toward transformers' window, but not ours."""
    positions = is_token.nonzero()[:, 0]
    if len(positions) == 0:
        return False
    extent = int(positions[-1] - positions[0]) + 1
    return extent > len(positions) and extent > window


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> tuple[Any, None]:
    """Return the output, [batch, tokens, heads, head_dim], and no attention weights."""
    if not isinstance(attention_mask, _Mask) or options.get("dropout"):
        raise Error("syclama's attention is causal, and takes a mask of padding alone and no dropout")
    layer = getattr(key, "syclama_layer", None)
    if layer is None:
        # The model has another cache, or none, so `key` holds all keys. They go into a temporary cache.
        layer = _CacheLayer(key.shape[2], type_k="f32", type_v="f32", device=None)
        layer.update(key, value)

    key_is_token = None
    query_is_token = None
    if attention_mask.is_token is not None:
        key_is_token = attention_mask.is_token[:, -key.shape[2] :]
        query_is_token = attention_mask.is_token[:, -query.shape[2] :]
    cache = layer.store(key, value, key_is_token, attention_mask.window)
    score_options: dict[str, Any] = {
        "scale": options.get("scaling"),
        "softcap": options.get("softcap"),
        "sinks": options.get("s_aux"),
    }
    output = attention(_unpad(query, query_is_token), cache, layer.token_counts(query, query_is_token), **score_options)
    output = output.to(query.dtype)

    if query_is_token is None:
        return output.unflatten(0, (len(query), -1)), None
    padded_output = output.new_zeros(*query_is_token.shape, *output.shape[1:])
    return padded_output.index_put_((query_is_token,), output), None


AttentionInterface.register("syclama", _attend)
AttentionMaskInterface.register("syclama", _make_mask)
