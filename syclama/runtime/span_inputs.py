"""What a batch's spans give a model beyond their embeddings: M-RoPE's rows and columns, and deepstack's features.

Each device takes both from the batch itself, so neither travels from one device to the next.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graphs.rows import Rows
from sycl_backend import Buffer, CommandGraph, Device, HostStep
from syclama.layers.network import Network
from syclama.runtime.batch import Input
from syclama.runtime.prompt import EmbeddingSpan

_OFFSET_BYTES = 2 * 4  # A token has a row and a column, as int32.


def spans_of(batch: Sequence[Input]) -> Iterator[EmbeddingSpan]:
    """Yield the spans of all inputs, with their starts counted from the batch's first row."""
    first_row = 0
    for each in batch:
        for span in each.spans:
            yield span._replace(start=first_row + span.start)
        first_row += len(each.tokens)


class SpanInputs:
    """Brings those inputs to one device. A batch without spans never comes here."""

    def __init__(self, network: Network, n_ubatch: int) -> None:
        self._n_embd = network.n_embd
        self._spans: list[EmbeddingSpan] = []
        # For each row of a batch, this has its row and its column in its image, or zeros.
        self.grid_offsets = Buffer(_OFFSET_BYTES * n_ubatch) if network.uses_mrope else None
        self.buffers = [self.grid_offsets] if self.grid_offsets else []

    def start_batch(self, device: Device, batch: Sequence[Input], n_padded_rows: int) -> None:
        """Prepare for the graph of `batch`, which must be the next to run."""
        self._spans = list(spans_of(batch))
        if not self.grid_offsets:
            return
        offsets = np.zeros((n_padded_rows, 2), np.int32)
        for span in self._spans:
            if span.grid:
                indices = span.offset + np.arange(len(span.embeddings))
                offsets[span.start : span.end] = np.column_stack(np.divmod(indices, span.grid[1]))
        device.queue_write(self.grid_offsets, offsets)

    def deepstack_features(self, graph: CommandGraph, layer: int, n_rows: int) -> Rows:
        """Return what the spans add to the output of `layer`. The rows of all other tokens are zeros.

        The features are copied in only once the layer is done, into scratch memory that it has freed.
        """
        rows = Rows.scratch(n_rows, self._n_embd)
        columns = slice((1 + layer) * rows.width, (2 + layer) * rows.width)

        def run(device: Device, places: Any) -> None:
            features = np.zeros((rows.count, rows.stride), np.float32)
            for span in self._spans:
                features[span.start : span.end, : rows.width] = span.embeddings[:, columns]
            device.queue_write(places["rows"], features)

        graph.steps.append(HostStep("deepstack", run, {"rows": rows.place}))
        return rows
