"""Runs an image encoder on a device. `EncoderPlan` lists its memory without a device, and `EncoderRunner` uses that."""

from syclama.runtime.encoder.plan import EncoderPlan
from syclama.runtime.encoder.runner import EncoderRunner

__all__ = ["EncoderPlan", "EncoderRunner"]
