"""The device buffers through which a batch enters the model, and through which its results leave.

The `inputs` buffer holds int32 values. Each list is as long as the batch's padded count:

    the number of real rows
    the number of real output rows, which are those that need logits or a hidden state
    for each row, its token
    for each row, its position
    for each row, its own index if its embedding is given, or else -1
    for each output row, its index among all rows
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from graphs.rows import ROW_STEP, Rows
from graphs.sampling import MAX_CANDIDATES, PICK_TYPE, result_type
from sycl_backend import Buffer, Pointer, round_up
from syclama.layers.block_drafter import BlockDrafter
from syclama.layers.network import Network
from syclama.options import MAX_BATCH
from syclama.runtime.batch import BatchShape, Input
from syclama.runtime.hidden_pool import HiddenStatePool
from syclama.runtime.settings import ContextSettings
from syclama.runtime.span_inputs import SpanInputs

_MAX_LOGIT_ROWS = 32  # Logits are computed this many rows at a time, since a whole batch would take hundreds of MiB.
# Predicted tokens take turns in this many slots. That is enough for the drafts of a step, which one batch verifies.
N_TOKEN_SLOTS = MAX_BATCH
_N_COUNTS = 2
_INT_BYTES = 4


class InputList(IntEnum):
    """The lists in the `inputs` buffer, in their order."""

    TOKENS = 0
    POSITIONS = 1
    EMBEDDING_ROWS = 2
    OUTPUT_ROWS = 3


class BatchBuffers:
    """Plans those buffers for one device. A device that lacks the first or the last layer has smaller ones."""

    def __init__(self, network: Network, settings: ContextSettings) -> None:
        n_ubatch = settings.n_ubatch
        shard = network.weights.shard
        self.inputs = Buffer(_INT_BYTES * (_N_COUNTS + len(InputList) * n_ubatch))
        # Given embeddings arrive in `hidden`, and the last layer leaves the output rows there. Only a CPU that runs
        # nothing but jobs for a card has no use for it.
        needs_hidden = shard.runs_layer(0) or not shard.is_host
        self.hidden = Rows.persistent(n_ubatch if needs_hidden else 0, network.residual_width)
        # This is the same memory with rows of n_embd values, which are narrower than a residual of several streams.
        self.embeddings = Rows(self.hidden.place, self.hidden.count, network.n_embd, round_up(network.n_embd, ROW_STEP))
        has_output_layer = shard.gives_logits and network.n_logits
        self.max_logit_rows = min(_MAX_LOGIT_ROWS, n_ubatch)
        self.n_logit_rows = self.max_logit_rows if has_output_layer else 0
        self.logits = Rows.persistent(self.n_logit_rows, network.n_logits)
        self.span_inputs = SpanInputs(network, n_ubatch)
        self.all = [self.inputs, self.hidden.place.buffer, self.logits.place.buffer, *self.span_inputs.buffers]
        # The final hidden states leave through `hidden_out`.
        self.hidden_out = self.embeddings
        is_block_drafter = isinstance(network, BlockDrafter)
        if isinstance(network, BlockDrafter):
            self.target_hidden = Rows.persistent(n_ubatch, len(network.tapped_layers) * network.n_embd)
            self.all.append(self.target_hidden.place.buffer)
        elif network.target:  # A draft head takes and gives hidden states of its target model's width.
            self.target_hidden = Rows.persistent(n_ubatch, network.target.residual_width)
            self.hidden_out = self.target_hidden
            self.all.append(self.target_hidden.place.buffer)

        # A batch leaves the inputs of these layers side by side in `taps`, for a block drafter. Only rank 0 drafts.
        self.tapped_layers = () if shard.rank else settings.tapped_layers
        self._n_embd = network.n_embd
        if self.tapped_layers and shard.is_last:
            self.taps = Rows.persistent(n_ubatch, len(self.tapped_layers) * network.n_embd)
            self.all.append(self.taps.place.buffer)

        # Only the GPU kernels sample, and keep hidden states for a draft head. A CPU reads its results in place.
        is_gpu_family = network.weights.facts.hardware.family == "gpu"
        self.can_sample = is_gpu_family and network.generates and self.n_logit_rows > 0
        self.hidden_pool: HiddenStatePool | None = None
        if self.can_sample or is_block_drafter:  # A selector works on these on a CPU too.
            self.picks = Buffer(self.n_logit_rows * PICK_TYPE.itemsize)
            self.candidates = Buffer(self.n_logit_rows * result_type(MAX_CANDIDATES).itemsize)
            self.predicted_tokens = Buffer(_INT_BYTES * N_TOKEN_SLOTS)
            self.suppressed_tokens = Buffer(_INT_BYTES * len(network.suppressed_tokens))
            self.all += [self.picks, self.candidates, self.predicted_tokens, self.suppressed_tokens]
        if self.can_sample and network.target and not is_block_drafter:
            self.hidden_pool = HiddenStatePool(settings.n_sequences, n_ubatch, network.target.residual_width)
            self.all += self.hidden_pool.buffers

    def tap_columns(self, index: int, n_rows: int) -> Rows:
        """Return the part of `taps` that belongs to `tapped_layers[index]`."""
        return self.taps.part(0, n_rows).columns(index * self._n_embd, self._n_embd)

    @property
    def real_row_count(self) -> Pointer:
        return self.inputs.at(0)

    @property
    def real_output_count(self) -> Pointer:
        return self.inputs.at(_INT_BYTES)

    def input_list(self, which: InputList, n_padded_rows: int) -> Pointer:
        return self.inputs.at(_INT_BYTES * (_N_COUNTS + which * n_padded_rows))


def pack_inputs(batch: Sequence[Input], shape: BatchShape) -> np.ndarray:
    """Return the contents of the `inputs` buffer for a batch. Its padding is zeros."""
    tokens: list[int] = []
    positions: list[int] = []
    embedding_rows: list[int] = []
    logit_rows: list[int] = []
    hidden_only_rows: list[int] = []
    for each in batch:
        first_row = len(tokens)
        tokens.extend(each.tokens)
        positions.extend(each.positions)
        embedding_rows.extend([-1] * len(each.tokens))
        for span in each.spans:
            rows = range(first_row + span.start, first_row + span.end)
            embedding_rows[rows.start : rows.stop] = rows
        first_logit_row = len(tokens) - each.n_trailing - each.n_logits
        logit_rows.extend(range(first_logit_row, first_logit_row + each.n_logits))
        hidden_only_rows.extend(range(first_logit_row - each.n_hidden_only, first_logit_row))
    output_rows = logit_rows + hidden_only_rows
    padding = [0] * sum(shape.rows.fillers)
    output_padding = [0] * sum(shape.outputs.fillers)
    words = [len(tokens), len(output_rows)]
    words += tokens + padding
    words += positions + padding
    words += embedding_rows + padding
    words += output_rows + output_padding
    return np.array(words, np.int32)
