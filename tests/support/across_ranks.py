"""Rank 0 of a real group, as a program: it runs each model of a JSON list in pieces, and saves the logits."""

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

# One token leaves a rank with no key. Then a prompt, a short batch, and decode.
CUTS = [1, 2, 290, 295, 296, 297]
N_EXACT = 70


def logits_in_pieces(context, tokens):
    context.eval(tokens[:9])
    context.truncate(0)
    return np.concatenate([context.eval(piece, all_logits=True) for piece in np.split(tokens, CUTS)])


if __name__ == "__main__":
    size, tokens, cases = json.loads(sys.argv[1])
    devices = Devices(Placement(("cpu",), split="tensor", n_ranks=size))
    for path, split, cache, attn, output in cases:
        devices.placement = replace(devices.placement, split=split)
        network = devices.describe(gguf_io.read(path))
        settings = ContextSettings.parse(
            n_ctx=len(tokens), type_k=cache, type_v=cache, n_ubatch=128, attn=attn, kv_exact=N_EXACT
        )
        memory_plan = plan_memory(devices.device, network, settings)
        np.save(output, logits_in_pieces(Context(devices.load(memory_plan), frozenset), tokens))
