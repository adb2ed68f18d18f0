"""syclama's attention and quantized cache for Hugging Face models. Importing this registers the name "syclama".

    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="syclama")
    model.generate(**inputs, cache=PagedCache(4096, "q8_0", "q8_0"))

What `__all__` lists is public API.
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
_CHECKED_PAIRS = 1 << 22  # queries times keys of a mask that are compared at a time


class _Layer(CacheLayerMixin):
    """`update` only passes the new K and V on. The attention stores them, since only it knows what is padding."""

    is_sliding, is_croppable, supports_early_init = False, True, False

    def __init__(self, capacity: int, **options: Any) -> None:
        super().__init__()
        self._capacity, self._options, self._names = capacity, options, count()
        self.reset()

    def reset(self) -> None:
        self.cache: KVCache | None = None
        self.sequences: list[int] = []  # for each row of the batch
        self._length, self._unstored = 0, False  # the length counts padding

    def lazy_initialization(self, key_states: Any, value_states: Any) -> None:
        """The cache is made when the window is known."""

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if self._unstored:
            raise Error('a PagedCache needs a model with attn_implementation="syclama", and no step that failed')
        self._length, self._unstored = self._length + key_states.shape[2], True
        keys = key_states.view_as(key_states)
        keys.syclama_layer = self
        return keys, value_states

    def store(self, keys: Any, values: Any, real: Any, window: int | None) -> KVCache:
        """Layers that share this one's K and V call it too, and add nothing."""
        if self.cache is None:
            n_rows, n_heads, _, size = keys.shape
            # A beam needs a page of its own before it can let go of the one that it shares.
            capacity = n_rows * (self._capacity + 2 * _PAGE_SIZE)
            options: dict[str, Any] = self._options | {
                "device": self._options["device"] or ("cpu" if keys.is_cpu else None)
            }
            self.cache = KVCache(n_heads, size, capacity, head_dim_v=values.shape[3], window=window, **options)
            self.sequences = [next(self._names) for _ in range(n_rows)]
        if self._unstored:
            self.cache.append(_packed(keys, real), _packed(values, real), self.counts(keys, real))
            self._unstored = False
        return self.cache

    def counts(self, states: Any, real: Any) -> dict[int, int]:
        if len(states) != len(self.sequences):
            raise Error(f"the cache holds a batch of {len(self.sequences)}, and this one has {len(states)} rows")
        counts = [states.shape[2]] * len(states) if real is None else real.sum(1).tolist()
        return dict(zip(self.sequences, counts, strict=True))

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length + query_length, 0

    def get_seq_length(self) -> int:
        return self._length

    def get_max_length(self) -> int:
        return self._capacity

    def crop(self, tokens_to_remove: int) -> None:
        n_removed = whole_number("the number of tokens to crop, negated,", -tokens_to_remove, 0, self._length)
        for seq in self.sequences if self.cache else ():
            assert self.cache
            self.cache.truncate(max(self.cache.length(seq) - n_removed, 0), seq)
        self._length -= n_removed

    def reorder_cache(self, beam_idx: Any) -> None:
        if self.cache:
            old, self.sequences = self.sequences, [next(self._names) for _ in range(len(beam_idx))]
            for index, seq in zip(beam_idx.tolist(), self.sequences, strict=True):
                self.cache.fork(old[index], seq)
            for seq in old:
                self.cache.free(seq)


class PagedCache(Cache):
    """Room for `capacity` tokens in each row of a batch. The other arguments are those of `syclama.KVCache`."""

    def __init__(
        self,
        capacity: int = 4096,
        type_k: str = "f16",
        type_v: str = "f16",
        rotate: bool = True,
        device: Any = None,
        kv_exact: int = 0,
    ) -> None:
        options = {"type_k": type_k, "type_v": type_v, "rotate": rotate, "device": device, "kv_exact": kv_exact}
        super().__init__(layer_class_to_replicate=partial(_Layer, whole_number("capacity", capacity, 1), **options))

    @property
    def nbytes(self) -> int:
        """The device memory that its pages take."""
        return sum(layer.cache.nbytes for layer in self.layers if layer.cache)


def _packed(states: Any, real: Any) -> Any:
    """[batch, heads, tokens, size] as [tokens, heads, size], without the padding."""
    states = states.transpose(1, 2)
    return states.flatten(0, 1) if real is None else states[real]


@dataclass(frozen=True)
class _Mask:
    """All that our attention needs of a mask. No whole table of queries by keys is ever made."""

    real: Any  # [batch, keys]: which are not padding; None if all
    window: int | None

    def __getitem__(self, queries: Any) -> "_Mask":
        """Some models narrow a mask to their newest queries."""
        return self


def _mask(
    batch_size: int, q_length: int, kv_length: int, q_offset: int = 0, kv_offset: int = 0, **options: Any
) -> _Mask:
    window, place = options.get("local_size"), options.get("device")
    keys = kv_offset + torch.arange(kv_length, device=place)
    rows = torch.arange(batch_size, device=place)[:, None, None]
    all_queries = q_offset + torch.arange(q_length, device=place)[:, None]
    for queries in all_queries.split(max(_CHECKED_PAIRS // (batch_size * kv_length), 1)):
        usual = (keys <= queries) & (keys > queries - (window or 1 << 60))
        if options.get("use_vmap") or (options["mask_function"](rows, 0, queries, keys) != usual).any():
            raise Error("syclama's attention is causal, with or without a window, and this model wants another mask")
    padding = options.get("attention_mask")
    if padding is None or padding.all():
        return _Mask(None, window)
    if window and any(_window_spans_padding(real, window) for real in padding):
        raise Error("with a sliding window, syclama's attention takes no padding between tokens; pad on the left")
    return _Mask(padding, window)


def _window_spans_padding(real: Any, window: int) -> bool:
    """Whether padding between a row's tokens matters. It counts toward transformers' window, and we do not store it."""
    positions = real.nonzero()[:, 0]
    if not len(positions):
        return False
    extent = int(positions[-1] - positions[0]) + 1
    return extent > len(positions) and extent > window


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> tuple[Any, None]:
    if not isinstance(attention_mask, _Mask) or options.get("dropout"):
        raise Error("syclama's attention is causal, and takes a mask of padding alone and no dropout")
    real = attention_mask.real
    layer = getattr(key, "syclama_layer", None)
    if layer is None:  # another cache, or none, has handed over all keys
        layer = _Layer(key.shape[2], type_k="f32", type_v="f32", device=None)
        layer.update(key, value)
    new_keys, real = (None, None) if real is None else (real[:, -key.shape[2] :], real[:, -query.shape[2] :])
    cache = layer.store(key, value, new_keys, attention_mask.window)
    rules: dict[str, Any] = {
        "scale": options.get("scaling"),
        "softcap": options.get("softcap"),
        "sinks": options.get("s_aux"),
    }
    found = attention(_packed(query, real), cache, layer.counts(query, real), **rules).to(query.dtype)
    if real is None:
        return found.unflatten(0, (len(query), -1)), None
    return found.new_zeros(*real.shape, *found.shape[1:]).index_put_((real,), found), None


AttentionInterface.register("syclama", _attend)
AttentionMaskInterface.register("syclama", _mask)
