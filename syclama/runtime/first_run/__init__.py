"""The first-run check. It compares a model's operations on a card with the CPU device, before the model's first use.

    check.py        Runs the check once, remembers that, and tells the user what it found.
    fallback.py     Finds the kernel that is wrong, and what can take its place.
    layers.py       Chooses one layer of each kind.
    batches.py      Chooses batches that between them launch every kernel.
    trial.py        Sends those batches through those layers.
    pair.py         Holds a context on the card and one on the CPU, and runs a batch on both.
    operations.py   Cuts a command graph into operations, and calls back before and after each.
    comparison.py   Gives an operation its inputs, and judges its results.
    reference.py    Computes the same operation on the CPU device.
    selection.py    Judges an indexer's choice of blocks, where near-ties may fall either way.
    replay.py       Tells which of a wrong operation's kernels is at fault.
    sampling.py     Checks the kernels that sample on the card.
    expert_cache.py Checks the card's cache of experts.
    image_encoder.py, image_operations.py   Check an image encoder, whose operations have no state.

docs/first-run-check.md explains the method.
"""

from syclama.runtime.first_run.check import checked, explain_check, run_check
from syclama.runtime.first_run.image_encoder import checked_encoder, run_encoder_check

__all__ = ["checked", "checked_encoder", "explain_check", "run_check", "run_encoder_check"]
