"""Generating: several sequences in one batch, shared prefixes, and drafts to verify."""

from syclama.generation.job import Job
from syclama.generation.loop import Loop
from syclama.generation.scheduler import Scheduler

__all__ = ["Job", "Loop", "Scheduler"]
