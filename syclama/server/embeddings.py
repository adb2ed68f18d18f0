"""Embeddings as OpenAI has them, and reranking as Jina and Cohere do."""

import base64
from typing import Literal

import numpy as np
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from syclama.server.bodies import Body, Json, Many, Token
from syclama.server.errors import Refusal
from syclama.server.service import Service, as_json, with_long_list

MAX_TEXTS = 2048


class Embeddings(Body):
    HARMLESS = "model user"
    input: str | Many[str] | Many[Token] | Many[Many[Token]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    truncate: bool = False


class Document(Body):
    text: str


class Rerank(Body):
    HARMLESS = "model user"
    query: str
    documents: Many[str | Document] = Field(max_length=MAX_TEXTS)
    top_n: int | None = Field(None, ge=0)
    return_documents: bool = False
    truncate: bool = False


def _counts(service: Service, n_tokens: int) -> Json:
    return {"object": "list", "model": service.name, "usage": {"prompt_tokens": n_tokens, "total_tokens": n_tokens}}


async def embed(service: Service, request: Request) -> Response:
    body, reader, width = (
        await service.read(request, Embeddings),
        service.host.reader,
        service.responder.layout.network.width,
    )
    texts: list = (
        [body.input] if isinstance(body.input, str) or not body.input or isinstance(body.input[0], int) else body.input
    )
    if len(texts) > MAX_TEXTS:
        raise Refusal(400, f"a request may have at most {MAX_TEXTS} texts", "input")
    if (body.dimensions or 0) > width:
        raise Refusal(400, f"this model's embeddings have {width} dimensions", "dimensions")
    jobs = await service.read_texts(request, lambda: [reader.embedding(text, body.truncate) for text in texts])

    def result() -> Response:
        rows = reader.embeddings(jobs, dimensions=body.dimensions)
        values = (
            row.tolist() if body.encoding_format == "float" else base64.b64encode(row.tobytes()).decode()
            for row in rows
        )
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(values)]
        return with_long_list(_counts(service, sum(job.n_prompt for job in jobs)), "data", data, width)

    return await service.aside(request, result)


async def rerank(service: Service, request: Request) -> Response:
    body, reader = await service.read(request, Rerank), service.host.reader
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    jobs = await service.read_texts(request, lambda: reader.ranking(body.query, texts, body.truncate))
    scores = reader.scores(jobs)
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in np.argsort(-scores, kind="stable")[: body.top_n].tolist()
    ]
    return as_json(_counts(service, sum(job.n_prompt for job in jobs)) | {"results": results})


POSTS = {"/v1/embeddings": embed} | dict.fromkeys(("/v1/rerank", "/rerank", "/v1/reranking", "/reranking"), rerank)
