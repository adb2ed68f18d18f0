"""From texts to the jobs that embed or score them, and from those to the results."""

import re
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from sycl_backend import Error
from syclama.checks import whole_numbers
from syclama.generation.pooling import PoolingSequence
from syclama.layers.network import Network
from syclama.llm.input_processor import InputProcessor
from syclama.llm.request import BadRequest, TextOrTokens


def _embedding_pooling(network: Network, asked: str | None, embeds_with_any_model: bool) -> str | None:
    """Return None if the model was not made for embeddings, and nobody has asked for them."""
    pooling = asked or network.pooling
    if pooling and pooling != "rank":
        return pooling
    is_embedding_model = network.is_encoder and not network.n_scores
    if not is_embedding_model and not embeds_with_any_model:
        return None
    if pooling == "rank":
        return "cls" if network.is_encoder else "last"
    return "mean"


class Embedder:
    """Prepares the texts of embedding and reranking requests, and refuses what the model was not made for."""

    def __init__(self, input_processor: InputProcessor, pooling: str | None, embeds_with_any_model: bool) -> None:
        network = input_processor.memory_plan.network
        settings = input_processor.memory_plan.settings
        self._tokenizer = input_processor.tokenizer
        self._memory_plan = input_processor.memory_plan
        self._network = network
        if pooling == "rank" and not network.n_scores:
            raise Error("this model has no classifier to rank with; leave out --rerank and --pooling rank")
        self._pooling = _embedding_pooling(network, pooling, embeds_with_any_model)
        self.limit = min(network.n_ctx_train, settings.n_ubatch) if network.is_encoder else settings.n_ctx
        self._template = network.weights.file.get("tokenizer.chat_template.rerank", str, "")

    def _encoded(self, text: Any, room: int, truncate: bool, special: bool = False) -> list[int]:
        if not isinstance(text, str):
            raise BadRequest(f"each text must be a string, not {type(text).__name__}", "input")
        tokens = self._tokenizer.encode_prefix(text, room + 1, special)
        if room < 0 or (len(tokens) > room and not truncate):
            remedy = "shorten it, or ask to truncate it" + ", or raise -c" * (not self._network.is_encoder)
            raise BadRequest(
                f"a text has more than the {self.limit} tokens that fit; {remedy}", "input", "context_length_exceeded"
            )
        return tokens[:room]

    def _job(self, tokens: list[int], pooling: str, n_first: int | None = None) -> PoolingSequence:
        if not tokens:
            raise BadRequest("a text is empty", "input")
        if not self._network.is_encoder:
            self._memory_plan.check_prefill(0, len(tokens))
            return PoolingSequence(tokens, pooling)
        second, n_first = self._network.n_ctx_train, n_first or len(tokens)
        return PoolingSequence(tokens, pooling, [*range(n_first), *range(second + n_first, second + len(tokens))])

    def embedding(self, text: TextOrTokens, truncate: bool = False) -> PoolingSequence:
        """Tokens are taken as they are."""
        if not self._pooling:
            raise BadRequest(
                "this model was not made for embeddings; use an embedding model, or start the server with "
                "--embeddings or --pooling (embeddings=True in Python) to embed with this one",
                code="not_supported",
            )
        if not isinstance(text, str) and isinstance(text, Sized):
            if len(text) > self.limit and not truncate:
                raise BadRequest(
                    f"a text has {len(text)} tokens, and {self.limit} fit", "input", "context_length_exceeded"
                )
            return self._job(whole_numbers("token", text, self._network.n_vocab - 1)[: self.limit], self._pooling)
        before, after = self._tokenizer.bos_and_eos
        return self._job(
            before + self._encoded(text, self.limit - len(before + after), truncate) + after, self._pooling
        )

    def ranking(self, query: str, texts: Sequence[str], truncate: bool = False) -> list[PoolingSequence]:
        """Return one job for each text, which scores it against the query."""
        if not self._network.n_scores:
            raise BadRequest(
                "this model has no classifier to rerank with; use a reranker, such as a cross-encoder or "
                "Qwen3-Reranker, or compare embeddings yourself",
                code="not_supported",
            )
        before, after = self._tokenizer.bos_and_eos
        parts = [before, after, after]
        if self._template:
            marked = re.split(r"\{query\}|\{document\}", self._template, maxsplit=2)
            parts = [self._tokenizer.encode(part, special=True, bos=False) for part in (*marked, "", "")[:3]]
        room = self.limit - sum(map(len, parts))
        asked = self._encoded(query, room // 2 if truncate else room, truncate)
        start, sequences = parts[0] + asked + parts[1], []
        for text in texts:
            tokens = start + self._encoded(text, room - len(asked), truncate) + parts[2]
            if self._template:  # whose words join those of the texts
                whole = (
                    self._tokenizer.encode_in_template(marked, [query, text]) if len(tokens) < self.limit else tokens
                )
                tokens = whole if len(whole) <= self.limit else tokens
            sequences.append(self._job(tokens, "rank", len(start)))
        return sequences

    def embeddings(
        self, sequences: Sequence[PoolingSequence], normalize: bool = True, dimensions: int | None = None
    ) -> np.ndarray:
        rows = _finite(sequences).reshape(len(sequences), self._network.n_embd)[:, :dimensions]
        return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12) if normalize else rows

    def scores(self, sequences: Sequence[PoolingSequence]) -> np.ndarray:
        """A score is the classifier's one logit, or the probability of its first class."""
        rows = _finite(sequences).reshape(len(sequences), self._network.n_scores)
        return rows[:, 0] if rows.shape[1] == 1 else np.exp(rows[:, 0] - np.logaddexp.reduce(rows, axis=1))


def _finite(sequences: Sequence[PoolingSequence]) -> np.ndarray:
    for sequence in sequences:
        if sequence.error:
            raise sequence.error
    if not np.isfinite(rows := np.array([sequence.result for sequence in sequences], np.float32)).all():
        raise Error("the model's results hold NaN or infinity; its file may be damaged")
    return rows
