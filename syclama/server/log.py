"""Writes the server's log. No text of a prompt or an answer goes into it, and no API key."""

from collections import abc
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic

from sycl_backend import format_bytes
from syclama.generation import Sequence
from syclama.llm.engine import NO_LIMIT, Engine
from syclama.server.errors import HttpError
from syclama.server.formatter import timings

_MAX_LINE_LENGTH = 600
_MAX_REMEMBERED_WARNINGS = 200
_SECONDS_BETWEEN_REPEATS = 60


class Log:
    """Formats each kind of log line. A `label` names a request, as in `#7 POST /v1/messages`."""

    def __init__(self, write_line: Callable[[str], None]) -> None:
        self._write_line = write_line
        self._last_warned: dict[str, float] = {}

    def line(self, text: str) -> None:
        """Write one line. What a client sent cannot start another, or reach the terminal as control characters."""
        printable = "".join(char if char.isprintable() else "?" for char in text[:_MAX_LINE_LENGTH])
        # A log that has lost its reader is no reason to stop serving.
        with suppress(OSError):
            self._write_line(printable)

    def warn(self, text: str) -> None:
        """Write a warning, unless the same one was written within the last minute."""
        now = monotonic()
        if text in self._last_warned and now - self._last_warned[text] < _SECONDS_BETWEEN_REPEATS:
            return
        if len(self._last_warned) >= _MAX_REMEMBERED_WARNINGS:
            self._last_warned.clear()
        self._last_warned[text] = now
        self.line(f"warning: {text}")

    def settings(self, engine: Engine, name: str) -> None:
        memory_plan = engine.memory_plan
        settings = memory_plan.settings
        drafts = engine.draft_source or "none"
        self.line(
            f"model: {name}, context {settings.n_ctx}, {settings.n_slots} slots, batch {settings.n_ubatch}, "
            f"cache {settings.type_k}/{settings.type_v}, attention {settings.policy.mode}, drafts: {drafts}"
        )
        weights = format_bytes(sum(plan.weights_bytes for plan in memory_plan.per_device))
        if mapped_bytes := sum(plan.network.weights.mapped.nbytes for plan in memory_plan.per_device):
            weights += f" and {format_bytes(mapped_bytes)} mapped"
        kv_cache = format_bytes(sum(plan.kv_bytes for plan in memory_plan.per_device))
        workspace = format_bytes(sum(plan.workspace_bytes for plan in memory_plan.per_device))
        limit = engine.max_host_cache_bytes
        cache_ram = "no limit" if limit == NO_LIMIT else format_bytes(limit)
        self.line(f"memory: weights {weights}, cache {kv_cache}, workspace {workspace}; --cache-ram: {cache_ram}")

    def ignored_fields(self, path: str, fields: Iterable[str]) -> None:
        names = sorted({name[:60] for name in fields})[:16]
        if names:
            self.warn(f"{path} does not honour {', '.join(names)}")

    def prefill_progress(self, label: str, sequence: Sequence) -> None:
        text = f"{label}: prompt at {sequence.n_evaluated} of {sequence.n_prompt} tokens"
        n_prefilled = sequence.n_evaluated - (sequence.n_cached or 0)
        milliseconds = timings(sequence)["prompt_ms"]
        if n_prefilled > 0 and milliseconds:
            text += f", {1e3 * n_prefilled / milliseconds:.0f} tokens/s"
        self.line(text)

    def request_failed(self, label: str, error: HttpError) -> None:
        self.line(f"{label} {error.status}: {error.log_message}")

    def request_finished(self, label: str, sequences: abc.Sequence[Sequence]) -> None:
        """Write a request's token counts, summed over its sequences, and the speeds of the fastest."""
        all_timings = [timings(sequence) for sequence in sequences]
        n_prefilled = sum(each["prompt_n"] for each in all_timings)
        n_cached = sum(each["cache_n"] for each in all_timings)
        prefill_speed = max(each["prompt_per_second"] for each in all_timings)
        prefill = (
            f"prompt {n_prefilled + n_cached} tokens, {n_cached} cached, {n_prefilled} new at {prefill_speed:.1f}/s"
        )

        n_generated = sum(each["predicted_n"] for each in all_timings)
        decode_speed = max(each["predicted_per_second"] for each in all_timings)
        decode = f"generated {n_generated} at {decode_speed:.1f}/s"
        n_drafted = sum(sequence.n_drafted for sequence in sequences)
        if n_drafted:
            n_accepted = sum(sequence.n_accepted for sequence in sequences)
            decode += f", {n_accepted} of {n_drafted} drafts right"

        attention_paths = dict.fromkeys(path for sequence in sequences for path in sequence.attention_paths)
        attention = "+".join(attention_paths) or "none"
        finish_reason = sequences[-1].finish_reason or "cancelled"
        self.line(f"{label}: {prefill}; {decode}; attention {attention}; {finish_reason}")
