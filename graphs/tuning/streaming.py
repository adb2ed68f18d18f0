"""The tuner's benchmarks for streaming weights to a card: the link, and the CPU that could multiply them instead.

Neither has variants to choose among. Their rates are kept with the card's other results, as `TunedChoices.rates`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dequant import F32
from graphs.matmul.host_rows import RepackedRows, fetch
from graphs.matmul.multiply import MatmulCase
from graphs.rows import ROW_STEP, Rows
from graphs.tuning.benchmark import F32_NMSE, Benchmark, Expected, Workload, random_normal
from graphs.tuning.matmul import MatmulBenchmark
from sycl_backend import CommandGraph, Device, DeviceFacts, ExecutableGraph, HostStep, TuningKey, default_backend
from sycl_backend.copy_queue import Copy

# If this variant is rejected, no batch is streamed.
VARIANT = "streaming of weights"
_HOST_VARIANT = "the CPU's matmul"
LINK_KEY = TuningKey.of("link from the host")
_HOST_OPERATION = "matmul on the host"
RATE_OPERATIONS = (LINK_KEY.operation, _HOST_OPERATION)

_TIMED_BYTES = 64 << 20
_TRIAL_ROWS = 2 * ROW_STEP
_TRIAL_COLUMNS = 3 * ROW_STEP
_HOST_TOKENS = 128


def _copy_step(copy: Copy) -> HostStep:
    def run(device: Device, places: Any) -> None:
        device.copy_queue.start([copy])
        device.copy_queue.acquire([copy.target.buffer])

    return HostStep("copy", run, {}, only_queues=True)


def _interleaved(values: np.ndarray, lanes: int) -> np.ndarray:
    """Repack f32 weights, whose blocks are single words, for `lanes` interleaved rows."""
    return values.reshape(-1, lanes, values.shape[1]).swapaxes(1, 2).reshape(values.shape)


class _RateBenchmark(Benchmark):
    is_always_timed = True

    def has_plain_kernel(self, facts: DeviceFacts) -> bool:
        return False


@dataclass(frozen=True)
class LinkBenchmark(_RateBenchmark):
    """Checks that rows arrive through the second queue in the card's layout, and measures the link's bytes/s."""

    host_lanes: int

    @property
    def key(self) -> TuningKey:
        return LINK_KEY

    def variants(self, facts: DeviceFacts) -> list[str]:
        return [VARIANT]

    def trial(self, device: Device, graph: CommandGraph) -> list[Expected]:
        values = random_normal(0, _TRIAL_ROWS, _TRIAL_COLUMNS)
        source = device.pinned_buffer(values.nbytes)
        device.write(source, _interleaved(values, self.host_lanes))
        rows = RepackedRows(source.at(0), _TRIAL_ROWS, F32, _TRIAL_COLUMNS, self.host_lanes)
        target = device.buffer(values.nbytes)
        graph.steps.insert(0, _copy_step(fetch(graph, rows, target, device.buffer(values.nbytes))))
        arrived = Rows(target.at(0), _TRIAL_ROWS, _TRIAL_COLUMNS, _TRIAL_COLUMNS)
        return [Expected(arrived, _interleaved(values, device.hardware.lanes).astype(np.float64), F32_NMSE)]

    def workload(self, device: Device) -> Workload:
        nbytes = min(_TIMED_BYTES, device.hardware.max_allocation_bytes)
        source = device.pinned_buffer(nbytes)
        # Pages that were never written would all be mapped to one page of zeros.
        device.write(source, np.ones(nbytes, np.uint8))
        copy = Copy(device.buffer(nbytes).at(0), source.at(0), nbytes)
        return Workload(lambda graph, variant: graph.steps.append(_copy_step(copy)), nbytes, nbytes, [])


@dataclass(frozen=True)
class HostMatmulBenchmark(_RateBenchmark):
    """Measures the operations a second with which a card's host multiplies the weights of `case`."""

    case: MatmulCase
    host_facts: DeviceFacts
    is_choice_of_kernels = False

    @property
    def key(self) -> TuningKey:
        case = self.case
        host = self.host_facts.hardware.describe()
        return TuningKey.of(_HOST_OPERATION, host=host, format=case.format.name, experts=case.n_experts)

    def variants(self, facts: DeviceFacts) -> list[str]:
        return [_HOST_VARIANT]

    def workload(self, device: Device) -> Workload | None:
        host = default_backend().host(self.host_facts)
        matmul = MatmulBenchmark(self.case, _HOST_TOKENS)
        workload = matmul.workload(host)
        if workload is None:
            return None
        host_graph = CommandGraph(host.facts)
        workload.record(host_graph, matmul.variants(host.facts)[0])
        executable = ExecutableGraph(host, host_graph)

        def run(card: Device, places: Any) -> None:
            executable.run()
            host.wait()

        step = HostStep("host matmul", run, {})
        return Workload(lambda graph, variant: graph.steps.append(step), workload.flops, workload.nbytes, [])
