"""Checking and timing the candidates for a job on the user's own device, and remembering what was found."""

from graphs.tuning.attention import attention_benchmarks
from graphs.tuning.benchmark import Benchmark
from graphs.tuning.delta import DeltaBenchmark
from graphs.tuning.matmul import MatmulBenchmark
from graphs.tuning.results import TuningResults
from graphs.tuning.tuner import Progress, Tuner, tuner_of

__all__ = [
    "Benchmark",
    "DeltaBenchmark",
    "MatmulBenchmark",
    "Progress",
    "Tuner",
    "TuningResults",
    "attention_benchmarks",
    "tuner_of",
]
