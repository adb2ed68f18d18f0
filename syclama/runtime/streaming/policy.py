"""What the user has asked of streaming, and which cards then stream."""

import os
from dataclasses import dataclass

from sycl_backend import Error
from syclama.layers.network import Network
from syclama.options import PlacementOptions
from syclama.weights.streamed import streamed_weights

_MIN_BATCH_VARIABLE = "GGML_OP_OFFLOAD_MIN_BATCH"


def _min_batch_from_environment() -> int | None:
    text = os.environ.get(_MIN_BATCH_VARIABLE, "").strip()
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise Error(f"{_MIN_BATCH_VARIABLE} is {text[:20]!r}, and must be a number of tokens")
    return max(int(text), 1)


@dataclass(frozen=True)
class StreamingPolicy:
    """This is `--no-op-offload` and `--op-offload-min-batch`."""

    is_allowed: bool = True
    forced_min_batch: int | None = None

    @classmethod
    def from_options(cls, options: PlacementOptions) -> "StreamingPolicy":
        if options.op_offload:
            return cls(True, options.op_offload_min_batch or _min_batch_from_environment())
        if options.op_offload_min_batch:
            raise Error("--no-op-offload and --op-offload-min-batch cannot be combined; leave one out")
        return cls(is_allowed=False)

    def apply(self, network: Network) -> None:
        """Tell each card of a model which of its host's weights it streams."""
        host = network.host
        if not host or not self.is_allowed:
            return
        for card in (*network.earlier_cards, network):
            # A CPU that stands in for a card multiplies no faster than its host does.
            if card.weights.facts.hardware.kind == "gpu" or self.forced_min_batch:
                card.streamed = streamed_weights(card.weights, host.weights, self.forced_min_batch)
        host.is_streamed_from = any(card.streamed for card in network.per_device)
