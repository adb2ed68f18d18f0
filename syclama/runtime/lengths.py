"""Finding the longest context that fits in memory, with one cache type or another, by a search over memory plans."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from dequant import F16, Format, cache_format
from sycl_backend import DeviceFacts, Error, ceil_div, format_bytes, round_up
from syclama.layers.network import Network
from syclama.notices import note
from syclama.options import LONGEST_CONTEXT
from syclama.runtime.batch_size import larger_batches
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.room import Room, spare_bytes
from syclama.runtime.settings import ContextSettings

_STEP_TOKENS = 256
_MAX_INTERPOLATIONS = 8  # A search that has not ended by then goes on by bisection.
_SMALLER_CACHES = ("q8_0", "q4_0")
# A context that is sized to fit keeps this much of its length, and may give the rest to a larger batch.
_KEPT_FRACTION = 0.9


class _PlansByLength:
    """Makes exact plans, which cannot run. Scratch sizes do not depend on the length, so they are found only once."""

    def __init__(self, network: Network, facts: DeviceFacts) -> None:
        self._network = network
        self._facts = facts
        self._first_plans: dict[ContextSettings, MemoryPlan] = {}

    def plan(self, settings: ContextSettings) -> MemoryPlan:
        key = replace(settings, n_ctx=0)
        memory_plan = MemoryPlan(self._network, self._facts, settings, like=self._first_plans.get(key))
        self._first_plans.setdefault(key, memory_plan)
        return memory_plan


class ContextLengths:
    """Finds the longest contexts of one model on its devices, up to `settings.n_ctx` and the training length."""

    def __init__(self, network: Network, facts: DeviceFacts, settings: ContextSettings, room: Room) -> None:
        self._network = network
        self._facts = facts
        self._measure_room = room
        self._room_by_network: dict[Network, int] = {}
        self._settings = settings.with_n_ctx(min(settings.n_ctx, network.n_ctx_train))
        self._short_n_ctx = min(self._settings.n_ctx, settings.fit_ctx)
        # Planning a forward pass is slow. One plan for each batch size lends its scratch sizes to estimates.
        self._base_plans: dict[tuple[Network, int], MemoryPlan] = {}
        self._exact_plans = _PlansByLength(network, facts)

    def _room(self, memory_plan: MemoryPlan) -> int:
        """Ask each device only once. That is quicker, and all lengths are then judged by the same free memory."""
        if memory_plan.network not in self._room_by_network:
            self._room_by_network[memory_plan.network] = self._measure_room(memory_plan)
        return self._room_by_network[memory_plan.network]

    def longest(self, type_k: Format, type_v: Format) -> int:
        """Return the longest context, or 0. A long one must leave a margin of memory, and a short one may use it."""
        settings = replace(self._settings, type_k=type_k, type_v=type_v)
        if min(self._room(plan) for plan in self._base_plan(self._network, settings).per_device) <= 0:
            return 0
        n_ctx = self._longest_with_margin(settings)
        if n_ctx >= self._short_n_ctx:
            return n_ctx
        return _longest(settings.with_n_ctx(self._short_n_ctx), partial(self._spare_bytes, with_margin=False))

    def _longest_with_margin(self, settings: ContextSettings) -> int:
        """Return the longest context that leaves room for a larger default batch, if that shortens it only a little."""
        spare = partial(self._spare_bytes, with_margin=True)
        n_ctx = _longest(settings, spare)
        shortest = max(self._short_n_ctx, round_up(int(_KEPT_FRACTION * n_ctx), _STEP_TOKENS))
        if n_ctx < shortest:
            return n_ctx
        for n_ubatch in larger_batches(self._network, self._facts, settings):
            larger = replace(settings, n_ubatch=n_ubatch)
            if spare(larger.with_n_ctx(shortest)) >= 0:
                return _longest(larger, spare)
        return n_ctx

    def _base_plan(self, network: Network, settings: ContextSettings) -> MemoryPlan:
        key = (network, settings.n_ubatch)
        if key not in self._base_plans:
            f16 = replace(settings, type_k=F16, type_v=F16)
            f16 = f16.with_n_ctx(max(self._short_n_ctx, f16.n_ubatch))
            self._base_plans[key] = MemoryPlan(network, self._facts, f16)
        return self._base_plans[key]

    def _estimate(self, network: Network, settings: ContextSettings) -> MemoryPlan:
        return MemoryPlan(network, self._facts, settings, like=self._base_plan(network, settings))

    def _spare_bytes(self, settings: ContextSettings, with_margin: bool) -> int:
        """With a margin an estimate will do, and without one the plan is exact."""
        memory_plan = self._estimate(self._network, settings) if with_margin else self._exact_plans.plan(settings)
        draft = self._estimate(settings.draft, settings.for_draft()) if settings.draft else None
        return spare_bytes(memory_plan, draft, self._room, with_margin)


def sized_to_fit(network: Network, facts: DeviceFacts, settings: ContextSettings, room: Room) -> ContextSettings:
    """Return the settings with the longest context that fits, and tell the user of it.

    If none fits, they get a short one. Loading then drops a default to make room for it, or says what would fit.
    """
    lengths = ContextLengths(network, facts, settings, room)
    most = min(settings.n_ctx, network.n_ctx_train)
    n_ctx = lengths.longest(settings.type_k, settings.type_v)
    if 0 < n_ctx < most:
        longer = []
        for smaller in _smaller_caches(settings):
            other_n_ctx = lengths.longest(smaller.type_k, smaller.type_v)
            if other_n_ctx > n_ctx:
                longer.append(_flags(other_n_ctx, smaller))
        advice = f"; {' or '.join(longer)} would fit too" if longer else ""
        note(f"the context is {n_ctx} tokens, the most that fits in memory{advice}")
    elif n_ctx and settings.n_ctx == LONGEST_CONTEXT:
        note(f"the context is {n_ctx} tokens, all that the model was trained for")
    return settings.with_n_ctx(n_ctx or min(most, settings.fit_ctx))


def what_would_fit(memory_plan: MemoryPlan, room: int) -> str:
    """Return advice, as flags, for a plan whose cache and workspace may take only `room` bytes."""
    settings = memory_plan.settings
    if settings.may_drop_kv_exact:
        settings = settings.with_kv_exact(0)
    plans = _PlansByLength(memory_plan.network, memory_plan.facts)

    def spare(other_settings: ContextSettings) -> int:
        other = plans.plan(other_settings)
        return room - other.kv_bytes - other.workspace_bytes

    choices = []
    for candidate in (settings, *_smaller_caches(settings)):
        if room > 0 and (n_ctx := _longest(candidate, spare)):
            choices.append(_flags(n_ctx, candidate))
    if len(choices) > 1:
        return f"the largest contexts that fit are {', '.join(choices)}"
    if choices:
        return f"the largest context that fits is {choices[0]}"
    remedy = "use a smaller quantization of the model"
    return f"no context fits beside its {format_bytes(memory_plan.weights_bytes)} of weights; {remedy}"


def _longest(settings: ContextSettings, spare: Callable[[ContextSettings], int]) -> int:
    """Return the longest context up to `settings.n_ctx` that leaves `spare` bytes of 0 or more.

    It is 0 if the settings do not suit the model. Lengths are counted in steps.
    """
    most_steps = ceil_div(settings.n_ctx, _STEP_TOKENS)
    fitting = 0
    too_long = most_steps + 1
    measured: list[tuple[int, int]] = []
    n_steps = most_steps
    while too_long - fitting > 1:
        try:
            spare_now = spare(settings.with_n_ctx(min(n_steps * _STEP_TOKENS, settings.n_ctx)))
            measured.append((n_steps, spare_now))
        except Error:
            spare_now = -1
            measured.clear()
        if spare_now >= 0:
            fitting = n_steps
        else:
            too_long = n_steps
        n_steps = _next_length(measured, fitting, too_long)
    return min(fitting * _STEP_TOKENS, settings.n_ctx)


def _next_length(measured: list[tuple[int, int]], fitting: int, too_long: int) -> int:
    """Return the length to try between those two, given the (length, spare bytes) of the tries so far.

    Memory grows almost in proportion to the length, so the line through the last two tries nearly finds the answer.
    """
    middle = (fitting + too_long) // 2
    if not 2 <= len(measured) <= _MAX_INTERPOLATIONS:
        return middle
    (length_before, spare_before), (length, spare) = measured[-2:]
    bytes_per_step = (spare_before - spare) / (length - length_before)
    if bytes_per_step <= 0:
        return middle
    return min(max(length + int(spare // bytes_per_step), fitting + 1), too_long - 1)


def _smaller_caches(settings: ContextSettings) -> list[ContextSettings]:
    """Return the settings with each usual cache type that takes less memory than their own."""
    bits = settings.type_k.bits + settings.type_v.bits
    formats = [cache_format(name) for name in _SMALLER_CACHES]
    return [replace(settings, type_k=format, type_v=format) for format in formats if 2 * format.bits < bits]


def _flags(n_ctx: int, settings: ContextSettings) -> str:
    return f"-c {n_ctx} -ctk {settings.type_k} -ctv {settings.type_v}"
