"""Drafts from a smaller model that has the same vocabulary (`--model-draft`)."""

import numpy as np

from gguf_io import GGUFFile
from sycl_backend import Error
from syclama.generation.core import EngineCore
from syclama.generation.drafter import SingleSequenceDrafter
from syclama.generation.sequence import Sequence
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.prompt import Prompt, are_plain_tokens
from syclama.sampling import Sampler, log_probabilities


class ModelDrafter(SingleSequenceDrafter):
    """Guesses the draft model's greedy tokens, for as long as that model is sure of them.

    The draft model has an engine core of its own. Each draft is a new request to it, and its prefix cache supplies all
    that earlier drafts have evaluated.
    """

    name = "model"

    def __init__(self, executor: ModelExecutor, n_vocab: int, max_length: int, min_probability: float) -> None:
        """`executor` runs the draft model, and `n_vocab` is the target model's."""
        self.core = EngineCore(executor, n_rewritten=0)
        self._n_vocab = min(n_vocab, executor.memory_plan.network.n_vocab)
        self._n_ubatch = executor.memory_plan.settings.n_ubatch
        self._max_length = max_length
        self._min_probability = min_probability

    def guess(self, sequence: Sequence, limit: int) -> list[int]:
        keys = sequence.keys()
        if not are_plain_tokens(keys) or keys.max() >= self._n_vocab:
            return []  # The draft model cannot read the target's embeddings, or a token that it lacks.
        request = Sequence(Prompt(sequence.tokens), Sampler(temperature=0), min(limit, self._max_length))
        if self._catch_up_one_batch(request):
            return []
        draft: list[int] = []

        def take_or_stop(token: int, logits: np.ndarray) -> bool:
            if token >= self._n_vocab or not self._is_sure(token, logits):
                return True
            draft.append(token)
            return False

        request.on_token = take_or_stop
        self.core.run_to_end(request)
        if not self.core.cache.can_rewind:
            # The state cannot undo a rejected guess, so the next draft starts from this one's checkpoint.
            self.core.cache.drop_prefix_unless_alone(request.seq_id)
        return draft

    def _is_sure(self, token: int, logits: np.ndarray) -> bool:
        if not self._min_probability:
            return True
        _, log_probability = log_probabilities(logits, token, 0)[0]
        return bool(np.exp(log_probability) >= self._min_probability)

    def _catch_up_one_batch(self, request: Sequence) -> bool:
        """Prefill one batch if the draft model is further behind than that, and say whether it was.

        All sequences wait for a draft, so a long prompt is spread over several steps.
        """
        end = self.core.cache.find_prefix(request, running=()).length + self._n_ubatch
        if end >= request.n_prompt:
            return False
        self.core.run_to_end(Sequence(Prompt(request.tokens[:end]), Sampler(temperature=0), max_tokens=0))
        return True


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
