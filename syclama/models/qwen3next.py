"""Qwen3-Next: the mixture that Qwen 3.5's came from. Its files keep each key head's value heads side by side."""

from syclama.models.qwen35 import Qwen35


class Qwen3Next(Qwen35):
    deals_heads = False
