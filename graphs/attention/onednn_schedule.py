"""Divides a batch into calls of oneDNN's attention: chunks of each sequence's keys, and blocks of its queries.

The items of a schedule are hashable, and equal items need the same launches. So the launches that were built for one
batch can serve the next.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphs.attention.onednn_layout import OnednnTiling, padded_length
from graphs.attention.spec import AttentionSpec
from graphs.cache import Segment


class QueryBlock(NamedTuple):
    """Neighbouring queries of one sequence, which one call takes."""

    tokens: range
    """Their indices in the batch."""
    first_query: int
    """The index of the first among its sequence's queries."""
    accumulate: bool
    """An earlier chunk has left a result for them, which the new one must be merged with."""


class KeyChunk(NamedTuple):
    """Neighbouring keys of one sequence, and the blocks of queries that see any of them."""

    sequence: int
    n_queries: int
    """The number of the sequence's queries in the batch."""
    skipped: int
    """The chunk starts this many keys past the first key that the sequence sees."""
    padded_keys: int
    blocks: tuple[QueryBlock, ...]


class Epilogue(NamedTuple):
    """The work that follows all chunks."""

    without_keys: tuple[range, ...]
    """These tokens saw no chunk, as when all their keys are on other devices. Their results must still be cleared."""


def _sees_any(spec: AttentionSpec, segment: Segment, queries: range, keys: range) -> bool:
    """Say whether causality and the window let any of a sequence's `queries` see any of `keys`."""
    if spec.causal and keys[0] >= segment.causal_end(queries[-1]):
        return False
    window = spec.cache.window
    return window is None or keys[-1] >= segment.keys_up_to(segment.position + queries[0] - window)


def schedule(spec: AttentionSpec, tiling: OnednnTiling, segments: Sequence[Segment]) -> Iterator[KeyChunk | Epilogue]:
    """Yield each sequence's chunks in order, and then the epilogue. Blocks that are wholly masked are left out."""
    without_keys = []
    for sequence, segment in enumerate(segments):
        all_queries = range(segment.n_rows)
        query_blocks = [all_queries[first : first + tiling.queries] for first in all_queries[:: tiling.queries]]
        started: set[range] = set()
        for first_key in range(segment.first_key, segment.length, tiling.keys):
            keys = range(first_key, min(first_key + tiling.keys, segment.length))
            blocks = []
            for queries in query_blocks:
                if _sees_any(spec, segment, queries, keys):
                    blocks.append(QueryBlock(_tokens(segment, queries), queries.start, accumulate=queries in started))
                    started.add(queries)
            padded_keys = min(padded_length(len(keys)), tiling.keys)
            yield KeyChunk(sequence, segment.n_rows, first_key - segment.first_key, padded_keys, tuple(blocks))
        without_keys += [_tokens(segment, queries) for queries in query_blocks if queries not in started]
    yield Epilogue(tuple(without_keys))


def _tokens(segment: Segment, queries: range) -> range:
    """Turn indices among a sequence's queries into indices in the batch."""
    return range(segment.first_row + queries.start, segment.first_row + queries.stop)
