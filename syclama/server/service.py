"""From a request to its jobs. This runs outside the scheduler's thread, and does all that may refuse a request."""

import json
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

from sycl_backend import Error
from syclama.chat import ChatTemplate, Message, ReplyParser
from syclama.chat.dialects import HARMONY, closing_of
from syclama.checks import whole_numbers
from syclama.generation import Job, Scheduler
from syclama.generation.grammar import Grammars
from syclama.generation.job import Constraint
from syclama.sampling import Sampler
from syclama.server.choice import Choice
from syclama.server.errors import Refusal
from syclama.server.requests import MAX_CHOICES, Chat, ChatMessage, Completion, Generating, Tool
from syclama.tokenizer import Tokenizer


class Service:
    def __init__(
        self,
        scheduler: Scheduler,
        tokenizer: Tokenizer,
        template_source: str | None,
        name: str,
        sampling: dict[str, Any],
        max_tokens: int | None,
    ) -> None:
        """`sampling` and `max_tokens` serve the requests that do not give their own."""
        self.scheduler, self.tokenizer, self.name, self.layout = scheduler, tokenizer, name, scheduler.engine.layout
        self._sampling, self._max_tokens = sampling, max_tokens
        file = self.layout.network.weights.file
        has_template = template_source is not None or "tokenizer.chat_template" in file.metadata
        self._template = ChatTemplate(file, tokenizer, template_source) if has_template else None

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.layout.network.n_vocab)

    def _fitting(self, text: str, tokenize: Callable[[], list[int]]) -> list[int]:
        n_ctx = self.layout.settings.n_ctx
        tokens = None if self.tokenizer.surely_exceeds(text, n_ctx) else tokenize()
        if tokens is None or len(tokens) >= n_ctx:
            count = f"more than {n_ctx}" if tokens is None else len(tokens)
            message = f"the prompt has {count} tokens, and the context holds {n_ctx} with the answer; raise -c"
            raise Refusal(400, message, code="context_length_exceeded")
        self.scheduler.check(len(tokens))
        return tokens

    def _sampler(self, request: Generating, index: int) -> Sampler:
        options = self._sampling | request.model_dump(include=set(self._sampling) - {"logit_bias"}, exclude_none=True)
        options["top_k"] = max(options["top_k"], 0)
        options["seed"] = None if options["seed"] == -1 else options["seed"] % (1 << 64) + index
        options["logit_bias"] = options["logit_bias"] | {int(token): bias for token, bias in request.logit_bias.items()}
        options["logit_bias"] |= dict.fromkeys(self.tokenizer.end_ids if request.ignore_eos else (), -math.inf)
        sampler = Sampler(**options)
        sampler.check_vocabulary(self.layout.network.n_vocab)
        return sampler

    def _choice(
        self, request: Generating, prompt: list[int], index: int, constraint: Constraint | None, n_best: int | None
    ) -> Choice:
        asked = getattr(request, "max_completion_tokens", None)
        asked = request.max_tokens if asked is None else asked
        limit = self._max_tokens if asked is None else None if asked < 0 else asked
        job = Job(prompt, self._sampler(request, index), limit, self.tokenizer.end_ids, constraint)
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        shown = self._template.dialect.markers if self._template and isinstance(request, Chat) else ()
        return Choice(job, self.tokenizer.stream(shown), [stop for stop in stops if stop], n_best)

    def complete(self, request: Completion) -> list[Choice]:
        given: Any = request.prompt
        prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        if len(prompts) * request.n > MAX_CHOICES:
            raise Refusal(400, f"a request may ask for at most {MAX_CHOICES} answers", "prompt")
        if request.echo and request.logprobs is not None:
            raise Refusal(
                400, "the prompt's own log probabilities are not computed, so echo cannot have logprobs", "echo"
            )
        choices, schema = [], _schema(request)
        for prompt in prompts:
            tokens = self._prompt_tokens(prompt)
            for index in range(request.n):
                constraint = None if schema is None else self._grammars.json(schema)
                choices.append(self._choice(request, tokens, index, constraint, request.logprobs))
                if request.echo:
                    choices[-1].opening = prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt)
        return choices

    def _prompt_tokens(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            return self._fitting(prompt, lambda: self.tokenizer.encode(prompt, special=True))
        return whole_numbers("token", self._fitting("", lambda: prompt), self.layout.network.n_vocab - 1)

    def chat(self, request: Chat) -> list[Choice]:
        if self._template is None:
            raise Refusal(400, "the model has no chat template; start the server with --chat-template-file")
        template, dialect, chosen = self._template, self._template.dialect, request.tool_choice
        schemas = {tool.function.name: tool.function.parameters for tool in request.tools if chosen != "none"}
        if schemas and not dialect.call:
            raise Refusal(400, "this model's chat template has no tool calls of a known kind", "tools")
        options = request.model_dump(include={"reasoning_effort"}, exclude_none=True) | request.chat_template_kwargs
        tools = [tool.model_dump() for tool in request.tools if dialect.call]
        prompt = template.render([_message(message) for message in request.messages], tools, options)
        before_content = ReplyParser(dialect, prompt.text).before_content

        schema, opening, closing = _schema(request), "", ""
        after = self.tokenizer.encode(dialect.thinking[1], True, False) if before_content else []
        if dialect.call and (isinstance(chosen, Tool) or chosen == "required"):
            # The answer is begun for the model, as far as the call is known.
            name = (
                chosen.function.name if isinstance(chosen, Tool) else next(iter(schemas)) if len(schemas) == 1 else ""
            )
            opening = f"\n{dialect.thinking[1]}\n\n" if before_content and dialect is not HARMONY else ""
            opening += dialect.call[0] + dialect.around_name[0] + (name and name + dialect.around_name[1])
            schema, after = schemas[name] if name and dialect.json_arguments else None, []
            closing = "" if schema is None else closing_of(opening)
        tokens = self._fitting(prompt.text, lambda: template.tokenize(prompt._replace(text=prompt.text + opening)))

        choices = []
        for index in range(request.n):
            constraint = None if schema is None else self._grammars.json(schema, after)
            choice = self._choice(
                request, tokens, index, constraint, request.top_logprobs if request.logprobs else None
            )
            choice.parser, choice.opening, choice.closing = ReplyParser(dialect, prompt.text, schemas), opening, closing
            choice.most_calls = 1 if isinstance(chosen, Tool) or not request.parallel_tool_calls else None
            choices.append(choice)
        return choices


def _schema(request: Generating) -> dict[str, Any] | None:
    wanted = request.response_format
    if wanted.type == "json_schema" and not wanted.json_schema:
        raise Error("response_format has the type json_schema, and no json_schema")
    return None if wanted.type == "text" else (wanted.json_schema or wanted).schema_


def _message(given: ChatMessage) -> Message:
    """As templates expect it: content as one string, and arguments as an object."""
    message = given.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    message["role"] = "system" if given.role == "developer" else given.role
    content = given.content
    message["content"] = content if isinstance(content, str) else "\n".join(part.text for part in content)
    if given.reasoning_content and not (given.tool_calls and content):
        message["thinking"] = given.reasoning_content  # gpt-oss's name for it
    for call in given.tool_calls:
        arguments = call.function.arguments
        try:
            arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            raise Refusal(400, f"the arguments of a call to {call.function.name} are not JSON", "messages") from None
        function = {"name": call.function.name, "arguments": arguments}
        message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return message
