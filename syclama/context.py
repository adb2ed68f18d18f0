"""`Context`, the low-level API: one sequence of tokens with its own KV cache, evaluated in the caller's order."""

import itertools
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from graphs.attention import Plan
from sycl_backend import Error
from sycl_backend.locking import synchronized
from syclama.checks import whole_number, whole_numbers
from syclama.dry import BreakersOf
from syclama.interrupts import uninterrupted
from syclama.logits import Logits
from syclama.options import SamplingOptions
from syclama.runtime import prompt_cache
from syclama.runtime.batch import Input
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.fit import check_fits, warn_if_untrained
from syclama.runtime.int8_report import Int8Use
from syclama.runtime.pending import PendingToken
from syclama.runtime.sampling_defaults import sampling_defaults
from syclama.sampling import Sampler

_HIGHEST_POSITION = (1 << 31) - 1
_SEQ_ID = 0  # This is the id of a context's lone sequence, and the default id everywhere in the runtime.


class Context:
    """One sequence of tokens and its cache. `Model.context` makes one, and threads that share one take turns.

    The cache and the tokens change together, in calls that Ctrl-C cannot cut short.
    """

    def __init__(
        self,
        executor: ModelExecutor,
        end_ids: Callable[[], Collection[int]],
        breakers_of: BreakersOf = lambda texts: (),
    ) -> None:
        """`end_ids` returns the tokens that end generation, and `breakers_of` tokenizes DRY's sequence breakers."""
        self._executor = executor
        self._cache = executor.cache
        self._memory_plan = executor.memory_plan
        self._end_ids = end_ids
        self._breakers_of = breakers_of
        self._lock = threading.RLock()
        # The tokens may run ahead of the cache, since a generated one is evaluated only when something follows it.
        self._tokens: list[int] = []
        # These are RoPE's positions. Tokens past the end of this list count on from its last entry, and entries past
        # the end of the tokens mean nothing.
        self._positions: list[int] = []
        # On a GPU, `generate` queues the last token's batch before it yields that token. This is the batch's result.
        self._ahead: PendingToken | None = None
        warn_if_untrained(self._memory_plan, stacklevel=4)

    @property
    def n_ctx(self) -> int:
        return self._memory_plan.settings.n_ctx

    @property
    def tokens(self) -> list[int]:
        """The context's tokens: all that were evaluated or generated, and not truncated."""
        return list(self._tokens)

    @property
    def plans(self) -> list[Plan]:
        """The attention plans that have run: the latest for each path and kind of layer, the most recent last."""
        return list(self._executor.plans.values())

    @property
    def int8_uses(self) -> list[Int8Use]:
        """Whether the matmuls and the attention that have run used 8-bit integers, and why not."""
        return self._executor.int8_uses

    @synchronized
    def truncate(self, n: int) -> None:
        """Keep the first `n` positions. What the cache cannot continue from exactly is evaluated again later."""
        n = whole_number("the number of positions to keep", n, 0, len(self._tokens))
        uninterrupted(partial(self._truncate, n))

    def _truncate(self, n: int) -> None:
        self._take_back()
        self._cache.truncate(n)
        self._tokens = self._tokens[:n]  # A new list tells the sampler to count repeats afresh.

    @synchronized
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tokens and their cache to a file. Only a prompt cache of this model and cache type is replaced."""
        uninterrupted(self._take_back)
        positions = self._positions_of(0, len(self._tokens))
        uninterrupted(partial(prompt_cache.save, path, self._executor, _SEQ_ID, self.tokens, positions))

    @synchronized
    def restore(self, path: str | os.PathLike[str]) -> None:
        """Replace what the context holds with what `save` wrote, on any device. A refused file changes nothing."""
        saved = prompt_cache.PromptCache(path, self._memory_plan)
        tokens, positions = saved.tokens_and_positions()
        check_fits(0, len(tokens), self.n_ctx)
        uninterrupted(partial(self._load, saved, tokens.tolist(), positions.tolist()))

    def _load(self, saved: prompt_cache.PromptCache, tokens: list[int], positions: list[int]) -> None:
        self._truncate(0)
        try:
            saved.load(self._cache, _SEQ_ID, saved.length)
            self._positions = positions
            self._tokens = tokens
        except BaseException:
            self._truncate(0)
            raise

    @synchronized
    def eval(
        self, tokens: Sequence[int], all_logits: bool = False, positions: Sequence[int] | None = None
    ) -> np.ndarray:
        """Append `tokens`, and return the last one's logits, [n_vocab], or with `all_logits` [len(tokens), n_vocab].

        `positions` are what RoPE sees, and change nothing else. By default they count on from the last token's.
        If it fails or is interrupted, the batches that were finished stay in the context, as `tokens` shows.
        """
        new = self._checked(tokens)
        if not new:
            raise Error("there are no tokens to evaluate")
        if positions is not None:
            positions = whole_numbers("position", positions, _HIGHEST_POSITION)
            if len(positions) != len(new):
                raise Error(f"there are {len(new)} tokens but {len(positions)} positions")
        logits = np.empty((len(new) if all_logits else 1, self._memory_plan.network.n_vocab), np.float32)
        self._extend(new, positions, logits)
        return logits if all_logits else logits[0]

    @cached_property
    def _sampling_defaults(self) -> dict[str, Any]:
        return sampling_defaults(self._memory_plan.network.weights.file)

    def generate(
        self,
        tokens: Sequence[int],
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        *,
        repeat_penalty: float | None = None,
        repeat_last_n: int | None = None,
        presence_penalty: float = SamplingOptions.presence_penalty,
        frequency_penalty: float = SamplingOptions.frequency_penalty,
        logit_bias: Mapping[int, float] | None = None,
        dry_multiplier: float = SamplingOptions.dry_multiplier,
        dry_base: float = SamplingOptions.dry_base,
        dry_allowed_length: int = SamplingOptions.dry_allowed_length,
        dry_penalty_last_n: int = SamplingOptions.dry_penalty_last_n,
        dry_sequence_breakers: Sequence[str] = SamplingOptions.dry_sequence_breakers,
    ) -> Iterator[int]:
        """Append `tokens`, then yield new ones until `max_tokens`, an end-of-generation token, or a full context.

        A later call continues after the last token yielded, and its `tokens` may be empty. An option that is None
        takes the value that the model's file recommends, or else the usual default.
        """
        given: dict[str, Any] = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "repeat_penalty": repeat_penalty,
            "repeat_last_n": repeat_last_n,
        }
        chosen = self._sampling_defaults | {name: value for name, value in given.items() if value is not None}
        sampler = Sampler(
            **chosen,
            seed=seed,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias,
            dry_multiplier=dry_multiplier,
            dry_base=dry_base,
            dry_allowed_length=dry_allowed_length,
            dry_penalty_last_n=dry_penalty_last_n,
            dry_sequence_breakers=dry_sequence_breakers,
            breakers_of=self._breakers_of,
        )
        sampler.check_vocabulary(self._memory_plan.network.n_vocab)
        new = self._checked(tokens)
        limit = None if max_tokens is None else whole_number("max_tokens", max_tokens, 0)
        return self._generate(new, limit, sampler)

    def _generate(self, new: list[int], limit: int | None, sampler: Sampler) -> Iterator[int]:
        if limit == 0:
            self._next_token(new, None, is_last=True)
            return
        steps = itertools.count() if limit is None else range(limit)
        for step in steps:
            token = self._next_token(new, sampler, is_last=step + 1 == limit)
            if token is None:
                return
            new = []
            yield token

    @synchronized
    def _next_token(self, new: list[int], sampler: Sampler | None, is_last: bool) -> int | None:
        """Append `new`, and then a token from `sampler`. Return None if generation is over.

        The lock is held for one token, so the caller may change the context between two calls.
        """
        network = self._memory_plan.network
        logits = np.empty((1, network.n_vocab), np.float32)
        if sampler and self._ahead is not None and not new:
            predicted: PendingToken | None = self._ahead
        else:
            predicted = self._extend(new, None, logits, sampler if self._executor.samples_on_device else None)
        if sampler is None or len(self._tokens) >= self.n_ctx:
            return None
        if predicted is not None:
            return uninterrupted(partial(self._sample_from_device, predicted, sampler, is_last))
        logits[:, network.suppressed_tokens] = -np.inf
        return self._sample(logits[0], sampler)

    def _sample(self, logits: Logits, sampler: Sampler) -> int | None:
        token = sampler.sample(logits, history=self._tokens)
        sampler.record_prediction(logits, token)
        if token in self._end_ids():
            return None
        self._tokens.append(token)
        return token

    def _sample_from_device(self, predicted: PendingToken, sampler: Sampler, is_last: bool) -> int | None:
        """Queue the batch of the `predicted` token, and then sample. Undo the batch if it turns out to be unwanted."""
        self._ahead = None
        start = len(self._tokens)
        ahead = None
        goes_on = not is_last and start + 1 < self.n_ctx
        if goes_on and sampler.is_predictable and self._executor.can_run_ahead([_SEQ_ID]):
            with suppress(Error):  # If the batch is needed, it meets the same error again.
                batch = [Input([predicted], self._positions_of(start, start + 1), 1)]
                (ahead,) = self._executor.submit(batch, [sampler.pick(1)], sampler.n_candidates, is_ahead=True)
        try:
            candidates = predicted.candidates()
            token = self._sample(candidates, sampler)
            if token == candidates.predicted:
                self._ahead = ahead
            return token
        finally:
            if ahead is not None and self._ahead is None:
                self._cache.truncate(start)

    def _take_back(self) -> None:
        """Undo the batch that `generate` has queued ahead, if there is one."""
        if self._ahead is not None:
            self._ahead = None
            self._cache.truncate(len(self._tokens) - 1)

    def _checked(self, tokens: Sequence[int]) -> list[int]:
        """Return the tokens as a list, if they are in the vocabulary and fit in the context."""
        new = whole_numbers("token", tokens, self._memory_plan.network.n_vocab - 1)
        self._check_room(len(new))
        return new

    def _check_room(self, n_new: int) -> None:
        if not n_new and not self._tokens:
            raise Error("there is nothing to continue from: the prompt and the context are both empty")
        check_fits(len(self._tokens), n_new, self.n_ctx)

    def _positions_of(self, start: int, end: int) -> list[int]:
        """Return RoPE's positions for the tokens from `start` to `end`, counting on from the last that was given."""
        n_given = min(len(self._positions), len(self._tokens))
        shift = self._positions[n_given - 1] + 1 - n_given if n_given else 0
        if end > n_given:
            whole_number("the last position", end - 1 + shift, 0, _HIGHEST_POSITION)
        given = self._positions[start : min(end, n_given)]
        return [*given, *range(max(start, n_given) + shift, end + shift)]

    def _extend(
        self, new: list[int], positions: Sequence[int] | None, logits: np.ndarray, sampler: Sampler | None = None
    ) -> PendingToken | None:
        """Append `new` batch by batch, and fill `logits` with those of the last positions.

        With a `sampler`, the one row of logits stays on the device instead, and its predicted token is returned.
        Earlier tokens that the cache lacks, or cannot continue from exactly, are evaluated again first.
        """
        self._check_room(len(new))  # A generator may run long after it was made and checked.
        if self._ahead is not None:
            uninterrupted(self._take_back)
        n_ubatch = self._memory_plan.settings.n_ubatch
        n_before = len(self._tokens)
        end = n_before + len(new)
        first_logit = end - len(logits)
        n_cached = self._cache.reusable_length(first_logit, position=first_logit)
        if self._cache.length() > n_cached:
            uninterrupted(partial(self._cache.truncate, n_cached))
        if end - n_cached > n_ubatch:
            self._memory_plan.check_prefill(n_cached, end)

        del self._positions[n_before:]
        if positions is None:
            pending_positions = self._positions_of(n_cached, end)
        else:
            pending_positions = [*self._positions_of(n_cached, n_before), *positions]
            self._positions += [*self._positions_of(len(self._positions), n_before), *positions]
        pending = self._tokens[n_cached:] + new

        predicted = None
        for start in range(n_cached, end, n_ubatch):
            stop = min(start + n_ubatch, end)
            rows = slice(start - n_cached, stop - n_cached)
            batch_logits = logits[max(start - first_logit, 0) : max(stop - first_logit, 0)]
            batch_input = Input(pending[rows], pending_positions[rows], len(batch_logits))
            predicted = uninterrupted(partial(self._append_batch, start, batch_input, batch_logits, sampler))
        return predicted

    def _append_batch(
        self, start: int, rows: Input, logits: np.ndarray, sampler: Sampler | None
    ) -> PendingToken | None:
        """Evaluate the tokens from `start` on, of which the context may list the first few already."""
        predicted = None
        if sampler and rows.n_logits:
            (predicted,) = self._executor.submit([rows], [sampler.pick()], sampler.n_candidates)
        else:
            self._executor.forward([rows], logits)
        self._tokens += rows.tokens[len(self._tokens) - start :]
        return predicted
