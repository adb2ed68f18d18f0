"""Guessing a job's next tokens cheaply, so that one batch can verify several."""

from weakref import WeakKeyDictionary

import numpy as np

from gguf_io import GGUFFile
from sycl_backend import Error
from syclama.generation.scheduler import Scheduler
from syclama.generation.sequence import Sequence
from syclama.runtime.executor import ModelExecutor
from syclama.sampling import Sampler, log_probabilities

_KEY = 3  # tokens that must recur
_SHORTEST = 3  # with the token before it, this fills one of a CPU's tiles


class _Lookup:
    def __init__(self) -> None:
        self.following: dict[tuple[int, ...], int] = {}  # where the text went on, the last time that it had these
        self.n_indexed = _KEY
        self.length, self.drafted, self.accepted = _SHORTEST, 0, 0


class NgramDrafter:
    """Where the last tokens occurred before, in the prompt or since, it guesses that the text goes on alike."""

    def __init__(self, most: int) -> None:
        self._most, self._lookups = most, WeakKeyDictionary[Sequence, _Lookup]()

    def propose(self, sequence: Sequence, most: int) -> list[int]:
        lookup, tokens = self._lookups.get(sequence) or self._lookups.setdefault(sequence, _Lookup()), sequence.tokens
        # Verifying costs time too, so drafts grow only while they are right.
        if drafted := sequence.n_drafted - lookup.drafted:
            right = sequence.n_accepted - lookup.accepted == drafted
            lookup.length = min(2 * lookup.length + 1, self._most) if right else max(lookup.length // 2, _SHORTEST)
        lookup.drafted, lookup.accepted = sequence.n_drafted, sequence.n_accepted
        for end in range(lookup.n_indexed, len(tokens)):
            lookup.following[tuple(tokens[end - _KEY : end])] = end
        lookup.n_indexed = max(len(tokens), _KEY)
        start, count = lookup.following.get(tuple(tokens[-_KEY:])), min(lookup.length, most, self._most)
        # A guess that reaches the end of the text repeats itself.
        return [] if start is None else (tokens[start : start + count] * count)[:count]


class ModelDrafter:
    """A smaller model's greedy tokens, for as long as it is sure of them."""

    def __init__(self, executor: ModelExecutor, n_vocab: int, most: int, least_probability: float) -> None:
        self._scheduler, self._most, self._least = Scheduler(executor, rewritten=0), most, least_probability
        self._n_vocab = min(n_vocab, executor.memory_plan.network.n_vocab)

    def propose(self, sequence: Sequence, most: int) -> list[int]:
        if sequence.token_array().max() >= self._n_vocab or self._prefill_one_batch(sequence):
            return []
        guessing = Sequence(sequence.tokens, Sampler(temperature=0), min(most, self._most))
        draft: list[int] = []

        def take(token: int, logits: np.ndarray) -> bool:
            sure = not self._least or np.exp(log_probabilities(logits, token, 0)[0][1]) >= self._least
            if sure := sure and token < self._n_vocab:
                draft.append(token)
            return not sure

        guessing.on_token = take
        self._scheduler.finish(guessing)
        prefixes = self._scheduler.prefixes
        if not self._scheduler.executor.can_rewind and guessing.seq_id in prefixes.kept and len(prefixes.kept) > 1:
            prefixes.drop(guessing.seq_id)  # the next draft starts from where this one did
        return draft

    def _prefill_one_batch(self, sequence: Sequence) -> bool:
        """Catch up with a long prompt a batch a step, since all jobs wait for a draft. Returns whether it had to."""
        n_cached, _ = self._scheduler.prefixes.best(sequence.token_array(), ())
        end = n_cached + self._scheduler.executor.memory_plan.settings.n_ubatch
        if end >= len(sequence.tokens):
            return False
        self._scheduler.finish(Sequence(sequence.tokens[:end], Sampler(temperature=0), max_tokens=0))
        return True


def check_same_vocabulary(model: GGUFFile, draft: GGUFFile) -> None:
    """Sizes may differ, since models pad their vocabularies differently."""
    ours, theirs = (file.get("tokenizer.ggml.tokens", list, []) for file in (model, draft))
    for token, (own, other) in enumerate(zip(ours, theirs, strict=False)):
        if own != other and not own.startswith("[PAD") and not other.startswith("[PAD"):
            raise Error(f"{draft.path} cannot draft for {model.path.name}: token {token} is {other!r} and not {own!r}")
