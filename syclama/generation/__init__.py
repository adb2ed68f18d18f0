"""Generating: several sequences in one batch, shared prefixes, and drafts to verify."""

from syclama.generation.loop import Loop
from syclama.generation.scheduler import Scheduler
from syclama.generation.sequence import Sequence

__all__ = ["Loop", "Scheduler", "Sequence"]
