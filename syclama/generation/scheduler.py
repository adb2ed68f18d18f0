"""Continuous batching. Each step decodes a token of every answer, and the requests in prefill share the rest evenly."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from time import perf_counter
from typing import NamedTuple, Protocol

import numpy as np

from sycl_backend import Error, ceil_div
from syclama.generation.admission import Admission
from syclama.generation.checkpoints import Checkpoints
from syclama.generation.pacer import DraftLengthController
from syclama.generation.prefixes import Prefixes
from syclama.generation.sequence import FinishReason, Sequence, SequenceGroup, by_group
from syclama.runtime.batch import Input, hidden_by_input
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.head import MtpDrafter

# A chat template often rewrites the last few tokens of a prompt when it renders the next turn.
_REWRITTEN_TOKENS = 8
# A cancelled prompt is kept from this many tokens on, since its client may well ask again.
_WORTH_RESUMING = 256
# While answers are being decoded, prefill gets one of this many pieces of a batch, so that they stay fluent.
_PIECES = 4


class Drafter(Protocol):
    def propose(self, sequence: Sequence, most: int) -> list[int]: ...


class _Work(NamedTuple):
    """One job's rows in a batch, of which `draft` are the last."""

    batch: Input
    draft: list[int]


def _split_evenly(budget: int, wanted: Mapping[SequenceGroup, int]) -> dict[SequenceGroup, int]:
    """Give each an equal share. What one does not want goes to the others."""
    shares: dict[SequenceGroup, int] = {}
    for group in sorted(wanted, key=wanted.__getitem__):
        shares[group] = min(wanted[group], budget // (len(wanted) - len(shares)))
        budget -= shares[group]
    return shares


class Scheduler:
    """Runs the jobs in `waiting`, one batch a step. One thread uses it at a time, which a `Loop` sees to."""

    def __init__(
        self,
        executor: ModelExecutor,
        drafter: Drafter | MtpDrafter | None = None,
        rewritten: int = _REWRITTEN_TOKENS,
        host_bytes: int = 0,
    ) -> None:
        self.executor = executor
        self.drafter = drafter
        self._network = executor.memory_plan.network
        self._settings = executor.memory_plan.settings
        self.head = drafter if isinstance(drafter, MtpDrafter) else None
        self.pacer = DraftLengthController(self._settings.n_draft) if drafter and self._settings.n_draft else None
        self.prefixes = Prefixes(executor, self.head, host_bytes)
        self.totals = Counter[str]()
        self._checkpoints = Checkpoints(executor, self.prefixes, rewritten)
        self._admission = Admission(executor, self.prefixes, self._checkpoints, self.totals)
        self.waiting = self._admission.waiting
        self.running = self._admission.running
        self._logits = np.empty((0, self._network.n_logits), np.float32)

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def finish(self, sequence: Sequence) -> None:
        """Run `sequence` to its end, and raise what it failed with."""
        self.waiting.append(sequence)
        try:
            while not sequence.finish_reason:
                self.step()
        finally:
            if sequence in (*self.running, *self.waiting):
                self.end(sequence, "cancelled")
        if sequence.error:
            raise sequence.error

    def end_those_asked(self) -> None:
        for sequence in (*self.running, *self.waiting):
            if sequence.requested_finish or sequence.group.is_abandoned:
                self.end(sequence, sequence.requested_finish or "cancelled")

    def step(self) -> None:
        try:
            self._step()
        except BaseException:  # Whatever a callback raises, every job must have a token left to go on from.
            for sequence in self.running:
                self.executor.truncate(len(sequence.tokens) - 1, sequence.seq_id)
            raise

    def _step(self) -> None:
        self.end_those_asked()
        began = perf_counter()
        if self.waiting:
            self._admission.admit(self._prefill_budget(self._decoding()))
        decoding = self._decoding()
        prefill = self._prefill_counts(decoding)
        drafting_began = perf_counter()
        drafts = self._drafts(decoding, self._settings.n_ubatch - sum(prefill.values()))
        drafted = perf_counter()
        # Drafts come first, since a recurrent state can go back only within a batch's first rows.
        work = {sequence: self._work(sequence, 1, drafts.get(sequence, [])) for sequence in decoding}
        work |= {sequence: self._work(sequence, count, []) for sequence, count in prefill.items()}
        self._run(work, began)
        if self.pacer and work and not prefill:
            lengths = [len(part.draft) for part in work.values()]
            self.pacer.time(lengths, drafted - drafting_began, perf_counter() - drafted)

    def _decoding(self) -> list[Sequence]:
        return [sequence for sequence in self.running if self._admission.is_decoding(sequence)]

    def _prefill_budget(self, decoding: list[Sequence]) -> int:
        n_ubatch = self._settings.n_ubatch
        if not decoding:
            return n_ubatch
        n_prefilling = len(self.running) - len(decoding)
        return min(max(ceil_div(n_ubatch, _PIECES), n_prefilling), n_ubatch - len(decoding))

    def _prefill_counts(self, decoding: list[Sequence]) -> dict[Sequence, int]:
        """Return how many tokens of each prompt this step takes. A request spends its share on its jobs in order."""
        if len(decoding) == len(self.running):
            return {}
        wanted = {}
        for sequence in self.running:
            if sequence not in decoding:
                length = self.executor.length(sequence.seq_id)
                wanted[sequence] = self._checkpoints.next_pause(sequence, length) - length
        totals = {
            group: sum(wanted[sequence] for sequence in sequences) for group, sequences in by_group(wanted).items()
        }
        shares = _split_evenly(self._prefill_budget(decoding), totals)
        counts = {}
        for sequence in wanted:
            if count := min(wanted[sequence], shares[sequence.group]):
                counts[sequence] = count
                shares[sequence.group] -= count
        return counts

    def _drafts(self, sequences: list[Sequence], n_rows: int) -> dict[Sequence, list[int]]:
        """The jobs' own tokens and their drafts have `n_rows` of the batch."""
        if not self.drafter or not sequences:
            return {}
        most = self.pacer.length(len(sequences)) if self.pacer else self._settings.n_draft or self._settings.n_ubatch
        most = min(most, n_rows // len(sequences) - 1)
        counts = {
            sequence: count
            for sequence in sequences
            if (count := min(most, sequence.room(self._settings.n_ctx) - 1)) > 0
        }
        if not isinstance(self.drafter, MtpDrafter):
            return {sequence: self.drafter.propose(sequence, count) for sequence, count in counts.items()}
        drafts = self.drafter.draft(
            {sequence.seq_id: sequence.tokens for sequence in counts},
            {sequence.seq_id: n for sequence, n in counts.items()},
        )
        return {sequence: drafts[sequence.seq_id] for sequence in counts}

    def _work(self, sequence: Sequence, count: int, draft: list[int]) -> _Work:
        start = self.executor.length(sequence.seq_id)
        tokens = sequence.tokens[start : start + count] + draft
        n_logits, n_hidden_only = sequence.wants(start, start + count)
        if self.head and self.head.has_cache and sequence.generates:
            n_hidden_only = count - n_logits
        positions = sequence.positions(start, start + len(tokens))
        return _Work(Input(tokens, positions, n_logits + len(draft), sequence.seq_id, n_hidden_only), draft)

    def _make_room(self, work: dict[Sequence, _Work]) -> None:
        """Finished sequences give up their pages first. Then jobs are preempted, and leave `work`."""
        while work and not self.executor.has_room(
            {sequence.seq_id: len(part.batch.tokens) for sequence, part in work.items()}
        ):
            if self.prefixes.kept:
                self.prefixes.drop_oldest()
            else:
                work.pop(self._admission.evict(), None)

    def _run(self, work: dict[Sequence, _Work], began: float) -> None:
        self._make_room(work)
        if not work:
            return
        batch = [part.batch for part in work.values()]
        try:
            logits, hidden = self._forward(batch)
        except Error as error:
            return self._run_apart(work, began, error)
        if hidden is not None:
            for sequence, each, rows in zip(work, batch, hidden_by_input(batch, hidden), strict=True):
                self._take_hidden(sequence, each, rows)
        for sequence, (each, draft) in work.items():
            sequence.n_evaluated = self.executor.length(sequence.seq_id)
            sequence.attention_paths.update(dict.fromkeys(self.executor.latest_paths))
            sequence.times.setdefault("began", began)
            if sequence.n_evaluated >= sequence.n_prompt and "prefilled" not in sequence.times:
                sequence.times["prefilled"] = perf_counter()
            try:
                self._advance(sequence, logits[: each.n_logits], draft)
            except Error as error:
                self.fail(sequence, error)
            logits = logits[each.n_logits :]

    def _run_apart(self, work: dict[Sequence, _Work], began: float, error: Error) -> None:
        """The batch was refused, as an attention path may do. Only a job that is refused by itself fails."""
        for sequence, part in work.items():
            if len(work) == 1:
                self.fail(sequence, error)
            elif sequence in self.running:
                self._run({sequence: part}, began)

    def _forward(self, batch: list[Input]) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the wanted logits, and the hidden states if anything needs them."""
        n_logits = sum(each.n_logits for each in batch)
        n_hidden_only = sum(each.n_hidden_only for each in batch)
        if n_logits > len(self._logits):
            self._logits = np.empty((n_logits, self._network.n_logits), np.float32)
        logits = self._logits[:n_logits]
        hidden = None
        if self.head or n_hidden_only:
            hidden = np.empty((n_logits + n_hidden_only, self._network.n_embd), np.float32)
            self.executor.forward(batch, logits, hidden)
        else:
            self.executor.forward(batch, logits)
        if self._network.generates:
            logits[:, self._network.suppressed_tokens] = -np.inf
        return logits, hidden

    def _take_hidden(self, sequence: Sequence, evaluated: Input, rows: np.ndarray) -> None:
        start = self.executor.length(sequence.seq_id) - len(evaluated.tokens)
        sequence.take_hidden(start, rows)
        if self.head and sequence.generates:
            self.head.follow(sequence.seq_id, start, list(evaluated.tokens), rows)

    def _advance(self, sequence: Sequence, logits: np.ndarray, draft: list[int]) -> None:
        """Each token is sampled as it would be with no draft, so a draft changes only how many a step yields."""
        if not sequence.generates:
            for row in logits:
                sequence.choose(row, self._settings.n_ctx)
            if not self._admission.n_pending(sequence):
                self.end(sequence, "stop")
            return
        if not sequence.n_generated:
            self._checkpoints.keep_if_reached(sequence)
        finish_reason = None
        before = len(sequence.tokens)
        accepted = 0
        for row, guess in zip(logits, [*draft, None], strict=False):
            finish_reason = sequence.choose(row, self._settings.n_ctx)
            if sequence.error:
                finish_reason = "error"
            if finish_reason or sequence.tokens[-1] != guess:
                break
            accepted += 1
        sequence.n_drafted += len(draft)
        sequence.n_accepted += accepted
        self.totals["generated_tokens"] += len(sequence.tokens) - before
        self.totals["drafted_tokens"] += len(draft)
        self.totals["accepted_tokens"] += accepted
        if self.pacer:
            self.pacer.judge(accepted if finish_reason else len(draft), accepted)
        if accepted < len(draft):
            self.executor.truncate(before + accepted, sequence.seq_id)
        if finish_reason:
            self.end(sequence, finish_reason)

    def fail(self, sequence: Sequence, error: Exception) -> None:
        sequence.error = error
        self.end(sequence, "error")

    def end(self, sequence: Sequence, finish_reason: FinishReason) -> None:
        self._admission.remove(sequence)
        is_resumable = finish_reason == "cancelled" and min(sequence.n_evaluated, sequence.n_prompt) >= _WORTH_RESUMING
        if sequence.generates and (finish_reason in ("stop", "length") or is_resumable):
            self._checkpoints.keep_whole(sequence)
        else:
            self.executor.free(sequence.seq_id)
        self._checkpoints.forget(sequence)
        sequence.times["ended"] = perf_counter()
        sequence.finish_reason = finish_reason
        try:
            sequence.on_end()
        except Error as error:
            sequence.error = sequence.error or error
            sequence.finish_reason = "error"
            with suppress(Error):
                sequence.on_end()  # Its caller has yet to hear of the end.
