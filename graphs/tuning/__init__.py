"""The autotuner. It checks and times the kernels that can do an operation on the user's device, and remembers that."""

from graphs.tuning.attention import attention_benchmarks
from graphs.tuning.benchmark import Benchmark
from graphs.tuning.delta import DeltaBenchmark
from graphs.tuning.experts import ExpertsBenchmark
from graphs.tuning.matmul import MatmulBenchmark
from graphs.tuning.results import TuningResults
from graphs.tuning.selection import SelectionBenchmark
from graphs.tuning.tuner import Progress, Tuner, tuner_of

__all__ = [
    "Benchmark",
    "DeltaBenchmark",
    "ExpertsBenchmark",
    "MatmulBenchmark",
    "Progress",
    "SelectionBenchmark",
    "Tuner",
    "TuningResults",
    "attention_benchmarks",
    "tuner_of",
]
