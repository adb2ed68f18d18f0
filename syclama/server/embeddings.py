"""Serves embeddings in OpenAI's and llama.cpp's formats, and reranking in Jina's, Cohere's and TEI's."""

import base64
from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import AliasChoices, Field
from starlette.requests import Request
from starlette.responses import Response

from syclama.generation.pooling import PoolingSequence
from syclama.server.bodies import Body, Json, LenientBody, ListOf, Token, name_set
from syclama.server.errors import HttpError
from syclama.server.json_output import dump_long_list, json_response, json_response_with_list
from syclama.server.service import Service

MAX_TEXTS = 2048
_INT16_SCALE = 32760  # llama.cpp scales the largest value to this, which fits 16 bits.


class Texts(Body):
    """The fields that embedding and reranking share."""

    IGNORED_FIELDS = name_set("model user priority request_id id_slot cache_prompt keep_alive")
    SUPPORTED_VALUES = {
        "add_special_tokens": (True,),
        "truncation_side": ("right",),
        "truncation_direction": ("right", "Right"),
    }
    truncate: bool = False
    truncate_prompt_tokens: Literal[-1] | None = None  # In vLLM, this cuts a text to what fits.

    @property
    def truncates(self) -> bool:
        return self.truncate or self.truncate_prompt_tokens is not None


class Embeddings(Texts):
    """The body of /v1/embeddings and /embeddings."""

    SUPPORTED_VALUES = {
        **Texts.SUPPORTED_VALUES,
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "stream": (False,),
    }
    input: str | ListOf[str] | ListOf[Token] | ListOf[ListOf[Token]] = Field(
        validation_alias=AliasChoices("input", "content")
    )
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    normalize: bool = Field(True, validation_alias=AliasChoices("normalize", "use_activation"))
    embd_normalize: int = Field(2, ge=-1, le=64)  # In llama.cpp, -1 is none, 0 the largest value, and p the p-norm.

    def normalized(self, rows: np.ndarray) -> np.ndarray:
        """Scale each row of [texts, dimensions] as the request asks."""
        if not self.normalize or self.embd_normalize < 0:
            return rows
        exact = rows.astype(np.float64)
        if self.embd_normalize == 0:
            norms = np.abs(exact).max(axis=1, keepdims=True) / _INT16_SCALE
        else:
            norms = np.linalg.norm(exact, self.embd_normalize, axis=1, keepdims=True)
        return (exact / np.maximum(norms, 1e-12)).astype(np.float32)


class Document(LenientBody):
    """A text to rank."""

    text: str


class Rerank(Texts):
    """The body of /v1/rerank. With `texts` in place of `documents`, the answer has the format of Hugging Face's TEI."""

    SUPPORTED_VALUES = {**Texts.SUPPORTED_VALUES, "rank_fields": (["text"],)}
    query: str
    documents: ListOf[str | Document] | None = Field(None, max_length=MAX_TEXTS)
    texts: ListOf[str] | None = Field(None, max_length=MAX_TEXTS)
    top_n: int | None = Field(None, ge=0, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool = Field(False, validation_alias=AliasChoices("return_documents", "return_text"))
    raw_scores: bool | None = None


def _response_header(service: Service, sequences: Sequence[PoolingSequence]) -> Json:
    n_tokens = sum(sequence.n_prompt for sequence in sequences)
    return {"object": "list", "model": service.name, "usage": {"prompt_tokens": n_tokens, "total_tokens": n_tokens}}


async def _compute_embeddings(
    service: Service, request: Request, body: Embeddings
) -> tuple[list[PoolingSequence], np.ndarray]:
    """Return the finished sequences, and their embeddings as [texts, dimensions]."""
    embedder = service.engine.embedder
    width = service.input_processor.memory_plan.network.n_embd
    is_one_text = isinstance(body.input, str) or not body.input or isinstance(body.input[0], int)
    texts: Sequence = [body.input] if is_one_text else body.input
    if len(texts) > MAX_TEXTS:
        raise HttpError(400, f"a request may have at most {MAX_TEXTS} texts", "input")
    if (body.dimensions or 0) > width:
        raise HttpError(400, f"this model's embeddings have {width} dimensions", "dimensions")
    sequences = await service.run_pooling(request, lambda: [embedder.embedding(text, body.truncates) for text in texts])

    def rows() -> np.ndarray:
        return body.normalized(embedder.embeddings(sequences, normalize=False, dimensions=body.dimensions))

    return sequences, await service.in_thread(request, rows)


def _encode_embedding(row: np.ndarray, encoding_format: str) -> list[float] | str:
    return row.tolist() if encoding_format == "float" else base64.b64encode(row.tobytes()).decode()


async def embed(service: Service, request: Request) -> Response:
    body = await service.read_body(request, Embeddings)
    sequences, rows = await _compute_embeddings(service, request, body)

    def result() -> Response:
        data = [
            {"object": "embedding", "index": index, "embedding": _encode_embedding(row, body.encoding_format)}
            for index, row in enumerate(rows)
        ]
        return json_response_with_list(_response_header(service, sequences), "data", data, rows.shape[1])

    return await service.in_thread(request, result)


async def embed_as_llama_cpp(service: Service, request: Request) -> Response:
    """This route gives a bare list, and for each text a list of vectors, which with pooling holds one."""
    body = await service.read_body(request, Embeddings)
    _, rows = await _compute_embeddings(service, request, body)

    def result() -> Response:
        data = [
            {"index": index, "embedding": [_encode_embedding(row, body.encoding_format)]}
            for index, row in enumerate(rows)
        ]
        return Response(dump_long_list(data, rows.shape[1]), media_type="application/json")

    return await service.in_thread(request, result)


async def rerank(service: Service, request: Request) -> Response:
    body = await service.read_body(request, Rerank)
    embedder = service.engine.embedder
    # With one class, a score is a logit. With several, it is the probability of the first.
    n_scores = service.input_processor.memory_plan.network.n_scores
    if (body.documents is None) == (body.texts is None):
        raise HttpError(400, "the body needs either documents or texts", "documents")
    if body.raw_scores and n_scores > 1:
        raise HttpError(400, "this model's scores are probabilities, so raw_scores cannot be true", "raw_scores")
    texts = body.texts or [each if isinstance(each, str) else each.text for each in body.documents or ()]
    sequences = await service.run_pooling(request, lambda: embedder.ranking(body.query, texts, body.truncates))
    scores = embedder.scores(sequences)
    order = np.argsort(-scores, kind="stable")[: body.top_n].tolist()
    if body.raw_scores is False and n_scores == 1:
        scores = np.exp(-np.logaddexp(0, -scores))  # This is the sigmoid of the classifier's logit.

    results = []
    for index in order:
        if body.texts is None:
            result = {"index": index, "relevance_score": float(scores[index])}
            quoted: Json = {"document": {"text": texts[index]}}
        else:
            result = {"index": index, "score": float(scores[index])}
            quoted = {"text": texts[index]}
        results.append(result | quoted if body.return_documents else result)
    if body.texts is not None:
        return json_response(results)
    return json_response(_response_header(service, sequences) | {"results": results})


POSTS = {"/v1/embeddings": embed, "/embedding": embed_as_llama_cpp, "/embeddings": embed_as_llama_cpp}
POSTS |= dict.fromkeys(("/v1/rerank", "/rerank", "/v1/reranking", "/reranking"), rerank)
