"""One sequence of tokens, with its cache."""

import itertools
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from graphs.attention import Plan
from sycl_backend import Error
from syclama import prompt_cache
from syclama.checks import whole_number, whole_numbers
from syclama.runtime.engine import Batch, Engine
from syclama.runtime.layout import Layout
from syclama.sampling import Sampler

_HIGHEST_POSITION = (1 << 31) - 1


def check_fits(n_held: int, n_new: int, n_ctx: int) -> None:
    if n_held + n_new > n_ctx:
        held = f", of which {n_held} are in use" if n_held else ""
        raise Error(f"the prompt has {n_new} tokens, and the context holds {n_ctx}{held}; raise -c (n_ctx in Python)")


def warn_if_untrained(layout: Layout) -> None:
    if (n_ctx := layout.settings.n_ctx) > (trained := layout.network.n_ctx_train):
        warnings.warn(
            f"the context of {n_ctx} tokens is longer than the {trained} that the model was trained for", stacklevel=4
        )


class Context:
    """`Model.context` makes one."""

    def __init__(self, engine: Engine, end_ids: Callable[[], Collection[int]]) -> None:
        self._engine, self._layout, self._end_ids = engine, engine.layout, end_ids
        # Each token with its position, in one list so that no interrupt can part them. It may run ahead of the cache,
        # since a generated token is evaluated only when something follows it, but never lags behind.
        self._history: list[tuple[int, int]] = []
        warn_if_untrained(self._layout)

    @property
    def n_ctx(self) -> int:
        return self._layout.settings.n_ctx

    @property
    def tokens(self) -> list[int]:
        """What the context holds: all that was evaluated or generated, and not truncated."""
        return [token for token, _ in self._history]

    @property
    def plans(self) -> list[Plan]:
        """The attention plans that have run: the latest for each path and kind of layer, the most recent last."""
        return list(self._engine.plans.values())

    def truncate(self, n: int) -> None:
        """Keep the first `n` positions. What a window or a recurrent state has lost is evaluated again later."""
        n = whole_number("the number of positions to keep", n, 0, len(self._history))
        self._engine.truncate(n)
        del self._history[n:]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tokens and their cache to a file. Only a prompt cache of this model and cache type is replaced."""
        prompt_cache.save(path, self._engine, 0, self.tokens, [position for _, position in self._history])

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Replace what the context holds with what `save` wrote, on any device. A refused file changes nothing."""
        saved = prompt_cache.Saved(path, self._layout)
        check_fits(0, len(saved.tokens), self.n_ctx)
        self.truncate(0)
        try:
            saved.load(self._engine, 0, saved.length)
            self._history = list(zip(saved.tokens.tolist(), saved.positions.tolist(), strict=True))
        except BaseException:
            self.truncate(0)
            raise

    def eval(
        self, tokens: Sequence[int], all_logits: bool = False, positions: Sequence[int] | None = None
    ) -> np.ndarray:
        """Append `tokens`, and return the last one's logits, or those of all.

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
        logits = self._append(new, positions, len(new) if all_logits else 1)
        return logits if all_logits else logits[0]

    def generate(
        self,
        tokens: Sequence[int],
        max_tokens: int | None = None,
        temperature: float = 0.8,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        seed: int | None = None,
        *,
        repeat_penalty: float = 1.0,
        repeat_last_n: int = 64,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
    ) -> Iterator[int]:
        """Append `tokens`, then yield new ones until `max_tokens`, an end-of-generation token, or a full context.

        A later call continues after the last token yielded, and its `tokens` may be empty.
        """
        sampler = Sampler(
            *(temperature, top_k, top_p, min_p, seed),
            repeat_penalty=repeat_penalty,
            repeat_last_n=repeat_last_n,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias,
        )
        sampler.check_vocabulary(self._layout.network.n_vocab)
        new = self._checked(tokens)
        limit = None if max_tokens is None else whole_number("max_tokens", max_tokens, 0)
        return self._generate(new, limit, sampler)

    def _generate(self, new: list[int], limit: int | None, sampler: Sampler) -> Iterator[int]:
        end_ids = self._end_ids()
        logits = self._append(new, None, 1)[0]
        for count in itertools.count() if limit is None else range(limit):
            if len(self._history) == self.n_ctx:
                return
            logits = self._append([], None, 1)[0] if count else logits
            logits[self._layout.network.suppressed] = -np.inf
            token = sampler.sample(logits, self.tokens if sampler.penalizes else ())
            if token in end_ids:
                return
            self._note([token], None)
            yield token

    def _checked(self, tokens: Sequence[int]) -> list[int]:
        new = whole_numbers("token", tokens, self._layout.network.n_vocab - 1)
        self._check_room(len(new))
        return new

    def _check_room(self, n_new: int) -> None:
        if not n_new and not self._history:
            raise Error("there is nothing to continue from: the prompt and the context are both empty")
        check_fits(len(self._history), n_new, self.n_ctx)

    def _note(self, tokens: list[int], positions: Sequence[int] | None) -> None:
        following = self._history[-1][1] + 1 if self._history else 0
        if positions is None:
            whole_number("the last position", following + len(tokens) - 1, 0, _HIGHEST_POSITION)
            positions = range(following, following + len(tokens))
        self._history += zip(tokens, positions, strict=True)

    def _append(self, tokens: list[int], positions: Sequence[int] | None, n_wanted: int) -> np.ndarray:
        """Bring the cache up to date with `tokens` added, and return the logits of the last `n_wanted`."""
        engine, n_ubatch, held = self._engine, self._layout.settings.n_ubatch, len(self._history)
        self._check_room(len(tokens))  # again, as a generator may run long after it was made
        end = held + len(tokens)
        first_wanted = end - n_wanted
        engine.truncate(first_wanted)
        batches = [range(start, min(start + n_ubatch, end)) for start in range(engine.length(), end, n_ubatch)]
        if len(batches) > 1:
            self._layout.check_prompt(engine.length(), end)
        logits = np.empty((n_wanted, self._layout.network.n_vocab), np.float32)
        try:
            self._note(tokens, positions)
            for rows in batches:
                wanted = range(max(rows.start, first_wanted), rows.stop)
                batch_tokens, batch_positions = zip(*self._history[rows.start : rows.stop], strict=True)
                batch = Batch(batch_tokens, batch_positions, len(wanted))
                engine.forward([batch], logits[wanted.start - first_wanted :][: len(wanted)])
        except BaseException:
            self.truncate(max(held, engine.length()))
            raise
        return logits
