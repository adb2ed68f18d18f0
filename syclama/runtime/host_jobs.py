"""The work that a card hands to the CPU, which is the "host", because the weights for it are in host memory.

One job is one round trip. The card sends rows of input, the host multiplies them, and the card takes rows of results.
Both devices declare the whole model in the same order, so a job names its weights by their place in that order.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from graphs.matmul import Matrix, embed
from graphs.rows import ROW_STEP, Rows
from graphs.rowwise import LazyRows
from sycl_backend import Pointer, round_up
from syclama.layers.network import Network
from syclama.layers.step import Step
from syclama.weights import Projection
from syclama.weights.shard import belongs_to_experts

VALUE_BYTES = 4  # Activations are f32, and tokens are int32.


def dense_rows(place: Pointer, count: int, width: int) -> Rows:
    """Return rows at `place` with the stride that scratch rows have, so that one copy moves them to or from those."""
    return Rows(place, count, width, round_up(width, ROW_STEP))


@dataclass(frozen=True)
class HostJob(ABC):
    """Maps rows of `in_width` values to rows of `out_width`. `number` says which weights of its kind it uses."""

    number: int
    in_width: int
    out_width: int

    def sent_bytes(self, n_rows: int) -> int:
        return VALUE_BYTES * n_rows * round_up(self.in_width, ROW_STEP)

    def result_bytes(self, n_rows: int) -> int:
        return VALUE_BYTES * n_rows * round_up(self.out_width, ROW_STEP)

    def max_rows(self, network: Network, n_tokens: int, n_logit_rows: int) -> int:
        """Return the most rows that the job gets in a batch of `n_tokens`."""
        return n_tokens

    @abstractmethod
    def matrices(self, network: Network) -> list[Matrix]:
        """Return the matrices that the job reads."""

    @abstractmethod
    def record(self, step: Step, network: Network, sent: Pointer, out: Rows) -> None:
        """Add the kernels that read what the card has `sent`, and write `out`, to a graph of the host's `network`."""


@dataclass(frozen=True)
class LookUpJob(HostJob):
    """Looks up rows of the embedding table `Weights.tables[number]`. The card sends their indices."""

    factor: float = 1.0

    def sent_bytes(self, n_rows: int) -> int:
        return VALUE_BYTES * n_rows

    def matrices(self, network: Network) -> list[Matrix]:
        return [network.weights.tables[self.number]]

    def record(self, step: Step, network: Network, sent: Pointer, out: Rows) -> None:
        table = network.weights.tables[self.number]
        step.copy(embed(step.graph, table, sent, out.count, self.factor), out=out)


@dataclass(frozen=True)
class MatmulJob(HostJob):
    """Multiplies by `Weights.projections[number]`. If that has a matrix for each head, a token has a row for each."""

    n_heads: int = 1
    only_rows: tuple[range, ...] | None = None

    @classmethod
    def of(cls, projection: Projection) -> "MatmulJob":
        matrix = projection.matrix
        _, n_rows = matrix.tensors[0]
        n_heads = n_rows // sum(projection.widths[0])
        return cls(projection.number, matrix.columns, matrix.padded_rows // n_heads, n_heads, projection.ranges)

    def max_rows(self, network: Network, n_tokens: int, n_logit_rows: int) -> int:
        is_output_layer = network.generates and self.number == network.output.number
        return n_logit_rows if is_output_layer else n_tokens * self.n_heads

    def matrices(self, network: Network) -> list[Matrix]:
        return _matrices_of([network.weights.projections[self.number]])

    def record(self, step: Step, network: Network, sent: Pointer, out: Rows) -> None:
        projection = network.weights.projections[self.number].only_rows(self.only_rows)
        routes = step.route_to_all(out.count // self.n_heads, self.n_heads) if self.n_heads > 1 else None
        step.matmul(dense_rows(sent, out.count, self.in_width), projection, out, routes)


@dataclass(frozen=True)
class FeedForwardJob(HostJob):
    """Runs all of `Network.feed_forwards[number]`: a dense network, or a mixture of experts with its router."""

    def matrices(self, network: Network) -> list[Matrix]:
        return _matrices_of(network.feed_forwards[self.number].projections)

    def record(self, step: Step, network: Network, sent: Pointer, out: Rows) -> None:
        x = LazyRows(dense_rows(sent, out.count, self.in_width))
        step.copy(network.feed_forwards[self.number].compute(step, x, None), out=out)


@dataclass(frozen=True)
class ExpertsJob(HostJob):
    """Runs the routed experts of the layer `number`. The card sends their input, and after it the router's scores."""

    n_experts: int

    @classmethod
    def of(cls, network: Network, layer: int) -> "ExpertsJob":
        experts = network.experts[layer]
        return cls(layer, experts.width, experts.width, experts.n_experts)

    def sent_bytes(self, n_rows: int) -> int:
        return super().sent_bytes(n_rows) + VALUE_BYTES * n_rows * round_up(self.n_experts, ROW_STEP)

    def inputs(self, sent: Pointer, n_rows: int) -> tuple[Rows, Rows]:
        """Return where the experts' input and the scores lie in what is sent."""
        x = dense_rows(sent, n_rows, self.in_width)
        return x, dense_rows(sent.at(super().sent_bytes(n_rows)), n_rows, self.n_experts)

    def matrices(self, network: Network) -> list[Matrix]:
        experts = network.experts[self.number]
        return _matrices_of([experts.gate_up, experts.down])

    def record(self, step: Step, network: Network, sent: Pointer, out: Rows) -> None:
        x, scores = self.inputs(sent, out.count)
        network.experts[self.number](step, LazyRows(x), scores, out, add=False, shared=None)


def _matrices_of(projections: Sequence[Projection]) -> list[Matrix]:
    return [matrix for projection in projections for matrix in (projection.matrix, *(projection.adapter or ()))]


def host_jobs(network: Network) -> list[HostJob]:
    """List the jobs that the host's `network` may be given. A card's network has none."""
    weights = network.weights
    shard = weights.shard
    if not shard.is_host:
        return []

    def is_for_a_card(matrix: Matrix) -> bool:
        return weights.holds(matrix) and shard.offload.serves_a_card(weights.name_of(matrix))

    jobs: list[HostJob] = []
    jobs += [LookUpJob(number, 1, table.columns) for number, table in enumerate(weights.tables) if is_for_a_card(table)]
    jobs += [ExpertsJob.of(network, layer) for layer in network.experts if shard.offloads_experts(layer)]
    for number, block in enumerate(network.feed_forwards):
        if all(is_for_a_card(projection.matrix) for projection in block.projections):
            jobs.append(FeedForwardJob(number, network.n_embd, network.n_embd))
    # A matrix of a feed-forward network that is one job never comes alone.
    covered = {matrix for job in jobs if isinstance(job, FeedForwardJob) for matrix in job.matrices(network)}
    for projection in weights.projections:
        matrix = projection.matrix
        if is_for_a_card(matrix) and matrix not in covered and not belongs_to_experts(weights.name_of(matrix)):
            jobs.append(MatmulJob.of(projection))
    return jobs


def one_job_of_each_shape(network: Network, jobs: Sequence[HostJob]) -> list[HostJob]:
    """Leave out each job that needs the same kernels and memory as an earlier one."""
    by_shape: dict[Hashable, HostJob] = {}
    for job in jobs:
        shapes = [(matrix.columns, *matrix.tensors, bool(matrix.affine)) for matrix in job.matrices(network)]
        by_shape.setdefault((type(job), job.out_width, *shapes), job)
    return list(by_shape.values())
