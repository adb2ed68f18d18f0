"""Chooses what stays in host memory, and the batch size, for a model whose placement the user has left open.

Building a `MemoryPlan` takes time, so the search does arithmetic on the tensors' sizes, and builds a plan only to check
its guess. The guess is then corrected by what that plan has to spare. Two or three plans usually settle it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import host_os
from sycl_backend import DeviceFacts
from syclama.fitting import division, report
from syclama.fitting.steps import Steps
from syclama.layers.network import Network
from syclama.notices import note
from syclama.options import LARGEST_DEFAULT_N_UBATCH
from syclama.placement import Placement
from syclama.runtime.batch_size import larger_batches, tokens_as_slow_as_the_link
from syclama.runtime.expert_cache import sizing
from syclama.runtime.fit import affordable_plan, exact_ends_pay, with_affordable_defaults, with_default_expert_cache
from syclama.runtime.layer_split import allowed_cuts
from syclama.runtime.lengths import ContextLengths
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.room import Room, draft_plan, spare_by_device
from syclama.runtime.settings import ContextSettings
from syclama.weights.shard import Offload

# Given the settings of a context, it lists those of all contexts that the caller will hold at once.
Together = Callable[[ContextSettings], Sequence[ContextSettings]]

# A batch is large enough once its weights cross the link in this share of the time that multiplying them takes.
_LINK_SHARE = 0.5
# An expert gets only a small part of a batch, so a MoE model needs a large one however little is offloaded.
_SMALLEST_MOE_BATCH = 2048
# This share of the layers may leave the card for a larger batch, but only if some have left anyway.
_LAYERS_FOR_A_BATCH = 1 / 8
# A large batch and the buffers for streaming push about this much more off the card.
_HOST_SLACK_BYTES = 2 << 30


def alone(settings: ContextSettings) -> Sequence[ContextSettings]:
    return [settings]


@dataclass(frozen=True)
class Fit:
    """A placement, the model as declared for it, and the settings of the context that it has room for."""

    placement: Placement
    network: Network
    settings: ContextSettings
    memory_plan: MemoryPlan | None = None
    """This is None if there was nothing to choose. The settings are then the caller's own, with their defaults."""
    shortage: str | None = None
    """If nothing fits, this says why, and what to do."""


@dataclass(frozen=True)
class _Trial:
    """One of the steps, planned exactly."""

    step: int
    memory_plan: MemoryPlan
    spare_bytes: int  # The cards have this much left beside margin and reserve. It is negative if they do not fit.


def choose(
    placement: Placement,
    network: Network,
    facts: DeviceFacts,
    settings: ContextSettings,
    room: Room,
    together: Together = alone,
) -> Fit:
    """Fit a model to its card, and tell the user if any of it had to leave. `network` is as `placement` declares it.

    A placement that the user has set is kept, and only the cache of experts is sized for it. Nothing leaves a CPU or an
    integrated GPU, whose memory is the host's. Further cards, if they may be used, come before host memory.
    """
    all_cards = placement.over_all_cards() if placement.fit and facts.hardware.discrete else None
    adds_cards = False
    if all_cards and len(allowed_cuts(network, network.weights.shard.offload.n_layers)) >= len(all_cards.devices) - 1:
        on_one = MemoryPlan(network, facts, _shortest(network, settings))
        if _spare_on_cards(on_one, room, together, with_margin=bool(settings.fit_target)) < 0:
            adds_cards = True
            placement = all_cards
            network = placement.shard_for(network.weights.file, facts, is_repeat=True)
            settings = division.with_targets_reversed(division.settings_on(network, settings), placement.n_cards)
    if placement.chooses_split:
        network = _with_even_cuts(placement, network, facts, settings, room, together)
        settings = division.settings_on(network, settings)
    fit = _choose_on_cards(placement, network, facts, settings, room, together)
    fit = replace(fit, placement=division.with_cuts_of(fit.network, fit.placement))
    has_told = placement.is_automatic(facts) and fit.memory_plan
    if adds_cards and not has_told and not fit.shortage:
        note(report.added_cards(fit.placement, facts))
    return fit


