"""The server's log. No text of a prompt or an answer goes into it, and no key."""

from collections import abc
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic

from sycl_backend import format_bytes
from syclama.generation import Sequence
from syclama.llm.engine import NO_LIMIT, Engine
from syclama.server.errors import HttpError
from syclama.server.shapes import timings

_MOST_WARNINGS, _SECONDS_BETWEEN_REPEATS = 200, 60


class Log:
    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell, self._warned = tell, dict[str, float]()

    def line(self, text: str) -> None:
        """A client's words cannot start a line of their own, or reach the terminal as controls."""
        with suppress(OSError):  # a log that has lost its reader is no reason to stop
            self._tell("".join(char if char.isprintable() else "?" for char in text[:600]))

    def warn(self, text: str) -> None:
        """At most once a minute."""
        if monotonic() - self._warned.get(text, -_SECONDS_BETWEEN_REPEATS) >= _SECONDS_BETWEEN_REPEATS:
            if len(self._warned) >= _MOST_WARNINGS:
                self._warned.clear()
            self._warned[text] = monotonic()
            self.line(f"warning: {text}")

    def settings(self, engine: Engine, name: str) -> None:
        memory_plan = engine.memory_plan
        settings = memory_plan.settings
        drafts = engine.draft_source or "none"
        self.line(
            f"model: {name}, context {settings.n_ctx}, {settings.n_slots} slots, batch {settings.n_ubatch}, "
            f"cache {settings.type_k}/{settings.type_v}, attention {settings.policy.mode}, drafts: {drafts}"
        )
        sizes = (
            sum(getattr(own, f"{part}_bytes") for own in memory_plan.per_device)
            for part in ("weights", "kv", "workspace")
        )
        weights, cache, workspace = map(format_bytes, sizes)
        limit = engine.max_host_cache_bytes
        spare = "no limit" if limit == NO_LIMIT else format_bytes(limit)
        self.line(f"memory: weights {weights}, cache {cache}, workspace {workspace}; --cache-ram: {spare}")

    def refused(self, what: str, refusal: HttpError) -> None:
        self.line(f"{what} {refusal.status}: {refusal.reason}")

    def left_out(self, what: str, fields: Iterable[str]) -> None:
        if names := sorted({name[:60] for name in fields})[:16]:
            self.warn(f"{what} does not honour {', '.join(names)}")

    def reading(self, what: str, sequence: Sequence) -> None:
        figures, done = timings(sequence), sequence.n_evaluated - (sequence.n_cached or 0)
        speed = f", {1e3 * done / figures['prompt_ms']:.0f} tokens/s" if done > 0 and figures["prompt_ms"] else ""
        self.line(f"{what}: prompt at {sequence.n_evaluated} of {sequence.n_prompt} tokens{speed}")

    def answered(self, what: str, sequences: abc.Sequence[Sequence]) -> None:
        figures, paths = (
            [timings(sequence) for sequence in sequences],
            {path: None for sequence in sequences for path in sequence.attention_paths},
        )
        prompt, cached, generated = (
            sum(each[key] for each in figures) for key in ("prompt_n", "cache_n", "predicted_n")
        )
        speeds = [max(each[f"{name}_per_second"] for each in figures) for name in ("prompt", "predicted")]
        drafted, accepted = (
            sum(sequence.n_drafted for sequence in sequences),
            sum(sequence.n_accepted for sequence in sequences),
        )
        self.line(
            f"{what}: prompt {prompt + cached} tokens, {cached} cached, {prompt} new at {speeds[0]:.1f}/s; "
            f"generated {generated} at {speeds[1]:.1f}/s{f', {accepted} of {drafted} drafts right' * bool(drafted)}; "
            f"attention {'+'.join(paths) or 'none'}; {sequences[-1].finish_reason or 'cancelled'}"
        )
