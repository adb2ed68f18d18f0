"""Ministral 3 and Devstral 2: Llama's blocks, with a weaker YaRN and queries that grow with position."""

from syclama.layers import read_rope
from syclama.layers.rope import yarn_gain
from syclama.models.llama import Llama


class Mistral3(Llama):
    def prepare(self) -> None:
        taken_back = yarn_gain(self, 0.1 * self.real("rope.scaling.yarn_log_multiplier", 0.0))
        self.rope = read_rope(self, interleaved=True, gain=yarn_gain(self) / taken_back)