def _with_even_cuts(
    placement: Placement,
    network: Network,
    facts: DeviceFacts,
    settings: ContextSettings,
    room: Room,
    together: Together,
) -> Network:
    """Declare the model with the cuts that suit the context. If its length is open, that is the longest that fits."""
    memory_plan = MemoryPlan(network, facts, _shortest(network, settings))
    spare = _spare_by_card(memory_plan, room, together)
    sizes_expert_cache = placement.fit and settings.moe_cache_mib is None
    reserved_bytes = min(sizing.wanted_bytes(network), max(sum(spare), 0)) if sizes_expert_cache else 0
    memory_plan = division.balanced(placement, memory_plan, spare, reserved_bytes)
    if settings.n_ctx_limit != "memory" or sum(spare) <= reserved_bytes:
        return memory_plan.network
    network = memory_plan.network
    settings = division.settings_on(network, settings)
    n_ctx = ContextLengths(network, facts, settings, room).longest(settings.type_k, settings.type_v)
    if n_ctx <= memory_plan.settings.n_ctx:
        return network
    longest = MemoryPlan(network, facts, settings.with_n_ctx(n_ctx))
    return division.balanced(placement, longest, _spare_by_card(longest, room, together)).network


def _choose_on_cards(
    placement: Placement,
    network: Network,
    facts: DeviceFacts,
    settings: ContextSettings,
    room: Room,
    together: Together,
) -> Fit:
    if placement.is_automatic(facts):
        return _Search(placement, network, facts, settings, room, together).run()
    if not (placement.fit and facts.hardware.discrete and sizing.wanted_bytes(network)):
        return Fit(placement, network, settings)
    memory_plan = affordable_plan(network, facts, settings, room)
    memory_plan = _with_expert_cache(memory_plan, room, together)
    shortage = report.shortage_of(memory_plan, room, placement.how_to_fit(facts))
    return Fit(placement, network, memory_plan.settings.pinned(), memory_plan, shortage)


def _with_expert_cache(memory_plan: MemoryPlan, room: Room, together: Together) -> MemoryPlan:
    spare_bytes = division.spare_for_expert_cache(memory_plan, _spare_by_card(memory_plan, room, together))
    return with_default_expert_cache(memory_plan, spare_bytes)


def _spare_on_cards(memory_plan: MemoryPlan, room: Room, together: Together, with_margin: bool = True) -> int:
    """Return what the cards have left. If one is short of memory, the others' spare bytes do not help it."""
    on_cards = _spare_by_card(memory_plan, room, together, with_margin)
    return sum(min(nbytes, 0) for nbytes in on_cards) or sum(on_cards)


def _spare_by_card(memory_plan: MemoryPlan, room: Room, together: Together, with_margin: bool = True) -> list[int]:
    first, *others = (
        memory_plan if each == memory_plan.settings else MemoryPlan(memory_plan.network, memory_plan.facts, each)
        for each in together(memory_plan.settings)
    )
    spare = spare_by_device(first, draft_plan(memory_plan), room, with_margin)
    on_cards = []
    for index, plan in enumerate(first.per_device):
        beside = [other.per_device[index] for other in others]
        if not plan.shard.is_host:
            on_cards.append(spare[index] - sum(each.kv_bytes + each.workspace_bytes for each in beside))
    return on_cards


