"""Checking and timing the candidates for a job on the user's own device, and remembering what was found."""

from graphs.tuning.attention import attention_contests
from graphs.tuning.contest import Contest
from graphs.tuning.delta import DeltaContest
from graphs.tuning.findings import Findings
from graphs.tuning.matmul import MatmulContest
from graphs.tuning.tuner import Progress, Tuner, tuner_of

__all__ = [
    "Contest",
    "DeltaContest",
    "Findings",
    "MatmulContest",
    "Progress",
    "Tuner",
    "attention_contests",
    "tuner_of",
]
