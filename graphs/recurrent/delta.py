"""The gated delta rule (Gated DeltaNet), with its short convolution: a linear attention whose memory does not grow.

Each value head has a state S, a [key size][value size] matrix. With `x` as the outer product, each token does

    S = decay * S + key x beta * (value - decay * key . S)
    out = query . S

Mamba-2's scan is a simpler case, with nothing subtracted from the value. Its C, B and x are the queries, keys and
values here.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from graphs.rows import Rows
from sycl_backend import Argument, Buffer, CommandGraph, Kernel, Place, Pointer, ceil_div, constants, read_cl

HEAD_STEP = 16  # Head sizes must be multiples of this.
MAX_KEY_SIZE = 256  # Up to this key size, a state fits a GPU's registers.
_SUB_GROUPS = 4  # A work-group of convolve_gpu.cl or delta_gpu.cl has this many.


@dataclass(frozen=True)
class DeltaShape:
    """The sizes of one recurrent layer.

    Attributes:
        taps: The width of the convolution.
        adjacent: Value heads that share a key head are neighbours. Otherwise they take the key heads in turn.
        mamba: The layer is Mamba-2.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    adjacent: bool = False
    mamba: bool = False

    @property
    def values(self) -> int:
        """The width of a token's values, and so of its result."""
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """The width of a token's input: its queries, its keys and its values."""
        return 2 * self.key_heads * self.key_size + self.values

    @property
    def state_bytes(self) -> int:
        """The bytes of one sequence's state: the convolution's last inputs, and the heads' matrices, in f32."""
        return 4 * ((self.taps - 1) * self.channels + self.values * self.key_size)

    @property
    def variant(self) -> str:
        """The name under which the tuner checks this shape's fast GPU kernels."""
        rule = "Mamba-2 scan" if self.mamba else "delta rule"
        return f"{rule} with {self.key_heads}/{self.value_heads} heads of {self.key_size}/{self.value_size}"


class DeltaWeights(NamedTuple):
    """A recurrent layer's small weights, in f32.

    Attributes:
        taps: The convolution's weights, as [taps][channels].
        decays: For each value head, the logarithm of its decay in a time step of 1. Mamba calls it A.
        step_biases: For each value head, the bias of its time step, which is `softplus(alpha + bias)`.
        tap_biases: The convolution's bias for each channel. Only Mamba has it.
        skips: For each value head, how much of the value is added to the result. Only Mamba has it, as D.
    """

    taps: Place
    decays: Place
    step_biases: Place
    tap_biases: Place | None = None
    skips: Place | None = None


class StatePool:
    """One layer's recurrent states on the device, one in each slot. The caller allocates `buffers`.

    Attributes:
        journal: The inputs of the latest batch's first `n_journaled` rows. If a speculative draft is only partly
            accepted, the accepted rows are run again from here.
    """

    def __init__(self, shape: DeltaShape, n_slots: int, n_journaled: int = 0) -> None:
        self.shape = shape
        self.buffer = Buffer(n_slots * shape.state_bytes)
        self.journal = Rows.persistent(n_journaled, shape.channels + 2 * shape.value_heads)
        self.buffers = [self.buffer]
        if n_journaled:
            self.buffers.append(self.journal.place.buffer)

    @property
    def journal_inputs(self) -> tuple[Rows, Rows, Rows]:
        """The journal as the arguments `x`, `betas` and `alphas` of `delta_rule`."""
        shape = self.shape
        x, betas, alphas = self.journal.split_columns(shape.channels, shape.value_heads, shape.value_heads)
        return x, betas, alphas

    def slot(self, index: int) -> Pointer:
        return self.buffer.at(index * self.shape.state_bytes)


def _state_code(shape: DeltaShape) -> str:
    sizes = constants(
        KEY_HEADS=shape.key_heads,
        VALUE_HEADS=shape.value_heads,
        KEY=shape.key_size,
        VALUE=shape.value_size,
        TAPS=shape.taps,
        ADJACENT=shape.adjacent,
        MAMBA=shape.mamba,
    )
    return sizes + read_cl(__file__, "update") + read_cl(__file__, "state")


@cache
def _task_kernel(name: str, file: str, shape: DeltaShape) -> Kernel:
    return Kernel(name, _state_code(shape), read_cl(__file__, file))


