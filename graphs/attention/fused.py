"""The `fused` path: all of K and V are dequantized to dense tensors, and oneDNN's graph takes all keys at once."""

from graphs.attention.onednn_layout import bucket, proposal, tilings
from graphs.attention.onednn_run import record
from graphs.attention.spec import AttentionSpec, Proposal, Unsuitable
from sycl_backend import DeviceFacts, format_bytes

__all__ = ["propose", "record"]


def propose(spec: AttentionSpec, facts: DeviceFacts, budget: int) -> Proposal:
    if spec.n_keys > (most := spec.keys_within(facts.hardware.max_flops_per_launch)):
        reason = f"one call may take {most} keys under the driver's watchdog, and there are {spec.n_keys}"
        raise Unsuitable(reason, budget_helps=False)
    for tiling in tilings(spec, bucket(spec.n_keys)):
        if (offer := proposal(spec, facts, tiling)).workspace_bytes <= budget:
            return offer
    needed = format_bytes(offer.workspace_bytes)
    raise Unsuitable(f"staging {spec.n_keys} keys at once needs {needed}, over the budget of {format_bytes(budget)}")
