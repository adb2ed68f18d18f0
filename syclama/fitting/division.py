"""Fitting with several cards: it moves the cuts between their layers until they are evenly full."""

from collections.abc import Sequence
from dataclasses import replace

from syclama.layers.network import Network
from syclama.models import declare_draft_head
from syclama.placement import Placement
from syclama.runtime.expert_cache import sizing
from syclama.runtime.layer_split import balanced_shares, shares_of
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.settings import ContextSettings


def settings_on(network: Network, settings: ContextSettings) -> ContextSettings:
    """Return the settings for a model that was declared again. A draft head shares its weights, and must follow."""
    if not settings.head or settings.head.target is network:
        return settings
    return replace(settings, head=declare_draft_head(settings.head.weights.file, network))


def with_targets_reversed(settings: ContextSettings, n_cards: int) -> ContextSettings:
    """`--fit-target` lists the machine's cards with the best first, and cards that fitting adds have it last."""
    targets = settings.fit_target
    if len(targets) < 2:
        return settings
    return replace(settings, fit_target=(targets + targets[-1:] * n_cards)[:n_cards][::-1])


def balanced(
    placement: Placement, memory_plan: MemoryPlan, spare_by_card: Sequence[int], reserved_bytes: int = 0
) -> MemoryPlan:
    """Return the plan with the best cuts. It is the same object if it has them already.

    The cards have `spare_by_card` beside the plan and their margins. `reserved_bytes` will go to a cache of experts.
    """
    shares = balanced_shares(memory_plan, spare_by_card, reserved_bytes)
    if shares == shares_of(memory_plan.network):
        return memory_plan
    file = memory_plan.network.weights.file
    network = replace(placement, tensor_split=shares).shard_for(file, memory_plan.facts, is_repeat=True)
    return MemoryPlan(network, memory_plan.facts, settings_on(network, memory_plan.settings))


def with_cuts_of(network: Network, placement: Placement) -> Placement:
    """Return the placement with the `-ts` that gives this network's cuts, if the user has given none."""
    return replace(placement, tensor_split=shares_of(network)) if placement.chooses_split else placement


def spare_for_expert_cache(memory_plan: MemoryPlan, spare_by_card: Sequence[int]) -> int:
    """Return the largest cache that the cards have room for. Each takes a part, by the experts that it lacks."""
    lacking = [sizing.host_bytes(plan.network) for plan in (*memory_plan.earlier_cards, memory_plan)]
    return min(spare * sum(lacking) // own for spare, own in zip(spare_by_card, lacking, strict=True) if own)
