"""The `chunked` path: oneDNN's graph over one chunk of keys at a time, in a workspace that the budget fixes."""

from collections.abc import Iterator

from graphs.attention.onednn_layout import OnednnTiling, bucket, proposal, tilings
from graphs.attention.onednn_run import record
from graphs.attention.spec import AttentionSpec, Proposal, Unsuitable
from sycl_backend import DeviceFacts, format_bytes

__all__ = ["propose", "record"]

_MOST_KEYS = {"cpu": 1024, "gpu": 8192}
_WORTHWHILE_KEYS = 256  # below this, merging and staging the queries cost more than splitting the rows would


def _candidates(spec: AttentionSpec, facts: DeviceFacts) -> Iterator[OnednnTiling]:
    keys = min(_MOST_KEYS[facts.hardware.kind], 1 << (bucket(spec.n_keys) - 1).bit_length())
    while keys > max(spec.keys_within(facts.hardware.max_flops_per_launch), _WORTHWHILE_KEYS):
        keys //= 2
    while keys > _WORTHWHILE_KEYS:
        yield next(tilings(spec, keys))
        keys //= 2
    while keys >= 32:
        yield from tilings(spec, keys)
        keys //= 2


def propose(spec: AttentionSpec, facts: DeviceFacts, budget: int) -> Proposal:
    for tiling in _candidates(spec, facts):
        if (offer := proposal(spec, facts, tiling)).workspace_bytes <= budget:
            return offer
    needed = format_bytes(offer.workspace_bytes)
    raise Unsuitable(f"its smallest chunk needs {needed}, over the budget of {format_bytes(budget)}")
