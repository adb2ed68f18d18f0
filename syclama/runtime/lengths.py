"""The longest context that fits in memory, with one cache type or another."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from dequant import F16, Format, cache_format
from sycl_backend import DeviceFacts, Error, ceil_div, format_bytes
from syclama.layers.network import Network
from syclama.notices import note
from syclama.options import LONGEST_CONTEXT, Preferred, default
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.settings import ContextSettings

Room = Callable[[MemoryPlan], int]  # the bytes that a device has for a cache and workspace
_STEP = 256  # tokens
_SMALLER_CACHES = ("q8_0", "q4_0")
_MARGIN_BYTES, _MARGIN_SHARE = 512 << 20, 0.05  # for the runtime, the driver, and other programs


def _longest(settings: ContextSettings, fits: Callable[[ContextSettings], bool]) -> int:
    """Up to that of `settings`, or 0 if they do not suit the model."""

    def too_long(steps: int) -> bool:
        try:
            return not fits(settings.with_n_ctx(min(steps * _STEP, settings.n_ctx)))
        except Error:
            return True

    most = ceil_div(settings.n_ctx, _STEP)
    return _STEP * bisect_left(range(1, most), True, key=too_long) if too_long(most) else int(settings.n_ctx)


def _smaller_caches(settings: ContextSettings) -> list[ContextSettings]:
    formats, bits = map(cache_format, _SMALLER_CACHES), settings.type_k.bits + settings.type_v.bits
    return [replace(settings, type_k=format, type_v=format) for format in formats if 2 * format.bits < bits]


def _flags(n_ctx: int, settings: ContextSettings) -> str:
    return f"-c {n_ctx} -ctk {settings.type_k} -ctv {settings.type_v}"


def what_would_fit(memory_plan: MemoryPlan, room: int) -> str:
    """Advice for a cache and workspace that may take `room` bytes."""
    own = (
        replace(memory_plan.settings, kv_exact=0)
        if isinstance(memory_plan.settings.kv_exact, Preferred)
        else memory_plan.settings
    )

    def fits(settings: ContextSettings) -> bool:
        other = MemoryPlan(memory_plan.network, memory_plan.facts, settings)
        return other.kv_bytes + other.workspace_bytes <= room

    choices = [_flags(size, each) for each in (own, *_smaller_caches(own)) if (size := _longest(each, fits))]
    if choices:
        return f"the largest {'contexts that fit are' if choices[1:] else 'context that fits is'} {', '.join(choices)}"
    weights = format_bytes(memory_plan.weights_bytes)
    remedy = "use a smaller quantization of the model" + ", -ngl or --cpu-moe" * (
        memory_plan.facts.hardware.kind == "gpu"
    )
    return f"no context fits beside its {weights} of weights; {remedy}"


class Lengths:
    """Of one model on its devices, with `settings` whose cache types and size may vary."""

    def __init__(self, network: Network, facts: DeviceFacts, settings: ContextSettings, room: Room) -> None:
        self._network, self._facts, self._room = network, facts, room
        self._settings = settings.with_n_ctx(min(settings.n_ctx, network.n_ctx_train))
        self._usual = min(self._settings.n_ctx, default("n_ctx"))
        plain = replace(self._settings, type_k=F16, type_v=F16)
        plain = plain.with_n_ctx(max(self._usual, plain.n_ubatch))
        self._like = MemoryPlan(network, facts, plain)
        self._draft_like = MemoryPlan(plain.draft, facts, plain.for_draft()) if plain.draft else None

    def _fits(self, settings: ContextSettings, with_margin: bool) -> bool:
        """With a margin, an estimate will do."""
        memory_plan = MemoryPlan(self._network, self._facts, settings, like=self._like if with_margin else None)
        for own in memory_plan.per_device:
            needed, free = own.kv_bytes + own.workspace_bytes, self._room(own)
            if not own.facts.hardware.discrete:  # the other ranks take theirs from the same memory
                needed += (own.shard.size - 1) * (needed + own.unloaded_bytes)
            if own is memory_plan and settings.draft:
                draft = MemoryPlan(settings.draft, own.facts, settings.for_draft(), like=self._draft_like)
                needed += draft.unloaded_bytes + draft.kv_bytes + draft.workspace_bytes
            if needed + with_margin * max(_MARGIN_BYTES, int(_MARGIN_SHARE * free)) > free:
                return False
        return True

    def longest(self, type_k: Format, type_v: Format) -> int:
        """A short context may use the margin that a long one leaves."""
        settings = replace(self._settings, type_k=type_k, type_v=type_v)
        if (size := _longest(settings, partial(self._fits, with_margin=True))) >= self._usual:
            return size
        if min(self._room(own) for own in self._like.per_device) <= 0:
            return 0
        return _longest(settings.with_n_ctx(self._usual), partial(self._fits, with_margin=False))


def sized_to_fit(network: Network, facts: DeviceFacts, settings: ContextSettings, room: Room) -> ContextSettings:
    """For a context size that is only preferred. If none fits, loading says why, or makes do with less beside it."""
    lengths, most = Lengths(network, facts, settings, room), min(settings.n_ctx, network.n_ctx_train)
    if 0 < (size := lengths.longest(settings.type_k, settings.type_v)) < most:
        others = ((lengths.longest(each.type_k, each.type_v), each) for each in _smaller_caches(settings))
        longer = " or ".join(_flags(*other) for other in others if other[0] > size)
        note(f"the context is {size} tokens, the most that fits in memory" + f"; {longer} would fit too" * bool(longer))
    elif size and settings.n_ctx == LONGEST_CONTEXT:
        note(f"the context is {size} tokens, all that the model was trained for")
    return settings.with_n_ctx(size or min(most, default("n_ctx")))
