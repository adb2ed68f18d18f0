"""`EncoderRunner` allocates an image encoder's memory on a device, and turns tiles into embeddings there."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from sycl_backend import Device, Error, ExecutableGraph
from syclama.runtime.encoder.plan import EncoderPlan
from syclama.runtime.probes import passes_probes
from syclama.vision import Tile

_MAX_CACHED_GRAPHS = 16


class EncoderRunner:
    """Encodes one tile in each pass. A tile has hundreds of patches or more, which is a batch that fills a device."""

    def __init__(self, device: Device, plan: EncoderPlan) -> None:
        """Load the encoder's weights, unless they are loaded already, and allocate the plan's workspace."""
        self.device = device
        self.plan = plan
        weights = plan.encoder.weights
        purpose = f"the image encoder {weights.file.path.name}"
        needed = plan.workspace_bytes if weights.is_loaded else plan.nbytes
        device.require_memory(needed, purpose, "lower --image-max-tokens or the context's size, or use --no-mmproj")
        if not weights.is_loaded:
            weights.upload(device)
        plan.buffers.allocate(device)
        device.allocate(plan.arena.buffers, purpose)
        self.n_encoded_tiles = 0
        self._written_grid: tuple[int, int] | None = None
        # The least recently used graph comes first.
        self._executables: OrderedDict[int, ExecutableGraph] = OrderedDict()

    def encode(self, tiles: Sequence[Tile]) -> list[np.ndarray]:
        """Return each tile's embeddings, as float32 [tile.n_tokens, encoder.width] in reading order."""
        return [self._encode(tile) for tile in tiles]

    def _encode(self, tile: Tile) -> np.ndarray:
        plan = self.plan
        if tile.n_tokens > plan.max_tile_tokens:
            raise Error(
                f"an image has {tile.n_tokens} tokens, and the encoder has room for {plan.max_tile_tokens}; "
                "raise --image-max-tokens"
            )
        n_padded = plan.padded(tile.n_tokens)
        executable = self._executable(n_padded)
        if tile.grid != self._written_grid:
            self._written_grid = None  # An interrupt may leave the buffers half written.
            plan.buffers.write_shape(self.device, tile, n_padded)
            self._written_grid = tile.grid
        self.device.write(plan.buffers.pixels, tile.pixels)
        executable.run()
        rows = plan.buffers.embeddings
        embeddings = self.device.read(rows.place, (tile.n_tokens, rows.stride))[:, : rows.width]
        if not np.isfinite(embeddings).all():
            raise Error(f"{plan.encoder.weights.file.path}: the image encoder gave NaN or infinity; it may be damaged")
        self.n_encoded_tiles += 1
        return embeddings

    def _executable(self, n_tokens: int) -> ExecutableGraph:
        self._apply_failures()
        if n_tokens not in self._executables:
            graph = self.plan.packed_graph(n_tokens)
            while not passes_probes(self.device, graph):
                self._apply_failures()
                graph = self.plan.packed_graph(n_tokens)
            # The plan has room to spare for gaps, but only sample graphs were packed, so that is not proven.
            self.plan.arena.grow(self.device, graph.scratch_sizes())
            self._executables[n_tokens] = ExecutableGraph(self.device, graph, self.plan.arena)
            if len(self._executables) > _MAX_CACHED_GRAPHS:
                self._executables.popitem(last=False)
        self._executables.move_to_end(n_tokens)
        return self._executables[n_tokens]

    def _apply_failures(self) -> None:
        """Stop planning with the kernel variants that have failed on the device."""
        facts = self.plan.facts
        if not facts.tuning.rejected.issuperset(self.device.failures):
            self.plan.facts = facts.with_tuning(rejected=facts.tuning.rejected.union(self.device.failures))
            self._executables.clear()
