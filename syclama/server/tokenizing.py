"""Serves the model's tokenizer, in the fields of both llama.cpp and vLLM. lm-eval's remote tokenizer uses vLLM's."""

from typing import Self

from pydantic import model_validator
from starlette.requests import Request
from starlette.responses import Response

from syclama.server.bodies import Body, Json, ListOf, Token, name_set
from syclama.server.json_output import json_response, json_response_with_list
from syclama.server.service import Service


class Tokenize(Body):
    """The body of /tokenize."""

    IGNORED_FIELDS = name_set("model")
    content: str | None = None
    add_special: bool | None = None
    parse_special: bool = True
    with_pieces: bool = False
    # These are vLLM's names for the first two.
    prompt: str | None = None
    add_special_tokens: bool | None = None

    @model_validator(mode="after")
    def _has_one_text(self) -> Self:
        if (self.content is None) == (self.prompt is None):
            raise ValueError("it needs either content or prompt")
        return self

    @property
    def text(self) -> str:
        return self.content or self.prompt or ""

    @property
    def adds_bos(self) -> bool:
        """By default, vLLM adds the model's BOS token and llama.cpp does not."""
        asked = self.add_special_tokens if self.add_special is None else self.add_special
        return self.prompt is not None if asked is None else asked


class Detokenize(Body):
    """The body of /detokenize."""

    IGNORED_FIELDS = name_set("model")
    tokens: ListOf[Token]


async def tokenize(service: Service, request: Request) -> Response:
    body = await service.read_body(request, Tokenize)
    tokenizer = service.tokenizer

    def with_piece(token: int) -> Json:
        """As in llama.cpp, a piece that is not valid UTF-8 is given as a list of bytes."""
        piece = tokenizer.piece(token)
        try:
            return {"id": token, "piece": piece.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(piece)}

    def result() -> Response:
        tokens = tokenizer.encode(body.text, body.parse_special, bos=None if body.adds_bos else False)
        if not body.with_pieces:
            return json_response_with_list({}, "tokens", tokens)
        entries = {token: with_piece(token) for token in set(tokens)}
        return json_response_with_list({}, "tokens", [entries[token] for token in tokens])

    return await service.in_thread(request, result)


async def detokenize(service: Service, request: Request) -> Response:
    body = await service.read_body(request, Detokenize)
    text = await service.in_thread(request, lambda: service.tokenizer.decode(body.tokens))
    return json_response({"content": text, "prompt": text})


async def tokenizer_info(service: Service, request: Request) -> Response:
    await service.use_model(request, service.named_model(request), service.hosting.options.autoloads)
    tokenizer = service.tokenizer
    input_processor = service.input_processor

    def spelling(token: int | None) -> str | None:
        return None if token is None else tokenizer.piece(token).decode(errors="replace")

    return json_response(
        {
            "bos_token": spelling(tokenizer.bos_id),
            "eos_token": spelling(tokenizer.eos_id),
            "add_bos_token": tokenizer.add_bos,
            "chat_template": input_processor.template.source if input_processor.has_template else None,
        }
    )


POSTS = {"/tokenize": tokenize, "/detokenize": detokenize}
GETS = {"/tokenizer_info": tokenizer_info}
