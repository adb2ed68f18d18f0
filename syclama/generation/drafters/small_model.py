"""Drafts from a smaller model that has the same vocabulary (`--model-draft`)."""

from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from time import perf_counter
from weakref import WeakKeyDictionary

import numpy as np

from gguf_io import GGUFFile
from graphs.sampling import Pick
from sycl_backend import Error
from syclama.generation.core import EngineCore
from syclama.generation.drafter import SingleSequenceDrafter
from syclama.generation.drafters.calibration import Calibration
from syclama.generation.drafters.ngram import NgramIndex
from syclama.generation.drafters.vocabulary import DraftVocabulary
from syclama.generation.sequence import Sequence
from syclama.layers.network import Network
from syclama.logits import Logits
from syclama.runtime.batch import Input
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.pending import PendingToken, resolved
from syclama.runtime.prompt import Prompt
from syclama.sampling import Sampler, log_probabilities

# N-gram lookup fills a batch of the draft model up to this many rows, which take little longer than one.
_ROWS_WITH_LOOKUP = 4
_N_TIMED_BATCHES = 4


@dataclass
class _History:
    """What the drafter keeps of one sequence between its drafts."""

    ngrams: NgramIndex = field(default_factory=NgramIndex)
    seq_id: Hashable = None  # The latest draft has left this prefix in the draft model's cache.
    # On a GPU, these are the latest draft's guesses.
    pending: list[PendingToken] = field(default_factory=list)
    # On a CPU, these are their probabilities, and the sequence's totals before they were verified.
    probabilities: list[float] = field(default_factory=list)
    n_drafted: int = 0
    n_accepted: int = 0


