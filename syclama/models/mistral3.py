"""Ministral 3 and Devstral 2 have Llama's layers, and differ only in their RoPE.

YaRN's factor on queries and keys is weaker. Queries also grow with their position, which `read_rope` takes from the
file's `attention.temperature_scale`.
"""

from syclama.layers import read_rope, yarn_mscale
from syclama.models.llama import Llama


class Mistral3(Llama):
    """The `mistral3` architecture."""

    def setup(self) -> None:
        # transformers calls this multiplier `mscale_all_dim`. `yarn_mscale` is 1 + strength * log(scaling factor),
        # and the usual strength is 0.1.
        multiplier = self.hparams.number("rope.scaling.yarn_log_multiplier", 0.0)
        mscale = yarn_mscale(self) / yarn_mscale(self, 0.1 * multiplier)
        self.rope = read_rope(self, interleaved=True, mscale=mscale)
