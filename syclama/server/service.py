"""From OpenAI's bodies to the requests that an `LLM` answers. This runs outside the scheduler's thread."""

from typing import Any

from sycl_backend import Error
from syclama import options
from syclama.llm import LLM, request
from syclama.llm.answer import Answer
from syclama.server.errors import Refusal
from syclama.server.requests import MAX_CHOICES, Chat, Completion, Generating, Tool


class Service:
    def __init__(self, llm: LLM, name: str) -> None:
        self.loop, self._responder, self.name = llm._host.loop, llm._host.responder, name
        self.tokenizer, self.n_ctx = self._responder.tokenizer, self._responder.n_ctx

    def complete(self, body: Completion) -> list[Answer]:
        given: Any = body.prompt
        prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        if len(prompts) * body.n > MAX_CHOICES:
            raise Refusal(400, f"a request may ask for at most {MAX_CHOICES} answers", "prompt")
        if body.echo and body.logprobs is not None:
            raise Refusal(
                400, "the prompt's own log probabilities are not computed, so echo cannot have logprobs", "echo"
            )
        common = _common(body, body.max_tokens, body.logprobs)
        return self._responder.complete(request.Completion(prompts=prompts, echo=body.echo, **common))

    def chat(self, body: Chat) -> list[Answer]:
        if not self._responder.has_template:
            raise Refusal(400, "the model has no chat template; start the server with --chat-template-file")
        limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        effort = body.model_dump(include={"reasoning_effort"}, exclude_none=True)
        chat = request.Chat(
            messages=[message.model_dump() for message in body.messages],
            tools=[tool.model_dump() for tool in body.tools],
            tool_choice=body.tool_choice.model_dump() if isinstance(body.tool_choice, Tool) else body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            template_variables=effort | body.chat_template_kwargs,
            **_common(body, limit, body.top_logprobs if body.logprobs else None),
        )
        return self._responder.chat(chat)


def _common(body: Generating, max_tokens: int | None, n_best: int | None) -> dict[str, Any]:
    """The fields of any request."""
    generation = body.model_dump(include=set(options.table(options.SamplingOptions)), exclude_none=True)
    generation["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
    generation |= {"top_k": 0} if body.top_k == -1 else {}
    generation |= {"seed": body.seed % (1 << 64)} if body.seed is not None and body.seed != -1 else {}
    generation |= {"ignore_eos": True} if body.ignore_eos else {}
    generation |= {} if max_tokens is None else {"max_tokens": None if max_tokens < 0 else max_tokens}
    wanted = body.response_format
    if wanted.type == "json_schema" and not wanted.json_schema:
        raise Error("response_format has the type json_schema, and no json_schema")
    schema = None if wanted.type == "text" else (wanted.json_schema or wanted).schema_
    return {"generation": generation, "stop": body.stop, "schema": schema, "n": body.n, "n_best": n_best}
