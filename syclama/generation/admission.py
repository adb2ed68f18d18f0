"""Which jobs have a slot and pages, and which wait.

One order decides it. Each request's first unfinished job comes before any request's second, and so on. Among equals,
the job that has waited longest comes first, where a request's next job starts to wait when the one before it starts.

A job starts as soon as it fits beside the running jobs that come before it. Until then it costs nothing, and later
jobs may pass it. They are preempted if it then needs their room, so nobody waits for a job that comes after it.
"""

import heapq
from collections import Counter, deque
from collections.abc import Collection, Hashable
from itertools import count
from typing import NamedTuple

import numpy as np

from syclama.generation.checkpoints import Checkpoints
from syclama.generation.job import Job, JobGroup, by_group, new_sequence
from syclama.generation.prefixes import Prefixes, common_length
from syclama.runtime.engine import Engine
from syclama.runtime.states import PAGE_SIZE


class _Priority(NamedTuple):
    """The lower one comes first."""

    n_siblings: int  # The running jobs of the same request that started before this one.
    ticket: int


class Admission:
    """Moves jobs between the queue and the slots."""

    def __init__(self, engine: Engine, prefixes: Prefixes, checkpoints: Checkpoints, totals: Counter[str]) -> None:
        self._engine = engine
        self._prefixes = prefixes
        self._checkpoints = checkpoints
        self._totals = totals
        self._n_ubatch = engine.layout.settings.n_ubatch
        self._n_slots = min(engine.layout.settings.n_sequences, self._n_ubatch)  # Each needs a row in every batch.
        self._is_encoder = engine.layout.network.is_encoder
        self.waiting = deque[Job]()
        self.running: list[Job] = []  # In the order in which they started.
        self._tickets: dict[Job, int] = {}
        self._next_ticket = count()
        # A job that did not fit beside some others is not tried again while all of them are running.
        self._blockers: dict[Job, set[Job]] = {}

    def n_pending(self, job: Job) -> int:
        """Return how many of the job's tokens are not in the cache."""
        return len(job.tokens) - self._engine.length(job.seq)

    def is_decoding(self, job: Job) -> bool:
        return job.n_generated > 0 and self.n_pending(job) == 1

    def admit(self, prefill_budget: int) -> None:
        """Start the jobs that can start. A request starts another only while its prompts leave room in the budget."""
        queues = by_group(self.waiting)
        heap = [(self._priority_in_queue(queue[0]), group) for group, queue in queues.items()]
        heapq.heapify(heap)
        while heap:
            priority, group = heapq.heappop(heap)
            if group not in queues:
                continue
            job = queues[group].popleft()
            ahead = [other for other, theirs in self._priorities().items() if theirs < priority]
            if len(ahead) >= self._n_slots:
                return
            if not self._has_rows_for(job, prefill_budget) or not self._can_start(job, ahead):
                continue
            while len(self.running) >= self._n_slots or not self._fits(job, self.running):
                queues.pop(self._preempt_last().group, None)
            self._start(job)
            if queues.get(group):
                heapq.heappush(heap, (self._priority_in_queue(queues[group][0]), group))

    def evict(self) -> Job:
        """Preempt the job that comes last, because the running ones have outgrown the pool."""
        assert len(self.running) > 1, "a layout holds any one sequence"
        job = self._preempt_last()
        self._blockers[job] = set(self.running)
        return job

    def remove(self, job: Job) -> None:
        if job in self.running:
            self.running.remove(job)
        else:
            self.waiting.remove(job)
        self._tickets.pop(job, None)
        self._blockers.pop(job, None)

    def _priority_in_queue(self, job: Job) -> _Priority:
        if job not in self._tickets:
            self._tickets[job] = next(self._next_ticket)
        siblings = [other for other in self.running if other.group is job.group]
        return _Priority(len(siblings), self._tickets[job])

    def _priorities(self) -> dict[Job, _Priority]:
        """Return those of the running jobs."""
        priorities = {}
        counts = Counter[JobGroup]()
        for job in self.running:
            priorities[job] = _Priority(counts[job.group], self._tickets[job])
            counts[job.group] += 1
        return priorities

    def _has_rows_for(self, job: Job, prefill_budget: int) -> bool:
        if self._is_encoder:  # It must see a text whole, in one batch.
            return not self.running or sum(other.n_prompt for other in (*self.running, job)) <= prefill_budget
        siblings = [other for other in self.running if other.group is job.group and not self.is_decoding(other)]
        return sum(map(self.n_pending, siblings)) < prefill_budget

    def _can_start(self, job: Job, ahead: list[Job]) -> bool:
        """Say whether `job` can start beside the jobs `ahead` of it. No page is copied or evicted to find out."""
        if job in self._blockers and self._blockers[job].issubset(self.running):
            return False
        self._blockers.pop(job, None)
        if job.generates and self.running:
            length, source = self._best_prefix(job)
            if self._is_prefix_coming(job, length, ahead):
                return False
            if source not in self._prefixes.stashed:
                self._take_prefix(job, length, source)  # Pages that it shares with running jobs count once.
        if self._fits(job, ahead):
            return True
        self._engine.free(job.seq)
        self._blockers[job] = set(ahead)
        return False

    def _fits(self, job: Job, others: Collection[Job]) -> bool:
        if not others or self._is_encoder:  # The layout holds any one sequence, and any batch of an encoder.
            return True
        counts = {each.seq: self.n_pending(each) for each in (*others, job)}
        if counts[job.seq] <= self._n_ubatch:
            # A short prompt may use pages that a long one will not reach for some steps.
            counts = {seq: min(n_tokens, self._n_ubatch) for seq, n_tokens in counts.items()}
        return self._engine.could_hold(counts)

    def _reusable_tokens(self, job: Job) -> np.ndarray:
        """A job that reuses no prefix still resumes where it was preempted. The last token is never reused."""
        return job.token_array() if job.reuses_prefix else job.token_array()[: job.n_evaluated + 1]

    def _best_prefix(self, job: Job) -> tuple[int, Hashable]:
        running = [(other.seq, other.token_array()) for other in self.running if other.generates]
        length, source = self._prefixes.best(self._reusable_tokens(job), running)
        return (length, source) if length else (0, None)

    def _is_prefix_coming(self, job: Job, n_cached: int, ahead: list[Job]) -> bool:
        """Say whether a job has yet to finish a page or more of prefill that this one needs too."""
        tokens = self._reusable_tokens(job)
        for other in ahead:
            if other.n_cached is None:
                continue  # It only reads its prompt, and shares nothing.
            shared = min(common_length(tokens, other.token_array()), self._checkpoints.last(other))
            if shared >= other.n_cached + PAGE_SIZE and shared > max(n_cached, self._engine.length(other.seq)):
                return True
        return False

    def _take_prefix(self, job: Job, length: int, source: Hashable) -> None:
        if length > self._engine.length(job.seq):
            self._engine.free(job.seq)
            self._prefixes.give(source, job.seq, length)

    def _start(self, job: Job) -> None:
        if job.generates:
            if not job.reuses_prefix:
                self._engine.free(job.seq)  # A prompt cache may have filled it.
            length, source = self._best_prefix(job)
            self._take_prefix(job, length, source)
            self._prefixes.touch(source)
            self._checkpoints.plan(job, source)
            if job.n_cached is None:
                job.n_cached = self._engine.length(job.seq)
                self._totals.update(prompt_tokens=job.n_prompt, cached_tokens=job.n_cached)
        self.waiting.remove(job)
        self.running.append(job)

    def _preempt_last(self) -> Job:
        """The prefix cache gets its sequence, so it is evaluated again only if neither the pool nor RAM keeps that."""
        priorities = self._priorities()
        job = max(self.running, key=priorities.__getitem__)
        self.running.remove(job)
        self.waiting.appendleft(job)
        if job.generates:
            self._checkpoints.keep_whole(job)
            job.seq = new_sequence()
        else:
            self._engine.free(job.seq)
        self._totals["preemptions"] += 1
        return job