class _Search:
    def __init__(
        self,
        placement: Placement,
        network: Network,
        facts: DeviceFacts,
        settings: ContextSettings,
        room: Room,
        together: Together,
    ) -> None:
        self._network = network
        self._facts = facts
        self._room = room
        self._together = together
        self._asked = settings
        self._settings = _shortest(network, settings)
        self._whole = MemoryPlan(network, facts, self._settings)
        self._steps = Steps(placement, self._whole)
        self._networks = {0: network}

    def run(self) -> Fit:
        # No weight leaves the card only for the sake of a margin that nobody asked for.
        if self._spare_bytes(self._whole, with_margin=bool(self._asked.fit_target)) >= 0:
            placement = self._steps.placements[0]
            placement.note_unused(self._network, self._facts, Offload())
            return Fit(placement, self._network, self._asked)
        if exact_ends_pay(self._whole):  # Otherwise a large batch would count against them, and they would be dropped.
            self._settings = self._settings.with_kv_exact(self._settings.kv_exact)
        missing_bytes = -self._spare_bytes(self._whole)
        self._steps.expert_cache_share = self._expert_cache_share(missing_bytes)
        trial = self._fastest(self._steps.first_that_frees(missing_bytes))
        return self._accept(trial) if trial else self._last_resort()

    def _expert_cache_share(self, missing_bytes: int) -> float:
        """More experts leave to make room for their cache, unless the user has sized it or the host would run short."""
        share = sizing.wanted_share(self._network)
        is_failed = sizing.VARIANT in self._facts.tuning.rejected
        host_bytes = (missing_bytes + _HOST_SLACK_BYTES) / (1 - share)
        if self._asked.moe_cache_mib is not None or is_failed or host_bytes > host_os.available_memory():
            return 0.0
        return share

    def _fastest(self, guess: int) -> _Trial | None:
        """Find the step and the batch size. A large batch is worth more weights off the card."""
        steps = self._steps
        if guess <= steps.last_free:
            if trial := self._least(self._settings, guess, steps.last_free):
                return trial
            guess = steps.last_free + 1
        if guess <= steps.last_with_all_layers:
            for n_ubatch in self._streaming_batches(steps.weights_bytes(guess)):
                larger = replace(self._settings, n_ubatch=n_ubatch)
                # A batch past the usual limit must leave the cache of experts its share, so some experts must stay.
                last = steps.last_of_experts - 1 if n_ubatch > LARGEST_DEFAULT_N_UBATCH else steps.last_with_all_layers
                if trial := self._least(larger, guess, last):
                    return trial
        trial = self._least(self._settings, guess, steps.last)
        if trial and trial.step > steps.last_with_all_layers:
            return self._with_larger_batch(trial)
        return trial

    def _with_larger_batch(self, trial: _Trial) -> _Trial:
        """Where whole layers must leave anyway, a few more may leave for a batch that streams all the rest faster."""
        steps = self._steps
        last = min(trial.step + int(_LAYERS_FOR_A_BATCH * len(self._network.states)), steps.last)
        for n_ubatch in self._streaming_batches(steps.weights_bytes(trial.step)):
            if larger := self._least(replace(self._settings, n_ubatch=n_ubatch), last, last):
                return larger
        return trial

    def _streaming_batches(self, offloaded_bytes: int) -> list[int]:
        """List the batches above the usual size that are worth their memory, the largest first.

        Each offloaded weight crosses the link once for a batch, whatever its size.
        """
        enough = tokens_as_slow_as_the_link(self._network, offloaded_bytes) / _LINK_SHARE
        if self._network.experts:
            enough = max(enough, _SMALLEST_MOE_BATCH)
        sizes = larger_batches(self._network, self._facts, self._settings, offloaded_bytes)
        return [size for size in sizes if size < 2 * enough]

    def _least(self, settings: ContextSettings, guess: int, last: int) -> _Trial | None:
        """Return the first step up to `last` that fits with these settings, if any does."""
        steps = self._steps
        best = None
        lowest = 1
        highest = last
        while lowest <= highest:
            trial = self._try(min(max(guess, lowest), highest), settings)
            guess = steps.first_that_frees(steps.freed_bytes(trial.step) - trial.spare_bytes)
            if trial.spare_bytes < 0:
                lowest = trial.step + 1
                continue
            best = trial
            highest = trial.step - 1
            if guess > highest:
                break
        return best

    def _try(self, step: int, settings: ContextSettings) -> _Trial:
        if step > self._steps.last_free:  # The search has chosen the batch size.
            settings = replace(settings, n_ubatch_limit=None)
        network, settings = self._declared(step, settings)
        memory_plan = MemoryPlan(network, self._facts, settings)
        reserved_bytes = self._steps.reserved_bytes(step)
        placement = self._steps.placements[step]
        if placement.chooses_split:
            spare = _spare_by_card(memory_plan, self._room, self._together)
            memory_plan = division.balanced(placement, memory_plan, spare, reserved_bytes)
            self._networks[step] = memory_plan.network
        return _Trial(step, memory_plan, self._spare_bytes(memory_plan) - reserved_bytes)

    def _declared(self, step: int, settings: ContextSettings) -> tuple[Network, ContextSettings]:
        if step not in self._networks:
            self._networks[step] = self._steps.placements[step].shard_for(self._network.weights.file, self._facts)
        network = self._networks[step]
        return network, division.settings_on(network, settings)

    def _spare_bytes(self, memory_plan: MemoryPlan, with_margin: bool = True) -> int:
        return _spare_on_cards(memory_plan, self._room, self._together, with_margin)

    def _accept(self, trial: _Trial) -> Fit:
        """Give what the step leaves over to the sizes that the user has left open."""
        memory_plan = trial.memory_plan
        network = memory_plan.network
        settings = memory_plan.settings
        if self._asked.n_ctx_limit == "memory" and settings.n_ctx < self._longest_asked:
            reserved_bytes = self._steps.reserved_bytes(trial.step)

            def room(plan: MemoryPlan) -> int:
                return self._room(plan) - sizing.share_of(plan.network, network, reserved_bytes)

            lengths = ContextLengths(network, self._facts, replace(settings, n_ctx=self._asked.n_ctx), room)
            n_ctx = max(settings.n_ctx, lengths.longest(settings.type_k, settings.type_v))
            memory_plan = MemoryPlan(network, self._facts, settings.with_n_ctx(n_ctx))
        return self._finish(trial.step, memory_plan)

    def _last_resort(self) -> Fit:
        """Give up the margin, the usual batch size and the optional parts, if that is what it takes."""
        step = self._steps.last_with_all_layers
        settings = _shortest(self._network, self._asked)
        if self._steps.placements[step].chooses_split:
            self._try(step, settings)  # It finds the step's cuts.
        network, settings = self._declared(step, settings)
        return self._finish(step, MemoryPlan(network, self._facts, settings), keeps_margin=False)

    def _finish(self, step: int, memory_plan: MemoryPlan, keeps_margin: bool = True) -> Fit:
        network = memory_plan.network
        settings = memory_plan.settings
        placement = division.with_cuts_of(network, self._steps.placements[step])
        memory_plan = with_affordable_defaults(memory_plan, self._room)
        if sizing.wanted_bytes(network):
            memory_plan = _with_expert_cache(memory_plan, self._room, self._together)
        shortage = report.shortage_of(memory_plan, self._room)
        if not shortage and not keeps_margin:
            spare_bytes = self._spare_bytes(memory_plan, with_margin=False)
            if spare_bytes < 0:
                shortage = report.too_many_contexts(memory_plan, len(self._together(settings)), -spare_bytes)
            elif settings.fit_target and self._spare_bytes(memory_plan) < 0:
                shortage = report.missed_target(memory_plan, spare_bytes)
        if not shortage and step:
            is_cut = self._asked.n_ctx_limit == "memory" and settings.n_ctx < self._longest_asked
            missing_bytes = -self._spare_bytes(self._whole, with_margin=bool(settings.fit_target))
            note(report.summary(placement, memory_plan, self._whole, missing_bytes, is_cut))
        return Fit(placement, network, memory_plan.settings.pinned(), memory_plan, shortage)

    @property
    def _longest_asked(self) -> int:
        return min(self._asked.n_ctx, self._network.n_ctx_train)


def _shortest(network: Network, settings: ContextSettings) -> ContextSettings:
    """Return the settings with the context that there must be room for. No weight leaves for more than that."""
    if settings.n_ctx_limit is None:
        return settings
    n_ctx = min(settings.n_ctx, network.n_ctx_train)
    if settings.n_ctx_limit == "memory":
        n_ctx = min(n_ctx, settings.fit_ctx)
    return settings.with_n_ctx(n_ctx)
