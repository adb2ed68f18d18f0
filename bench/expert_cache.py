"""Replays a model's routing, to compare a cache of experts on the card with whole layers in the same bytes.

    python -m bench.expert_cache record CHECKPOINT trace.npy TEXT...   # needs torch and transformers
    python -m bench.expert_cache replay trace.npy

The hits are those of the runtime's own policy. The times are computed from the bandwidths given, and not measured.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from syclama.runtime.expert_cache.slots import MISSING, ExpertSlots

_CARD_SHARES = (0.2, 0.4, 0.6, 0.8)
_CACHED_SHARES = (0, 1 / 8, 1 / 4, 1 / 3, 1 / 2, 1)


@dataclass(frozen=True)
class Machine:
    """The defaults stand for Qwen3-30B-A3B in Q4_K_M, on a B580 with PCIe 3 and two channels of DDR5."""

    active_mb: float = 22.8  # One token's experts in one layer have this size.
    card_gbs: float = 400
    host_gbs: float = 50
    link_gbs: float = 12
    rest_us: float = 100  # The card needs this long for all else in a layer.
    trip_us: float = 100  # A layer with experts in host memory loses this on the way there and back.
    lookup_us: float = 40  # A cache adds this to the trip.
    # While the CPU computes the misses, Python needs this long to start the card on the hits, and then to start a copy.
    launch_us: float = 40
    start_copy_us: float = 80


class Outcome(NamedTuple):
    """The mean time of a layer, and the share of experts that the cache had."""

    layer_us: float
    hit_rate: float  # This is of the layers whose experts are in host memory.


class _Link:
    """A clock in microseconds, and the copies that follow each other on the link."""

    def __init__(self, copy_us: float) -> None:
        self.now = 0.0
        self.busy_until = 0.0
        self._copy_us = copy_us

    def start_copy(self, expert: int, slot: int, number: int) -> Callable[[], bool]:
        end = max(self.now, self.busy_until) + self._copy_us
        self.busy_until = end
        return lambda: self.now >= end


def replay(trace: np.ndarray, n_host_layers: int, n_slots: int, machine: Machine) -> Outcome:
    """Decode the `trace`, [tokens, layers, experts used], with its first layers' experts in host memory.

    The cache starts empty, and that counts.
    """
    n_tokens, n_layers, n_used = trace.shape
    expert_kb = 1000 * machine.active_mb / n_used
    slots = ExpertSlots(n_slots)
    link = _Link(expert_kb / machine.link_gbs)
    n_hits = 0
    for token in trace.tolist():
        for layer, experts in enumerate(token):
            link.now += machine.rest_us
            if layer >= n_host_layers:
                link.now += n_used * expert_kb / machine.card_gbs
                continue
            link.now += machine.trip_us + (machine.lookup_us if n_slots else 0)
            n_misses = slots.look_up(layer, experts).count(MISSING)
            n_copies = slots.admit(layer, experts, link.start_copy)
            # While a copy runs, the CPU has only the bandwidth that the link leaves.
            missed_kb = n_misses * expert_kb
            shared_us = min(max(link.busy_until - link.now, 0), missed_kb / (machine.host_gbs - machine.link_gbs))
            cpu_us = (missed_kb + shared_us * machine.link_gbs) / machine.host_gbs
            card_us = (n_used - n_misses) * expert_kb / machine.card_gbs
            python_us = n_copies * machine.start_copy_us
            link.now += max(cpu_us, machine.launch_us + max(card_us, python_us))
            n_hits += n_used - n_misses
    return Outcome(link.now / (n_tokens * n_layers), n_hits / (n_tokens * n_host_layers * n_used))


def joined(trace: np.ndarray, n_experts: int, count: int) -> np.ndarray:
    """Give each layer the experts of `count` layers, so that a small model's routing can stand for a wide one's."""
    n_tokens, n_layers, _ = trace.shape
    parts = [np.roll(trace, part * n_layers // count, axis=1) + part * n_experts for part in range(count)]
    return np.stack(parts, axis=-1).reshape(n_tokens, n_layers, -1)


def _print_table(trace: np.ndarray, n_experts: int, machine: Machine) -> None:
    """A row is the share of all experts that fits the card. A column is the most of the host's that are cached."""
    n_layers = trace.shape[1]
    print("| On the card | " + " | ".join(f"cache {share:.0%}" for share in _CACHED_SHARES) + " |")
    print("|---" * (1 + len(_CACHED_SHARES)) + "|")
    for card_share in _CARD_SHARES:
        room = round(card_share * n_layers)
        baseline = replay(trace, n_layers - room, 0, machine)
        cells = [f"{baseline.layer_us:.0f} us a layer"]
        for share in _CACHED_SHARES[1:]:
            n_whole = next((n for n in range(room, 0, -1) if room - n >= share * (n_layers - n)), 0)
            outcome = replay(trace, n_layers - n_whole, (room - n_whole) * n_experts, machine)
            cells.append(f"{baseline.layer_us / outcome.layer_us:.2f}x, {outcome.hit_rate:.0%} hits")
        print(f"| {card_share:.0%} | " + " | ".join(cells) + " |")


def record(checkpoint: str, texts: list[Path], n_tokens: int) -> np.ndarray:
    """Return [tokens, layers, experts]: each token's experts by falling router logit, for one text after another."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16)
    rankings = []

    def rank(router: Any, inputs: Any, outputs: Any) -> None:
        logits = inputs[0].flatten(0, -2).float() @ next(router.parameters()).float().T
        rankings.append(logits.argsort(descending=True).numpy())

    for name, module in model.named_modules():
        if name.endswith((".router", ".gate")):
            module.register_forward_hook(rank)
    traces = []
    for text in texts:
        tokens = tokenizer(text.read_text(encoding="utf-8-sig"), return_tensors="pt").input_ids
        with torch.no_grad():
            model.base_model(tokens[:, :n_tokens])
        traces.append(np.stack(rankings, axis=1))
        rankings.clear()
    return np.concatenate(traces)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record")
    recording.add_argument("checkpoint")
    recording.add_argument("trace", type=Path)
    recording.add_argument("texts", type=Path, nargs="+")
    recording.add_argument("--tokens", type=int, default=400, help="of each text")
    replaying = commands.add_parser("replay")
    replaying.add_argument("trace", type=Path)
    replaying.add_argument("--used", type=int, default=8, help="experts that a token goes to")
    replaying.add_argument("--join", type=int, default=1, help="layers whose experts make one layer's")
    for field in fields(Machine):
        replaying.add_argument("--" + field.name.replace("_", "-"), type=float, default=field.default)
    args = parser.parse_args()
    if args.command == "record":
        np.save(args.trace, record(args.checkpoint, args.texts, args.tokens))
        return
    rankings = np.load(args.trace)
    machine = Machine(**{field.name: getattr(args, field.name) for field in fields(Machine)})
    n_experts = int(rankings.max()) + 1
    _print_table(joined(rankings[:, :, : args.used], n_experts, args.join), n_experts * args.join, machine)


if __name__ == "__main__":
    main()
