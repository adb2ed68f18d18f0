"""The CPU's share of a layer whose experts a card caches."""

from dataclasses import dataclass

from graphs.matmul import Matrix
from graphs.moe import Routes
from graphs.rows import Rows
from graphs.rowwise import LazyRows
from sycl_backend import DeviceFacts, Pointer, round_up
from syclama.layers.network import Network
from syclama.layers.step import Step
from syclama.runtime.host_jobs import ExpertsJob, HostJob, dense_rows

# A larger batch meets most of a layer's experts, which says nothing about what the next tokens will need.
MAX_CACHED_TOKENS = 32
_TABLE_BYTES_PER_CHOICE = 64  # A CPU's routing tables take less than this.


@dataclass(frozen=True)
class MissesJob(HostJob):
    """Runs those experts of the layer `number` that the card lacks. Their routing tables follow their input."""

    n_experts: int
    n_used: int

    @classmethod
    def of(cls, network: Network, layer: int) -> "MissesJob":
        experts = network.experts[layer]
        return cls(layer, experts.width, experts.width, experts.n_experts, experts.weights.router.n_used)

    def input_bytes(self, n_rows: int) -> int:
        return super().sent_bytes(n_rows)

    def sent_bytes(self, n_rows: int) -> int:
        return self.input_bytes(n_rows) + _TABLE_BYTES_PER_CHOICE * round_up(n_rows * self.n_used, 16)

    def max_rows(self, network: Network, n_tokens: int, n_logit_rows: int) -> int:
        return min(n_tokens, MAX_CACHED_TOKENS)

    def routes(self, facts: DeviceFacts, sent: Pointer, n_rows: int) -> Routes:
        """Return the tables in what is `sent` to a host with these `facts`."""
        routes = Routes(facts, n_rows, self.n_experts, self.n_used, memory=sent.at(self.input_bytes(n_rows)))
        assert self.input_bytes(n_rows) + routes.nbytes <= self.sent_bytes(n_rows)
        return routes

    def matrices(self, network: Network) -> list[Matrix]:
        return ExpertsJob.of(network, self.number).matrices(network)

    def record(self, step: Step, network: Network, sent: Pointer, out: Rows) -> None:
        x = LazyRows(dense_rows(sent, out.count, self.in_width))
        routes = self.routes(step.graph.facts, sent, out.count)
        step.chosen_experts(network.experts[self.number].weights, x, routes, out, add=False, shared=None)


def jobs_for_misses(jobs: list[HostJob], network: Network) -> list[HostJob]:
    """List the jobs that a host with these other `jobs` gets once the cards have a cache."""
    return [MissesJob.of(network, job.number) for job in jobs if isinstance(job, ExpertsJob)]
