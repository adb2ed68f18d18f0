"""Gives each operation on the card its inputs, and compares its results with the CPU's from the same inputs.

The inputs are random, and replace what the operation before has left. So no error carries over, no router sees other
logits than the CPU's does, and the limits do not depend on the outliers that some model's activations have.

Most operations treat each token alone. Their batches repeat a few distinct tokens, so the CPU computes only those,
once, and yet every row of every batch is compared. Attention and recurrent layers are computed in full on both sides.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from graphs.rows import PaddedCount, Rows
from graphs.rowwise import LazyRows, RowFunction
from graphs.tuning.errors import ROW_ALLOWANCE, nmse, worst_row_nmse
from sycl_backend import Buffer, Device
from syclama.layers.network import AttentionState, Network
from syclama.runtime.first_run.operations import Launched, Operation
from syclama.runtime.first_run.reference import FLOAT_BYTES, Inputs, Reference, floats_per_token, read_rows
from syclama.runtime.first_run.selection import count_wrong_rows, counts_around

# In a larger batch, only an operation that launches something new is compared.
MAX_FULLY_COMPARED_ROWS = 512
_N_DISTINCT_TOKENS = 19  # It is a prime, so that no tile's size is a multiple of it.
_CHUNK_FLOATS = 1 << 21

# These operations depend on the batch or on a state. Each has this limit on its normalized mean squared error (NMSE).
# Attention's leaves room for a key that the two devices round to neighbouring codes.
_NMSE_LIMITS = {"attention": 1e-3, "delta_rule": 1e-6, "get_rows": 1e-10, "output_rows": 1e-10}
_NMSE_LIMITS |= {"ngram_embeddings": 1e-10, "ngram_convolution": 1e-6}
_NMSE_LIMITS["convolve_block"] = 1e-10
_STATEFUL = {*_NMSE_LIMITS, "choose_blocks"}
_SCORE_DEVIATION = 1.5  # With this, several keys matter to each query, and a wrong position or mask shows.

# The others may be off by a few times what this much noise in their input changes on the CPU. That measure leaves out
# biases and the residual stream, beside which an error would look small, and it grows with the CPU's own rounding.
_NOISE_WITH_WEIGHTS = 0.015
_NOISE_WITHOUT_WEIGHTS = 0.0005
_ROW_LIMIT = 3
_VALUE_LIMIT = 1000
_NARROW_ROW = 32  # Errors average out less in a row of this few values, so its limit is doubled.
_F32_ROUNDING = 1e-12


@dataclass(eq=False)
class Mismatch(Exception):
    """An operation's results on the card differ from the CPU's, by `excess` times the limit."""

    name: str
    identity: Hashable
    launched: tuple[Launched, ...]
    excess: float


class _Expected(NamedTuple):
    """One result of an operation for the distinct tokens, and the squared errors that it may have."""

    values: np.ndarray  # This is [tokens, width].
    row_limits: np.ndarray  # The sum over a token's values may be this large.
    column_limits: np.ndarray  # One value's may be this large, in a token whose row limit is the mean one.

    @classmethod
    def of(cls, values: np.ndarray, change: np.ndarray) -> "_Expected":
        """`change` is what the noise in the input did to `values`."""
        squares = np.square(change, dtype=np.float64) + _F32_ROUNDING * np.square(values, dtype=np.float64) + 1e-30
        rows = np.maximum(squares.sum(1), squares.sum(1).mean())
        columns = np.maximum(squares.mean(0), squares.mean())
        return cls(values, _ROW_LIMIT * (1 + _NARROW_ROW / values.shape[1]) * rows, _VALUE_LIMIT * columns)

    def excess(self, found: np.ndarray, tokens: np.ndarray) -> float:
        """Return the largest error of `found`, which should be the rows `tokens`, as a share of its limit."""
        squares = np.square(found - self.values[tokens])
        row_limits = self.row_limits[tokens]
        of_rows = squares.sum(1) / row_limits
        of_values = (squares / self.column_limits.astype(np.float32)).max(1) * self.row_limits.min() / row_limits
        return float(np.maximum(of_rows, of_values).max())


class _Case(NamedTuple):
    """The inputs of an operation for the distinct tokens, and what it must make of them."""

    identity: Hashable  # The results are those of this operation, with its weights.
    inputs: list[np.ndarray]  # There is one for each buffer that it reads, in their order.
    results: list[_Expected]


def _chunks(n_tokens: int, token_floats: int) -> Iterator[range]:
    size = max(1, _CHUNK_FLOATS // token_floats)
    return (range(first, min(first + size, n_tokens)) for first in range(0, n_tokens, size))


def _columns(inputs: Inputs, rows: Rows) -> np.ndarray:
    """View the part of `inputs` that `rows` stands for, where each token has one row."""
    first = rows.place.offset // FLOAT_BYTES % rows.stride
    return inputs[rows.place.buffer][:, first : first + rows.width]


class Comparison:
    """Watches the operations of one context on `card`, and raises `Mismatch` at the first that is wrong."""

    def __init__(self, card: Device, network: Network, reference: Reference, seed: int) -> None:
        self._card = card
        self._network = network
        self._reference = reference
        self._random = np.random.default_rng(seed)
        self._cases: dict[Hashable, _Case] = {}
        self._compared: set[Hashable] = set()
        self._is_comparing = False
        self._batch_inputs: Inputs = {}
        self.n_comparisons = 0
        self.worst_excess = 0.0
        self.passed: set[Launched] = set()  # These were part of an operation that was right.

    def before(self, operation: Operation, inputs: list[Rows]) -> None:
        self._is_comparing = self._is_due(operation)
        if not self._is_comparing:
            return
        if operation.name in _STATEFUL:
            self._batch_inputs = self._random_inputs(operation, operation.n_tokens)
            if blocks := operation.arguments.get("blocks"):  # Both devices attend to what the card has chosen.
                self._batch_inputs[blocks.place.buffer] = read_rows(self._card, inputs[operation.inputs.index(blocks)])
            self._write(operation, inputs, list(self._batch_inputs.values()), shift=0)
            return
        if operation.kind not in self._cases:
            self._cases[operation.kind] = self._make_case(operation)
        # The tokens move on each time, so that what an earlier batch left in a buffer does not pass for the result.
        self._write(operation, inputs, self._cases[operation.kind].inputs, shift=self.n_comparisons)

    def after(self, operation: Operation, results: list[Rows]) -> None:
        if not self._is_comparing:
            return
        judge = self._judge_batch if operation.name in _STATEFUL else self._judge_tokens
        with np.errstate(all="ignore"):
            excess = float(np.nan_to_num(np.max(list(judge(operation, results))), nan=np.inf, posinf=np.inf))
        if excess > 1:
            raise Mismatch(operation.name, operation.identity, operation.launched, excess)
        self.note_pass(operation.launched, excess)

    def note_pass(self, launched: Iterable[Launched], excess: float) -> None:
        self.n_comparisons += 1
        self.worst_excess = max(self.worst_excess, excess)
        self.passed.update(launched)

    def _is_due(self, operation: Operation) -> bool:
        is_large = operation.n_tokens > MAX_FULLY_COMPARED_ROWS
        if operation.name in _STATEFUL:
            # The CPU's states must see every batch. A large one is the last of its sequence.
            launches = (operation.identity, operation.launched)
            is_due = not is_large or launches not in self._compared
            self._compared.add(launches)
            return is_due
        case = self._cases.get(operation.kind)
        if case and case.identity != operation.identity:
            return False
        launches = (operation.kind, operation.launched)
        is_due = (launches if is_large else (launches, operation.n_tokens)) not in self._compared
        self._compared |= {launches, (launches, operation.n_tokens)}
        return is_due

    def _random_inputs(self, operation: Operation, n_tokens: int) -> dict[Buffer, np.ndarray]:
        inputs = {}
        for rows in operation.inputs:
            if rows.place.buffer not in inputs:
                shape = (n_tokens, floats_per_token(rows, operation.n_tokens))
                inputs[rows.place.buffer] = self._random.standard_normal(shape, np.float32)
        x = operation.arguments.get("x")
        if isinstance(x, LazyRows) and x.function == RowFunction.RMS_NORM and x.other:
            # A few of a norm's weights may be huge. Their inputs are made small, as those of real activations are.
            weights = np.abs(self._reference.read_vector(x.other, x.x.width))
            typical = np.median(weights) or 1.0
            _columns(inputs, x.x)[:] *= typical / np.maximum(weights, typical)
        if operation.name == "attention":
            state = cast(AttentionState, self._network.states[operation.arguments["layer"]])
            score_deviation = state.scale * state.head_dim**0.5 if state.scale else 1.0
            _columns(inputs, operation.arguments["q"])[:] *= _SCORE_DEVIATION / score_deviation
        return inputs

    def _make_case(self, operation: Operation) -> _Case:
        """Have the CPU compute the distinct tokens, and in the same batch those tokens with some noise."""
        n_tokens = _N_DISTINCT_TOKENS
        inputs = self._random_inputs(operation, n_tokens)
        has_weights = not {"projection", "experts"}.isdisjoint(operation.arguments)
        x_buffer = operation.inputs[0].place.buffer
        noise = self._random_inputs(operation, n_tokens)[x_buffer]
        noise *= _NOISE_WITH_WEIGHTS if has_weights else _NOISE_WITHOUT_WEIGHTS
        both = {buffer: np.concatenate([values, values]) for buffer, values in inputs.items()}
        both[x_buffer][n_tokens:] += noise

        results = []
        for result in self._reference.compute(operation, both, 2 * n_tokens):
            values, with_noise = result.reshape(2, n_tokens, -1)
            change = with_noise - values
            onto = operation.arguments.get("onto")
            if onto and onto.place.buffer is x_buffer:  # The result is added to the noisy input itself.
                change -= _columns({x_buffer: noise}, onto)
            results.append(_Expected.of(values.copy(), change))
        return _Case(operation.identity, list(inputs.values()), results)

    def _write(self, operation: Operation, bound: list[Rows], inputs: list[np.ndarray], shift: int) -> None:
        """Fill the buffers that the operation reads. Token i gets row i + `shift` of `inputs`, which wrap around."""
        by_buffer = {rows.place.buffer: place for rows, place in zip(operation.inputs, bound, strict=True)}
        for rows, values in zip(by_buffer.values(), inputs, strict=True):
            token_bytes = values[0].nbytes
            start = rows.place.at(-(rows.place.offset % token_bytes))
            for chunk in _chunks(operation.n_tokens, values.shape[1]):
                self._card.write(start.at(chunk.start * token_bytes), values[(np.array(chunk) + shift) % len(values)])

    def _without_padding(self, count: int) -> int:
        return int(self._card.read(count.real_at, 1, np.int32)[0]) if isinstance(count, PaddedCount) else count

    def _judge_tokens(self, operation: Operation, results: list[Rows]) -> Iterator[float]:
        columns = self._reference.compared_columns(operation)
        for rows, expected in zip(results, self._cases[operation.kind].results, strict=True):
            rows_per_token = rows.count // operation.n_tokens
            for chunk in _chunks(self._without_padding(operation.n_tokens), rows_per_token * rows.stride):
                found = read_rows(self._card, rows.part(chunk.start * rows_per_token, len(chunk) * rows_per_token))
                tokens = (np.array(chunk) + self.n_comparisons) % _N_DISTINCT_TOKENS
                yield expected.excess(found.reshape(len(chunk), -1)[:, columns], tokens)

    def _judge_batch(self, operation: Operation, results: list[Rows]) -> Iterator[float]:
        if operation.name == "choose_blocks":
            yield self._judge_choice(operation, results)
            return
        if operation.name == "get_rows":
            expected = self._reference.look_up(**operation.arguments)
        else:
            n_tokens = self._without_padding(operation.n_tokens)
            (expected,) = self._reference.compute(operation, self._batch_inputs, n_tokens)
        self._batch_inputs = {}
        found = read_rows(self._card, results[0].part(0, len(expected)))
        limit = _NMSE_LIMITS[operation.name]
        yield nmse(found, expected) / limit
        yield worst_row_nmse(found, expected) / (ROW_ALLOWANCE * limit)

    def _judge_choice(self, operation: Operation, results: list[Rows]) -> float:
        """Have the CPU store the same keys. If the card has chosen blocks too, a single wrong row passes the limit."""
        counts = tuple(count for n_blocks in operation.arguments["counts"] for count in counts_around(n_blocks))
        on_cpu = replace(operation, arguments=operation.arguments | {"counts": counts})
        n_tokens = self._without_padding(operation.n_tokens)
        expected = self._reference.compute(on_cpu, self._batch_inputs, n_tokens)
        self._batch_inputs = {}
        if not results:
            return 0.0
        found = read_rows(self._card, results[0].part(0, n_tokens))
        return 2.0 * count_wrong_rows(*(table.view(np.int32) for table in (found, *expected)))
