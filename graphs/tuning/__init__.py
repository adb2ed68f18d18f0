"""Checking and timing the candidates for a job on the user's own device, and remembering what was found."""

from graphs.tuning.attention import attention_jobs
from graphs.tuning.delta import DeltaJob
from graphs.tuning.findings import Findings
from graphs.tuning.job import Job
from graphs.tuning.matmul import MatmulJob
from graphs.tuning.tuner import Progress, Tuner, tuner_of

__all__ = ["DeltaJob", "Findings", "Job", "MatmulJob", "Progress", "Tuner", "attention_jobs", "tuner_of"]
