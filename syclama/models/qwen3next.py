"""Qwen3-Next is the forerunner of Qwen 3.5's mixture of experts, and has the same delta-net and attention layers."""

from dataclasses import replace

from syclama.models.qwen35 import Qwen35


class Qwen3Next(Qwen35):
    """The `qwen3next` architecture. Its files keep the value heads of each delta-net key head side by side."""

    reorders_value_heads = False

    def setup(self) -> None:
        super().setup()
        self.rope = replace(self.rope, sections=None)  # It takes no images, and has the ordinary RoPE.