@cache
def _gpu_kernels(shape: DeltaShape, lanes: int, has_large_registers: bool) -> tuple[Kernel, Kernel]:
    """Return a GPU's fast kernels for the convolution and for the recurrence."""
    # Overlapping the tokens of a run takes about four times the state's registers. With XMX, a thread can have 256.
    state_registers = 4 * shape.key_size // lanes
    is_large = has_large_registers and state_registers > 32
    run = 4 if state_registers <= (64 if is_large else 32) else 1
    common = constants(SUB_GROUPS=_SUB_GROUPS, RUN=run) + _state_code(shape)
    group_size = _SUB_GROUPS * lanes
    convolve = Kernel(
        "convolve_gpu", common, read_cl(__file__, "convolve"), read_cl(__file__, "convolve_gpu"), group_size=group_size
    )
    delta = Kernel("delta_gpu", common, read_cl(__file__, "delta_gpu"), group_size=group_size, large_registers=is_large)
    return convolve, delta


def delta_rule(
    graph: CommandGraph,
    pool: StatePool,
    updates: Place,
    n_updates: int,
    weights: DeltaWeights,
    x: Rows,
    betas: Rows,
    alphas: Rows,
    out: Rows | None = None,
) -> Rows:
    """Run the convolution and the recurrence over a batch, and return each token's result: [token][shape.values].

    Args:
        updates: A `StateUpdate` for each sequence, on the device: its rows, and the slots that it reads and writes.
        x: The inputs before the convolution, as [token][queries, keys, values].
        betas: The logit of beta, as [token][value head]. Mamba ignores it, and uses the time step as beta.
        alphas: The time step before its bias and softplus, as [token][value head].
    """
    assert betas.stride == alphas.stride
    shape = pool.shape
    # One token has no draft to roll back, and a run over the journal must not write it.
    writes_journal = x.count > 1 and x.place != pool.journal.place
    n_journaled = pool.journal.count if writes_journal else 0
    # A prepared row has the convolved channels, and then each value head's decay and beta.
    prepared = Rows.scratch(x.count, shape.channels + 2 * shape.value_heads)
    out = out or Rows.scratch(x.count, shape.values)
    states: dict[str, Argument] = {"slots": pool.buffer, "updates": updates}
    inputs: dict[str, Argument] = {"x": x.place, "x_stride": x.stride}
    convolution: dict[str, Argument] = {
        **states,
        **inputs,
        "betas": betas.place,
        "alphas": alphas.place,
        "rate_stride": betas.stride,
        "taps": weights.taps,
        "decays": weights.decays,
        "step_biases": weights.step_biases,
        "tap_biases": weights.tap_biases,
        "journal": pool.journal.place if n_journaled else None,
        "n_journaled": n_journaled,
        "prepared": prepared.place,
        "stride": prepared.stride,
    }
    recurrence: dict[str, Argument] = {
        **states,
        "prepared": prepared.place,
        "stride": prepared.stride,
        "skips": weights.skips,
        "out": out.place,
        "out_stride": out.stride,
    }
    n_heads = 2 * shape.key_heads + shape.value_heads
    n_column_tiles = n_updates * shape.values // 16

    hardware = graph.facts.hardware
    if hardware.family == "gpu" and graph.facts.allows(shape.variant):
        convolve, delta = _gpu_kernels(shape, hardware.lanes, hardware.xmx)
        graph.launch(
            convolve,
            ceil_div(x.count, _SUB_GROUPS) * n_heads,
            grain=1,
            independent=False,
            n_tokens=x.count,
            **convolution,
        )
        graph.launch(delta, n_column_tiles, grain=1, independent=False, **recurrence, **inputs)
        return out

    graph.launch(
        _task_kernel("convolve", "convolve", shape), x.count * n_heads, grain=16, independent=False, **convolution
    )
    n_vectors = n_updates * shape.channels // 16
    graph.launch(
        _task_kernel("save_conv_state", "convolve", shape), n_vectors, grain=256, independent=False, **states, **inputs
    )
    # The recurrence need not wait for save_conv_state, which writes another part of each slot.
    graph.launch(_task_kernel("delta", "delta", shape), n_column_tiles, grain=2, independent=True, **recurrence)
    return out