class ModelDrafter(SingleSequenceDrafter):
    """Guesses the draft model's greedy tokens.

    The draft model has a cache of its own. Each draft is a new request to it, and its prefix cache supplies all that
    earlier drafts have evaluated.

    On a CPU, a draft ends where the guesses so far are too unlikely for another to pay. Where the text repeats itself,
    n-gram lookup drafts for the draft model, which then makes several guesses in one batch.

    A GPU makes a whole draft before the host sees any of it, so it cannot stop at an unsure guess. One below
    `min_probability` shortens the sequence's next draft instead.
    """

    name = "model"

    def __init__(self, executor: ModelExecutor, target: Network, max_length: int, min_probability: float) -> None:
        """`executor` runs the draft model, which guesses for `target`."""
        self.executor = executor
        self.weighs_guesses = not executor.samples_on_device
        self._core = EngineCore(executor, n_rewritten=0)
        self._cache = executor.cache
        self._network = executor.memory_plan.network
        self._n_vocab = min(target.n_vocab, self._network.n_vocab)
        self._vocabulary = DraftVocabulary(executor, target)
        self._n_ubatch = executor.memory_plan.settings.n_ubatch
        self._max_length = max_length
        self._min_probability = min_probability
        self._greedy = Sampler(temperature=0)
        self._histories = WeakKeyDictionary[Sequence, _History]()
        self._calibration = Calibration()
        self._batch_seconds = deque[float](maxlen=_N_TIMED_BATCHES)
        self._logits = np.empty((_ROWS_WITH_LOOKUP, self._network.n_vocab), np.float32)

    def guess(self, sequence: Sequence, limit: int) -> list[int]:
        text = sequence.text_tokens()  # The draft model cannot see, so it guesses from the text around the images.
        if not text or max(text) >= self._n_vocab:
            return []  # It cannot read a token that it lacks.
        request = Sequence(Prompt(text), self._greedy)
        if self._catch_up_one_batch(request):
            return []
        limit = min(limit, self._max_length)
        history = self._histories.setdefault(sequence, _History())
        self._vocabulary.follow([sequence])
        self._cache.start(request, running=())
        if self._cache.can_rewind:
            # While the previous draft's prefix shares the last page, writing to that page would copy it.
            self._cache.drop_prefix(history.seq_id)
        history.seq_id = request.seq_id
        try:
            if self.executor.samples_on_device:
                return self._guess_on_device(history, request, limit)
            return self._guess_on_host(sequence, history, request, limit)
        finally:
            self._cache.truncate(len(request.tokens), request.seq_id)  # A prefix can have only tokens that we know.
            self._cache.release(request, keeps_prefix=True)
            if not self._cache.can_rewind:
                # The state cannot undo a rejected guess, so the next draft starts from this one's checkpoint.
                self._cache.drop_prefix_unless_alone(request.seq_id)

    def _guess_on_host(self, sequence: Sequence, history: _History, request: Sequence, limit: int) -> list[int]:
        if sequence.n_drafted > history.n_drafted:
            self._calibration.record(history.probabilities, sequence.n_accepted - history.n_accepted)
        probabilities = []
        chances: list[float] = []  # Each is the chance that a guess and all before it are accepted.
        for token, probability, needs_batch in self._guesses(history.ngrams, request):
            if token >= self._n_vocab or probability < self._min_probability:
                break
            request.tokens.append(token)
            probabilities.append(probability)
            chances.append(self._calibration.chance(probability) * (chances[-1] if chances else 1))
            if len(chances) == limit:
                break
            if needs_batch and self.costs and not self.costs.is_worth_extending(chances, min(self._batch_seconds)):
                break
        length = self.costs.best_length(chances) if self.costs else len(chances)
        history.probabilities = probabilities[:length]
        history.n_drafted = sequence.n_drafted
        history.n_accepted = sequence.n_accepted
        return request.tokens[request.n_prompt :][:length]

    def _guesses(self, ngrams: NgramIndex, request: Sequence) -> Iterator[tuple[int, float, bool]]:
        """Yield each guess, its probability, and whether the next needs another batch.

        The caller appends each guess to the request's tokens before it takes the next.
        """
        text = list(request.tokens)
        while True:
            began = perf_counter()
            looked_up = ngrams.continuation(text, request.tokens, self._room_for_lookup(request))
            batch = self._next_batch(request, request.tokens + looked_up, n_logits=1 + len(looked_up))
            if not batch:
                return
            logits = self._logits[: 1 + len(looked_up)]
            self.executor.forward(batch, logits)
            self._after_batch(request)
            logits[:, self._network.suppressed_tokens] = -np.inf
            self._batch_seconds.append(perf_counter() - began)
            for row, following in zip(logits, [*looked_up, None], strict=True):
                token = self._greedy.sample(row)
                if token != following:  # The batch's later rows follow a token that is not the guess.
                    self._cache.truncate(len(request.tokens), request.seq_id)
                    yield token, _probability(token, row), True
                    break
                yield token, _probability(token, row), False

    def _room_for_lookup(self, request: Sequence) -> int:
        """Return how many tokens from n-gram lookup may end the request's next batch."""
        if not self._cache.can_rewind:  # The wrong ones could not be taken back.
            return 0
        n_missing = len(request.tokens) - self._cache.length(request.seq_id)
        return max(min(_ROWS_WITH_LOOKUP, self._n_ubatch) - n_missing, 0)

    def _guess_on_device(self, history: _History, request: Sequence, limit: int) -> list[int]:
        if history.pending and self._min_probability:
            n_sure = len(list(takewhile(self._is_sure, history.pending)))
            limit = min(limit, 2 * n_sure + 1)
        tokens = list(request.tokens)
        draft: list[PendingToken] = []
        while len(draft) < limit and (batch := self._next_batch(request, tokens)):
            draft += self.executor.submit(batch, [Pick()], n_candidates=1)
            self._after_batch(request)
            tokens.append(draft[-1])
        history.pending = draft
        return list(draft)

    def _next_batch(self, request: Sequence, tokens: list[int], n_logits: int = 1) -> list[Input]:
        """Return a batch of those `tokens` that the cache lacks. It is empty if there is no room for them."""
        start = self._cache.length(request.seq_id)
        if not self._cache.make_room({request.seq_id: len(tokens) - start}):
            return []
        return [Input(tokens[start:], range(start, len(tokens)), n_logits, request.seq_id)]

    def _after_batch(self, request: Sequence) -> None:
        request.n_evaluated = self._cache.length(request.seq_id)
        if request.n_evaluated == request.n_prompt:
            self._cache.after_prefill_batch(request)

    def _is_sure(self, token: PendingToken) -> bool:
        return _probability(resolved(token), token.candidates()) >= self._min_probability

    def _catch_up_one_batch(self, request: Sequence) -> bool:
        """Prefill one batch if the draft model is further behind than that, and say whether it was.

        All sequences wait for a draft, so a long prompt is spread over several steps.
        """
        end = self._cache.find_prefix(request, running=()).length + self._n_ubatch
        if end >= request.n_prompt:
            return False
        self._core.run_to_end(Sequence(Prompt(request.tokens[:end]), self._greedy, max_tokens=0))
        return True


def _probability(token: int, logits: Logits) -> float:
    _, log_probability = log_probabilities(logits, token, 0)[0]
    return float(np.exp(log_probability))


def check_same_vocabulary(model: GGUFFile, draft: GGUFFile) -> None:
    """Refuse a draft model whose tokens differ. The sizes may, since models pad their vocabularies differently."""
    model_tokens = model.get("tokenizer.ggml.tokens", list, [])
    draft_tokens = draft.get("tokenizer.ggml.tokens", list, [])
    for token, (expected, found) in enumerate(zip(model_tokens, draft_tokens, strict=False)):
        is_padding = expected.startswith("[PAD") or found.startswith("[PAD")
        if found != expected and not is_padding:
            raise Error(
                f"{draft.path} cannot draft for {model.path.name}: token {token} is {found!r} and not {expected!r}; "
                "use a draft model with the same vocabulary"
            )
