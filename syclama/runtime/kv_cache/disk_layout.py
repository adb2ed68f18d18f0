"""How a sequence's cache is divided into the entries of a prompt cache folder.

Each page of a sequence is a `Node`, which is named by a hash of all tokens up to its end. So prompts that begin alike
share their entries. The node's own entry has what every longer prefix needs: the rows of the layers without a window.
What only some lengths need is in further entries that hang on the node, one for each `Part`: a sliding window's rows,
the FP16 rows of a quantized cache's exact ends, and a recurrent state at the node's end.

Within an entry the tensors follow each other by layer, so it does not matter which device had which layer.
"""

import hashlib
from collections.abc import Hashable, Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from sycl_backend import ceil_div
from syclama.runtime.kv_cache.device_store import DeviceKVStore
from syclama.runtime.prefix_folder import KEY_BYTES
from syclama.runtime.states import PAGE_SIZE, IndexedState, LayerState, PagedState, SavedTensor


def hashed_key(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:KEY_BYTES]


class Node(NamedTuple):
    """One page of a sequence. Only a sequence's last page may have fewer than `PAGE_SIZE` tokens."""

    key: bytes
    parent: bytes  # This is the key of the page before it, or the model's for the first.
    number: int
    label: bytes  # These are the prefix cache's keys for its tokens, as little-endian int64.

    @classmethod
    def of(cls, parent: bytes, number: int, keys: np.ndarray) -> "Node":
        label = keys.astype("<i8").tobytes()
        return cls(hashed_key(parent + label), parent, number, label)

    @property
    def n_tokens(self) -> int:
        return len(self.label) // 8

    @property
    def end(self) -> int:
        return self.number * PAGE_SIZE + self.n_tokens


def full_nodes(root: bytes, keys: np.ndarray, known: Sequence[Node] = ()) -> Iterator[Node]:
    """Yield the nodes of the full pages of `keys` that follow the `known` ones."""
    parent = known[-1].key if known else root
    for number in range(len(known), len(keys) // PAGE_SIZE):
        node = Node.of(parent, number, keys[number * PAGE_SIZE :][:PAGE_SIZE])
        parent = node.key
        yield node


def _split(data: np.ndarray, tensors: Sequence[SavedTensor]) -> list[np.ndarray] | None:
    """Cut an entry into its tensors. Return None if it has another size than they have."""
    ends = np.cumsum([0, *(prod(tensor.shape) for tensor in tensors)])
    if ends[-1] != len(data):
        return None
    return [data[start:end].reshape(each.shape) for each, start, end in zip(tensors, ends, ends[1:], strict=False)]


def _by_layer(pair: tuple[LayerState, SavedTensor]) -> tuple[int, str]:
    return pair[1].layer, pair[1].name


class PagePart:
    """The rows of one page in all layers that have the same window: in the cache's types, or else in FP16."""

    def __init__(self, states: Sequence[PagedState], is_exact: bool, owner: bytes, n_behind: int) -> None:
        """`owner` tells a draft head's parts from the model's. A head has `n_behind` fewer rows than tokens."""
        self.states = states
        self.is_exact = is_exact
        self._n_behind = n_behind
        window = states[0].window if states else None
        self.is_needed_whole = not is_exact and not window  # Every longer prefix needs such a page too.
        shapes = [tensor[:3] for _, tensor in self._tensors(PAGE_SIZE)]
        self.tag = owner + repr((window, is_exact, shapes)).encode()
        self._is_in_node = self.is_needed_whole and not owner

    def key(self, node: Node) -> bytes:
        return node.key if self._is_in_node else hashed_key(self.tag + node.key)

    def _tensors(self, n_rows: int) -> list[tuple[PagedState, SavedTensor]]:
        pairs = [(state, tensor) for state in self.states for tensor in state.page_tensors(n_rows, self.is_exact)]
        return sorted(pairs, key=_by_layer)

    def _n_rows(self, node: Node) -> int:
        return PAGE_SIZE if node.n_tokens == PAGE_SIZE else node.n_tokens - self._n_behind

    def pages(self, length: int) -> Sequence[int]:
        """Return the numbers of the pages that a sequence of `length` tokens needs in order to go on."""
        length -= self._n_behind
        if self.is_needed_whole:
            return range(ceil_div(length, PAGE_SIZE))
        return self.states[0].needed_pages(length, self.is_exact)

    def is_on_device(self, seq_id: Hashable, node: Node) -> bool:
        n_rows = self._n_rows(node)
        return n_rows > 0 and all(state.has_page(seq_id, node.number, n_rows, self.is_exact) for state in self.states)

    def read(self, seq_id: Hashable, node: Node) -> list[np.ndarray]:
        return [state.read_page(seq_id, node.number, tensor) for state, tensor in self._tensors(self._n_rows(node))]

    def write(self, seq_id: Hashable, node: Node, data: np.ndarray) -> bool:
        """Restore what `read` returned, and say whether it had the right size."""
        pairs = self._tensors(self._n_rows(node))
        arrays = _split(data, [tensor for _, tensor in pairs])
        if arrays is None:
            return False
        for (state, tensor), array in zip(pairs, arrays, strict=True):
            state.write_page(seq_id, node.number, tensor, array)
        return True


class StatePart:
    """What is valid at one length only: recurrent states, and an indexer's open block."""

    def __init__(self, states: Sequence[LayerState]) -> None:
        self._states = states
        self._tag = b"state" + repr([tensor[:3] for _, tensor in self._tensors(1)]).encode()

    def key(self, node: Node) -> bytes:
        return hashed_key(self._tag + node.key)

    def _tensors(self, length: int) -> list[tuple[LayerState, SavedTensor]]:
        pairs = [(state, tensor) for state in self._states for tensor in state.unpaged_tensors(length)]
        return sorted(pairs, key=_by_layer)

    def read(self, seq_id: Hashable, node: Node) -> list[np.ndarray]:
        return [state.read_tensor(seq_id, tensor) for state, tensor in self._tensors(node.end)]

    def write(self, seq_id: Hashable, node: Node, data: np.ndarray) -> bool:
        """Restore what `read` returned, and say whether it had the right size."""
        pairs = self._tensors(node.end)
        arrays = _split(data, [tensor for _, tensor in pairs])
        if arrays is None:
            return False
        for (state, tensor), array in zip(pairs, arrays, strict=True):
            state.write_tensor(seq_id, tensor, array)
        return True


Part = PagePart | StatePart


def page_parts(store: DeviceKVStore, owner: bytes = b"", n_behind: int = 0) -> list[PagePart]:
    """Return a store's parts in the order in which they must be restored. The model's first is its nodes' own."""
    by_window: dict[int | None, list[PagedState]] = {} if owner else {None: []}
    for state in store.states:
        if isinstance(state, PagedState) and state.page_tensors(PAGE_SIZE, is_exact=False):
            by_window.setdefault(state.window, []).append(state)
    parts = [PagePart(states, False, owner, n_behind) for states in by_window.values()]
    for states in by_window.values():
        if quantized := [state for state in states if state.exact_page_bytes]:
            parts.append(PagePart(quantized, True, owner, n_behind))
    return parts


def state_part(store: DeviceKVStore) -> StatePart | None:
    states = [state for state in store.states if isinstance(state, IndexedState) or not isinstance(state, PagedState)]
    return StatePart(states) if states else None
