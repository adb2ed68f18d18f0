"""The engine's step: schedule, encode images, draft, run one batch, sample, and finish the sequences that are done.

Only one thread may use an `EngineCore` at a time. `Loop` sees to that.

On a GPU a step without drafts also queues the next batch, from the tokens that the device predicts, before it waits for
its own. That batch "runs ahead". A sequence that ends, or samples another token, is taken out of it again.
"""

from collections import Counter
from contextlib import suppress
from time import perf_counter

import numpy as np

from sycl_backend import Error
from syclama.generation.batch_runner import BatchEntry, BatchRunner, RunningBatch
from syclama.generation.draft_length import DraftLengthController
from syclama.generation.drafter import Drafter
from syclama.generation.image_encoding import ImageEncoding
from syclama.generation.scheduler import Schedule, Scheduler
from syclama.generation.sequence import FinishReason, Sequence
from syclama.logits import Logits
from syclama.runtime.encoder import EncoderRunner
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.pending import resolved

# A chat template often rewrites this many of a prompt's last tokens when it renders the next turn.
_REWRITTEN_TOKENS = 8
# A cancelled prompt stays in the prefix cache from this many tokens on, since its client may well ask again.
_MIN_RESUMABLE_TOKENS = 256


class EngineCore:
    """Generates for many sequences with continuous batching, one batch a step."""

    def __init__(
        self,
        executor: ModelExecutor,
        drafter: Drafter | None = None,
        host_bytes: int = 0,
        n_rewritten: int = _REWRITTEN_TOKENS,
        encoder: EncoderRunner | None = None,
    ) -> None:
        """Prefixes that are evicted from the device may use `host_bytes` of host memory. Images need an `encoder`."""
        self.executor = executor
        self.cache = executor.cache
        self.cache.configure_prefix_cache(host_bytes, n_rewritten)
        self._settings = executor.memory_plan.settings
        self.scheduler = Scheduler(self.cache, self._settings, executor.memory_plan.network.is_encoder)
        self.images = ImageEncoding(encoder, self.cache) if encoder else None
        self._runner = BatchRunner(executor, self.images)
        self._ahead: RunningBatch | None = None  # The cache already counts this batch's tokens.
        self.drafter = drafter
        self.draft_length: DraftLengthController | None = None
        if drafter and self._settings.n_draft:
            self.draft_length = DraftLengthController(self._settings.n_draft, drafter.guesses_at_once)
        # The keys are prompt_tokens, cached_tokens, generated_tokens, drafted_tokens, accepted_tokens, preemptions and
        # encoded_tiles.
        self.counters = Counter[str]()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    @property
    def unfinished(self) -> list[Sequence]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)
        if error := self.scheduler.why_refused(sequence):
            self.fail(sequence, error)

    def run_to_end(self, sequence: Sequence) -> None:
        """Add `sequence`, take steps until it has finished, and raise its error if it has one."""
        self.add(sequence)
        try:
            while not sequence.finish_reason:
                self.step()
        finally:
            if sequence in self.unfinished:
                self.finish(sequence, "cancelled")
        if sequence.error:
            raise sequence.error

    def step(self) -> None:
        try:
            self._step()
        except BaseException:
            # Whatever a callback raised, each sequence must keep one unevaluated token to continue from.
            self._ahead = None
            for sequence in self.scheduler.running:
                self.cache.truncate(len(sequence.tokens) - 1, sequence.seq_id)
            raise

    def _step(self) -> None:
        self.finish_cancelled()
        began = perf_counter()
        ahead = self._ahead
        self._ahead = None
        if ahead and ahead.entries:
            self._finish_batch(ahead, began)
            return
        schedule = self.scheduler.schedule()
        self._count_admissions(schedule)
        prefill = self._encode_images(schedule.prefill, began)

        drafting_began = perf_counter()
        drafts = self._propose_drafts(schedule)
        drafting_ended = perf_counter()

        # Decoding comes first, since a recurrent state can undo a rejected draft only in a batch's first rows.
        entries = {}
        for sequence in schedule.decoding:
            entries[sequence] = self._runner.entry(sequence, 1, drafts.get(sequence, []), self.drafter)
        for sequence, count in prefill.items():
            entries[sequence] = self._runner.entry(sequence, count, [], self.drafter)
        self._run_batch(entries, began)
        self._release_embeddings()

        if self.draft_length and entries and not schedule.prefill:
            lengths = [len(entry.draft) for entry in entries.values()]
            self.draft_length.record_step(lengths, drafting_ended - drafting_began, perf_counter() - drafting_ended)

    def _count_admissions(self, schedule: Schedule) -> None:
        self.counters["preemptions"] += schedule.admitted.n_preempted
        for sequence in schedule.admitted.new:
            self.counters["prompt_tokens"] += sequence.n_prompt
            self.counters["cached_tokens"] += sequence.n_cached or 0

    def _encode_images(self, prefill: dict[Sequence, int], began: float) -> dict[Sequence, int]:
        """Encode one tile, if any of `prefill` needs it. Return the part that has all its embeddings."""
        images = self.images
        chosen = images.whose_turn(prefill) if images else None
        if not images or not chosen:
            return prefill
        chosen.times.setdefault("began", began)
        try:
            images.encode_next(chosen, prefill[chosen])
            self.counters["encoded_tiles"] += 1
        except Error as error:
            self.fail(chosen, error)
        return {
            sequence: count
            for sequence, count in prefill.items()
            if not sequence.finish_reason and not images.missing(sequence, count)
        }

    def _release_embeddings(self) -> None:
        if self.images:
            self.images.release(self.scheduler.running, self.scheduler.waiting)

    def _propose_drafts(self, schedule: Schedule) -> dict[Sequence, list[int]]:
        if not self.drafter or not schedule.decoding:
            return {}
        n_sequences = len(schedule.decoding)
        if self.draft_length:
            length = self.draft_length.length(n_sequences)
            if self.drafter.weighs_guesses:
                self.drafter.costs = self.draft_length.costs(n_sequences)
                if length and self.drafter.costs:
                    length = self._settings.n_draft
        else:  # The settings give no limit for this drafter, so only the batch limits it.
            length = self._settings.n_draft or self._settings.n_ubatch
        # Both limits leave one spare. A sequence needs a row for its own last token, and a step yields one token more
        # than the guesses that it accepts.
        length = min(length, schedule.n_decode_rows // n_sequences - 1)
        limits = {}
        for sequence in schedule.decoding:
            limit = min(length, sequence.n_remaining(self._settings.n_ctx) - 1)
            if limit > 0:
                limits[sequence] = limit
        return self.drafter.propose(limits)

    def _run_batch(self, entries: dict[Sequence, BatchEntry], began: float) -> None:
        """Run the model and use its results. Sequences that are preempted to make room are removed from `entries`."""
        n_rows = {sequence: len(entry.input.tokens) for sequence, entry in entries.items()}
        for preempted in self.scheduler.make_room(n_rows):
            entries.pop(preempted, None)
            self.counters["preemptions"] += 1
        if not entries:
            return
        try:
            batch = self._runner.start(entries, self.drafter)
        except Error as error:
            self._run_separately(entries, began, error)
            return
        self._finish_batch(batch, began)

    def _finish_batch(self, batch: RunningBatch, began: float) -> None:
        """Queue the next batch if it can run ahead, wait for this one, and use its results."""
        if self._can_run_ahead(batch):
            with suppress(Error):  # The next step meets the same error, and finds the sequence at fault.
                self._ahead = self._runner.start_ahead(batch)
        try:
            logits = batch.wait()
        except Error as error:
            for sequence in batch.entries:
                self.fail(sequence, error)
            return
        for sequence, entry in batch.entries.items():
            self._deliver_hidden_states(sequence, entry, batch)
        for sequence, entry in batch.entries.items():
            self._record_progress(sequence, entry, began)
            try:
                if sequence.prompt_scores:
                    for row in batch.scores.get(sequence, ()):
                        sequence.prompt_scores.append(row)
                if sequence.generates:
                    self._sample(sequence, logits[sequence], list(map(resolved, entry.draft)))
                else:
                    self._pool(sequence, logits[sequence])
            except Error as error:
                self.fail(sequence, error)

    def _can_run_ahead(self, batch: RunningBatch) -> bool:
        """Say whether the scheduler's next batch will be one more token of each of this batch's sequences."""
        running = self.scheduler.running
        if self.drafter or self.scheduler.waiting or not batch.is_on_device or len(batch.entries) < len(running):
            return False
        for sequence, entry in batch.entries.items():
            is_decoding = sequence.n_generated and entry.input.n_logits
            if not is_decoding or sequence.n_remaining(self._settings.n_ctx) < 2 or not sequence.sampler.is_predictable:
                return False
        return self.executor.can_run_ahead([sequence.seq_id for sequence in running])

    def _take_back(self, sequence: Sequence) -> None:
        """Undo the sequence's part of the batch that runs ahead, if it has one."""
        if self._ahead and sequence in self._ahead.entries:
            entry = self._ahead.entries.pop(sequence)
            self.cache.truncate(entry.start, sequence.seq_id)

    def _run_separately(self, entries: dict[Sequence, BatchEntry], began: float, error: Error) -> None:
        """Retry a failed batch one sequence at a time, so that only the sequence at fault fails.

        A batch can fail because the chosen way to compute attention refuses its sizes.
        """
        for sequence, entry in entries.items():
            if len(entries) == 1:
                self.fail(sequence, error)
            elif sequence in self.scheduler.running:
                self._run_batch({sequence: entry}, began)

    def _deliver_hidden_states(self, sequence: Sequence, entry: BatchEntry, batch: RunningBatch) -> None:
        hidden = batch.hidden_states.get(sequence)
        if hidden is None:
            return
        if isinstance(hidden, np.ndarray):
            sequence.take_hidden_states(entry.start, hidden)
        if self.drafter and self.drafter.needs_hidden_states and sequence.generates:
            self.drafter.observe(sequence, entry.start, list(map(resolved, entry.input.tokens)), list(hidden))

    def _record_progress(self, sequence: Sequence, entry: BatchEntry, began: float) -> None:
        sequence.n_evaluated = entry.start + len(entry.input.tokens)
        sequence.attention_paths.update(dict.fromkeys(self.executor.latest_paths))
        sequence.times.setdefault("began", began)
        if sequence.n_evaluated >= sequence.n_prompt and "prefilled" not in sequence.times:
            sequence.times["prefilled"] = perf_counter()

    def _pool(self, sequence: Sequence, scores: list[Logits]) -> None:
        """Advance a sequence that generates nothing. It is done when its whole prompt is evaluated."""
        for row in scores:
            sequence.choose(row, self._settings.n_ctx)
        if sequence.n_evaluated == len(sequence.tokens):
            self.finish(sequence, "stop")

    def _sample(self, sequence: Sequence, logits: list[Logits], draft: list[int]) -> None:
        """Sample from each row of `logits` for as long as the tokens match `draft`. Prefill may have no row yet.

        Each token is sampled as it would be with no draft, so a draft changes only how many tokens a step yields.
        """
        if not sequence.n_generated:
            self.cache.after_prefill_batch(sequence)
        finish_reason = None
        n_before = len(sequence.tokens)
        n_accepted = 0
        for row, guess in zip(logits, [*draft, None], strict=False):
            finish_reason = sequence.choose(row, self._settings.n_ctx)
            if sequence.error:
                finish_reason = "error"
            if finish_reason or sequence.tokens[-1] != guess:
                break
            n_accepted += 1
        sequence.n_drafted += len(draft)
        sequence.n_accepted += n_accepted
        self.counters["generated_tokens"] += len(sequence.tokens) - n_before
        self.counters["drafted_tokens"] += len(draft)
        self.counters["accepted_tokens"] += n_accepted
        if self.draft_length:
            # Guesses past the end of the text were never verified, so they do not count as wrong.
            n_verified = n_accepted if finish_reason else len(draft)
            self.draft_length.record_acceptance(n_verified, n_accepted)
        if n_accepted < len(draft):
            self.cache.truncate(n_before + n_accepted, sequence.seq_id)
        if finish_reason:
            self.finish(sequence, finish_reason)
            return
        if self._ahead and sequence.tokens[-1] != resolved(self._ahead.entries[sequence].input.tokens[0]):
            self._take_back(sequence)
        if len(sequence.tokens) > n_before:
            self.cache.after_decode_step(sequence)

    def finish_cancelled(self) -> None:
        """Finish the sequences whose callers have asked for that."""
        for sequence in self.unfinished:
            if sequence.requested_finish or sequence.group.is_abandoned:
                self.finish(sequence, sequence.requested_finish or "cancelled")

    def fail(self, sequence: Sequence, error: Exception) -> None:
        sequence.error = error
        self.finish(sequence, "error")

    def finish(self, sequence: Sequence, reason: FinishReason) -> None:
        """Remove `sequence`, release its cache, and call its `on_end`."""
        self._take_back(sequence)
        self.scheduler.remove(sequence)
        n_prefilled = min(sequence.n_evaluated, sequence.n_prompt)
        is_resumable = reason == "cancelled" and n_prefilled >= _MIN_RESUMABLE_TOKENS
        self.cache.release(sequence, keeps_prefix=reason in ("stop", "length") or is_resumable)
        self._release_embeddings()
        sequence.times["ended"] = perf_counter()
        sequence.finish_reason = reason
        try:
            sequence.on_end()
        except Error as error:
            sequence.error = sequence.error or error
            sequence.finish_reason = "error"
            with suppress(Error):
                sequence.on_end()  # The caller has yet to hear of the end.
