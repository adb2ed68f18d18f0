"""Embeddings and reranking: from texts to the sequences that the engine prefills, and from those to the results."""

import re
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from sycl_backend import Error
from syclama.checks import whole_numbers
from syclama.generation import Prompt
from syclama.generation.pooling import PoolingSequence
from syclama.layers.network import Network
from syclama.llm.input_processor import InputProcessor
from syclama.llm.request import BadRequest, TextOrTokens

_TOO_LONG = "context_length_exceeded"


def _embedding_pooling(network: Network, asked: str | None, embeds_with_any_model: bool) -> str | None:
    """Return the pooling for embeddings, or None if the model was not made for them and nobody has asked for them."""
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
        # This is the most tokens of one text. An encoder needs all of them in one batch.
        self.limit = min(network.n_ctx_train, settings.n_ubatch) if network.is_encoder else settings.n_ctx
        self._rerank_template = network.weights.file.get("tokenizer.chat_template.rerank", str, "")

    def embedding(self, text: TextOrTokens, truncate: bool = False) -> PoolingSequence:
        """Return the sequence that embeds one text. A text gets BOS and EOS, and tokens are taken as they are."""
        if not self._pooling:
            raise BadRequest(
                "this model was not made for embeddings; use an embedding model, or start the server with "
                "--embeddings or --pooling (embeddings=True in Python) to embed with this one",
                code="not_supported",
            )
        if not isinstance(text, str) and isinstance(text, Sized):
            if len(text) > self.limit and not truncate:
                raise BadRequest(f"a text has {len(text)} tokens, and {self.limit} fit", "input", _TOO_LONG)
            tokens = whole_numbers("token", text, self._network.n_vocab - 1)[: self.limit]
        else:
            bos, eos = self._tokenizer.bos_and_eos
            tokens = bos + self._encode(text, self.limit - len(bos) - len(eos), truncate) + eos
        return self._new_sequence(tokens, self._pooling)

    def ranking(self, query: str, texts: Sequence[str], truncate: bool = False) -> list[PoolingSequence]:
        """Return one sequence for each text, which scores it against the query."""
        if not self._network.n_scores:
            raise BadRequest(
                "this model has no classifier to rerank with; use a reranker, such as a cross-encoder or "
                "Qwen3-Reranker, or compare embeddings yourself",
                code="not_supported",
            )
        # A prompt is: before, the query, between, the text, after.
        bos, eos = self._tokenizer.bos_and_eos
        before, between, after = bos, eos, eos
        if self._rerank_template:
            template_parts = re.split(r"\{query\}|\{document\}", self._rerank_template, maxsplit=2)
            three_parts = [*template_parts, "", ""][:3]
            before, between, after = (self._tokenizer.encode(part, special=True, bos=False) for part in three_parts)
        room = self.limit - len(before) - len(between) - len(after)
        query_tokens = self._encode(query, room // 2 if truncate else room, truncate)
        first_segment = before + query_tokens + between
        sequences = []
        for text in texts:
            tokens = first_segment + self._encode(text, room - len(query_tokens), truncate) + after
            if self._rerank_template and len(tokens) < self.limit:
                # Nothing was cut, so the template's words can merge with those of the texts, as they did in training.
                merged = self._tokenizer.encode_in_template(template_parts, [query, text])
                tokens = merged if len(merged) <= self.limit else tokens
            sequences.append(self._new_sequence(tokens, "rank", len(first_segment)))
        return sequences

    def embeddings(
        self, sequences: Sequence[PoolingSequence], normalize: bool = True, dimensions: int | None = None
    ) -> np.ndarray:
        """Return float32 [sequences, dimensions] from finished sequences."""
        rows = _results(sequences).reshape(len(sequences), self._network.n_embd)[:, :dimensions]
        if not normalize:
            return rows
        return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)

    def scores(self, sequences: Sequence[PoolingSequence]) -> np.ndarray:
        """Return float32 [sequences]. A score is the classifier's one logit, or the probability of its first class."""
        logits = _results(sequences).reshape(len(sequences), self._network.n_scores)
        if logits.shape[1] == 1:
            return logits[:, 0]
        return np.exp(logits[:, 0] - np.logaddexp.reduce(logits, axis=1))

    def _encode(self, text: Any, room: int, truncate: bool) -> list[int]:
        """Return at most `room` tokens of a text. A longer text is refused, unless it may be truncated."""
        if not isinstance(text, str):
            raise BadRequest(f"each text must be a string, not {type(text).__name__}", "input")
        tokens = self._tokenizer.encode_prefix(text, room + 1, False)
        if room < 0 or (len(tokens) > room and not truncate):
            remedy = "shorten it, or ask to truncate it"
            if not self._network.is_encoder:
                remedy += ", or raise -c"
            raise BadRequest(f"a text has more than the {self.limit} tokens that fit; {remedy}", "input", _TOO_LONG)
        return tokens[:room]

    def _new_sequence(self, tokens: list[int], pooling: str, n_first_segment: int | None = None) -> PoolingSequence:
        if not tokens:
            raise BadRequest("a text is empty", "input")
        if not self._network.is_encoder:
            self._memory_plan.check_prefill(0, len(tokens))
            return PoolingSequence(Prompt(tokens), pooling)
        # BERT tells a pair's two segments apart. The second one's positions are shifted by the training length,
        # which the model's embedding layer reads as the second token type.
        n_first = n_first_segment or len(tokens)
        shift = self._network.n_ctx_train
        positions = [*range(n_first), *range(shift + n_first, shift + len(tokens))]
        return PoolingSequence(Prompt(tokens, positions=positions), pooling, is_encoder=True)


def _results(sequences: Sequence[PoolingSequence]) -> np.ndarray:
    """Return the sequences' results as rows, or raise the first one's error."""
    for sequence in sequences:
        if sequence.error:
            raise sequence.error
    rows = np.array([sequence.result for sequence in sequences], np.float32)
    if not np.isfinite(rows).all():
        raise Error("the model's results hold NaN or infinity; its file may be damaged")
    return rows
