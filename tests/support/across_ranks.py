"""A program that runs models across several real processes (ranks), and saves their logits.

It is rank 0, and starts the other ranks itself. Its argument is the JSON of `[n_ranks, tokens, cases]`, where each case
is `[model file, split mode, cache type, attention path, output file]`.
"""

import json
import sys
from dataclasses import replace

import numpy as np

import gguf_io
from syclama.context import Context
from syclama.devices import Devices
from syclama.placement import Placement
from syclama.runtime.fit import plan_memory
from syclama.runtime.settings import ContextSettings

# The tokens are cut into batches here. The first batch has one token, which leaves some rank with no key. Later batches
# cover prefill, a short batch and decode.
CUTS = [1, 2, 290, 295, 296, 297]
N_EXACT = 70  # This many recent positions of a quantized cache stay in FP16.


def logits_in_pieces(context, tokens):
    """Return the logits of all tokens, evaluated in several batches, in a context that has been used before."""
    context.eval(tokens[:9])
    context.truncate(0)
    return np.concatenate([context.eval(piece, all_logits=True) for piece in np.split(tokens, CUTS)])


if __name__ == "__main__":
    n_ranks, tokens, cases = json.loads(sys.argv[1])
    devices = Devices(Placement(("cpu",), split="tensor", n_ranks=n_ranks))
    for path, split, cache, attn, output in cases:
        devices.placement = replace(devices.placement, split=split)
        network = devices.describe(gguf_io.read(path))
        settings = ContextSettings.parse(
            n_ctx=len(tokens), type_k=cache, type_v=cache, n_ubatch=128, attn=attn, kv_exact=N_EXACT
        )
        memory_plan = plan_memory(devices.device, network, settings)
        np.save(output, logits_in_pieces(Context(devices.load(memory_plan), frozenset), tokens))
