"""Generating for the commands: several sequences in one batch, shared prefixes, and drafts to verify."""

from syclama.generation.job import Job
from syclama.generation.scheduler import Scheduler

__all__ = ["Job", "Scheduler"]
