"""The gated delta rule, with the short convolution before it: a linear attention whose memory does not grow.

Mamba-2's scan is a simpler case of it, whose B, C and x are the keys, queries and values here.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from graphs.rows import Rows
from sycl_backend import Argument, Buffer, CommandGraph, Kernel, Place, Pointer, constants, read_cl

HEAD_STEP = 16  # head sizes are multiples of this
MAX_KEY_SIZE = 256  # for which a state fits a GPU's registers


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    adjacent: bool = False  # value heads that share a key head lie side by side
    mamba: bool = False

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.values

    @property
    def state_bytes(self) -> int:
        return 4 * ((self.taps - 1) * self.channels + self.values * self.key_size)

    @property
    def variant(self) -> str:
        """The name of its fast GPU kernel."""
        rule = "Mamba-2 scan" if self.mamba else "delta rule"
        return f"{rule} with {self.key_heads}/{self.value_heads} heads of {self.key_size}/{self.value_size}"


class DeltaWeights(NamedTuple):
    taps: Place  # [taps][channels]
    decays: Place  # for each value head: the logarithm of its decay in a step of 1
    step_biases: Place
    tap_biases: Place | None = None  # these two are Mamba's alone
    skips: Place | None = None


class StatePool:
    """One layer's states on the device: see state.cl."""

    def __init__(self, shape: DeltaShape, n_slots: int, n_journaled: int = 0) -> None:
        """Its journal has the inputs of a batch's first `n_journaled` rows, so that some of them can be run again."""
        self.shape, self.buffer = shape, Buffer(n_slots * shape.state_bytes)
        self.journal = Rows.persistent(n_journaled, shape.channels + 2 * shape.value_heads)
        self.buffers = [self.buffer] + [self.journal.place.buffer] * bool(n_journaled)

    @property
    def journal_inputs(self) -> tuple[Rows, Rows, Rows]:
        """The journal's `x`, `betas` and `alphas`."""
        columns, channels, heads = self.journal.columns, self.shape.channels, self.shape.value_heads
        return columns(0, channels), columns(channels, heads), columns(channels + heads, heads)

    def slot(self, index: int) -> Pointer:
        return self.buffer.at(index * self.shape.state_bytes)


@cache
def _kernel(name: str, file: str, shape: DeltaShape, group_size: int | None = None) -> Kernel:
    heads = constants(KEY_HEADS=shape.key_heads, VALUE_HEADS=shape.value_heads, KEY=shape.key_size)
    sizes = heads + constants(VALUE=shape.value_size, TAPS=shape.taps, ADJACENT=shape.adjacent, MAMBA=shape.mamba)
    return Kernel(name, sizes, read_cl(__file__, "state"), read_cl(__file__, file), group_size=group_size)


def delta_rule(
    graph: CommandGraph,
    pool: StatePool,
    moves: Place,
    n_moves: int,
    weights: DeltaWeights,
    x: Rows,
    betas: Rows,
    alphas: Rows,
    out: Rows | None = None,
) -> Rows:
    """Take the states through the rows of `x`, as `moves` says, and return what each token's query finds."""
    facts, shape = graph.facts, pool.shape
    assert betas.stride == alphas.stride
    state: dict[str, Argument] = {"slots": pool.buffer, "moves": moves}
    inputs: dict[str, Argument] = state | {"x": x.place, "x_stride": x.stride}
    rows = Rows.scratch(x.count, shape.channels + 2 * shape.value_heads)
    prepared: dict[str, Argument] = {"prepared": rows.place, "stride": rows.stride}
    rates: dict[str, Argument] = {"betas": betas.place, "alphas": alphas.place, "rate_stride": betas.stride}
    n_heads = 2 * shape.key_heads + shape.value_heads
    convolve, keep = (_kernel(name, "convolve", shape) for name in ("convolve", "save_conv_state"))
    own, n_journaled = weights._asdict(), pool.journal.count if x.count > 1 and x.place != pool.journal.place else 0
    skips, journal = (
        own.pop("skips"),
        {"journal": pool.journal.place if n_journaled else None, "n_journaled": n_journaled},
    )
    graph.launch(convolve, x.count * n_heads, 16, False, **inputs, **rates, **own, **journal, **prepared)
    graph.launch(keep, n_moves * shape.channels // 16, 256, False, **inputs)

    fast = facts.hardware.family == "gpu" and facts.allows(shape.variant)
    kernel = (
        _kernel("delta_gpu", "delta_gpu", shape, 4 * facts.hardware.lanes) if fast else _kernel("delta", "delta", shape)
    )
    out = out or Rows.scratch(x.count, shape.values)
    results: dict[str, Argument] = {"skips": skips, "out": out.place, "out_stride": out.stride}
    graph.launch(kernel, n_moves * shape.values // 16, 2, True, **state, **prepared, **results)
    return out
