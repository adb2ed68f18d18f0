"""From a request to its answers' jobs. It does all that may refuse a request, in the thread that asks."""

import math
from collections.abc import Callable, Mapping, Sized
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sycl_backend import Error
from syclama import options
from syclama.chat import ChatTemplate, ReplyParser
from syclama.chat.dialects import HARMONY, closing_of
from syclama.checks import whole_numbers
from syclama.files import read_text
from syclama.generation import Job
from syclama.generation.job import Constraint
from syclama.llm.answer import Answer
from syclama.llm.messages import forced_call, plain_messages, plain_tool
from syclama.llm.request import BadRequest, Chat, Completion, Prompt, Request
from syclama.runtime.layout import Layout
from syclama.runtime.purpose import require_generation
from syclama.sampling import Sampler
from syclama.tokenizer import Tokenizer

if TYPE_CHECKING:  # llguidance is slow to import, and most runs have no schema
    from syclama.generation.grammar import Grammars


def too_long(count: int | None, n_ctx: int) -> BadRequest:
    room = f"the context holds {n_ctx}{' with the answer' * (count == n_ctx)}"
    message = f"the prompt has {count or f'more than {n_ctx}'} tokens, and {room}; raise -c (n_ctx in Python)"
    return BadRequest(message, code="context_length_exceeded")


class Responder:
    def __init__(self, layout: Layout, tokenizer: Tokenizer, asked: Mapping[str, Any]) -> None:
        """`asked` are `LLMOptions`. Those of generation serve the requests that do not give their own."""
        self.layout, self.tokenizer, self.n_ctx = layout, tokenizer, layout.settings.n_ctx
        self.defaults, self._template_source = options.within(options.GenerationOptions, asked), None
        if path := asked["chat_template_file"]:
            self._template_source = read_text(Path(path))
            if not self._template_source.strip():
                raise Error(f"the chat template {path} is empty")
        self.sampler(self.defaults)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.layout.network.weights.file, self.tokenizer, self._template_source)

    @property
    def has_template(self) -> bool:
        return bool(self._template_source) or "tokenizer.chat_template" in self.layout.network.weights.file.metadata

    @cached_property
    def _grammars(self) -> "Grammars":
        from syclama.generation.grammar import Grammars

        return Grammars(self.tokenizer, self.layout.network.n_vocab)

    def refuse_if_huge(self, text: str) -> None:
        """Tokenizing megabytes takes seconds and gigabytes."""
        if self.tokenizer.surely_exceeds(text, self.n_ctx):
            raise too_long(None, self.n_ctx)

    def check(self, n_prompt: int, needs_room: bool) -> None:
        require_generation(self.layout.network)
        if not n_prompt:
            raise Error("the prompt is empty")
        if n_prompt + needs_room > self.n_ctx:
            raise too_long(n_prompt, self.n_ctx)
        self.layout.check_prompt(0, n_prompt)

    def _tokens(self, request: Request, text: str, tokenize: Callable[[], list[int]]) -> list[int]:
        self.refuse_if_huge(text)
        self.check(len(tokens := tokenize()), request.needs_room)
        return tokens

    def sampler(self, asked: Mapping[str, Any], index: int = 0) -> Sampler:
        """From `GenerationOptions`, for the `index`-th answer to a prompt."""
        chosen = options.within(options.SamplingOptions, asked)
        chosen["seed"] = None if asked["seed"] in (None, -1) else asked["seed"] + index
        ends = dict.fromkeys(self.tokenizer.end_ids if asked["ignore_eos"] else (), -math.inf)
        chosen["logit_bias"] = (self.defaults["logit_bias"] or {}) | (asked["logit_bias"] or {}) | ends
        sampler = Sampler(**chosen)
        sampler.check_vocabulary(self.layout.network.n_vocab)
        return sampler

    def _answer(self, request: Request, prompt: list[int], index: int, constraint: Constraint | None) -> Answer:
        asked = options.checked(options.GenerationOptions, self.defaults | dict(request.generation))
        job = Job(prompt, self.sampler(asked, index), asked["max_tokens"], self.tokenizer.end_ids, constraint)
        stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
        if not isinstance(stops, list | tuple | set | frozenset) or not all(isinstance(stop, str) for stop in stops):
            raise BadRequest("stop must be a string or a list of strings", "stop")
        shown = self.template.dialect.markers if isinstance(request, Chat) else ()
        return Answer(job, self.tokenizer.stream(shown), [stop for stop in stops if stop], request.n_best)

    def _prompt_tokens(self, request: Request, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self._tokens(request, prompt, lambda: self.tokenizer.encode(prompt, special=True))
        if isinstance(prompt, Sized):
            self.check(len(prompt), request.needs_room)
        return self._tokens(request, "", lambda: whole_numbers("token", prompt, self.layout.network.n_vocab - 1))

    def complete(self, request: Completion) -> list[Answer]:
        answers = []
        for prompt in request.prompts:
            tokens = self._prompt_tokens(request, prompt)
            for index in range(request.n):
                constraint = None if request.schema is None else self._grammars.json(request.schema)
                answers.append(self._answer(request, tokens, index, constraint))
                if request.echo:
                    answers[-1].opening = prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt)
        return answers

    def chat(self, request: Chat) -> list[Answer]:
        require_generation(self.layout.network)
        template, messages = self.template, plain_messages(request.messages)
        dialect, tools = template.dialect, [plain_tool(tool) for tool in request.tools]
        functions = (tool["function"] for tool in tools if request.tool_choice != "none")
        schemas = {function["name"]: function["parameters"] for function in functions}
        if schemas and not dialect.call:
            raise BadRequest("this model's chat template has no tool calls of a known kind", "tools")
        # A template may leave out what the model said, but not what it is asked.
        self.refuse_if_huge("\n".join(message["content"] for message in messages if message["role"] == "user"))
        prompt = template.render(messages, tools if dialect.call else None, request.template_variables)
        before_content = ReplyParser(dialect, prompt.text).before_content

        schema, opening, closing = request.schema, "", ""
        after = self.tokenizer.encode(dialect.thinking[1], True, False) if before_content else []
        if (name := forced_call(request.tool_choice, schemas)) is not None and dialect.call:
            # The answer is begun for the model, as far as the call is known.
            opening = f"\n{dialect.thinking[1]}\n\n" if before_content and dialect is not HARMONY else ""
            opening += dialect.call[0] + dialect.around_name[0] + (name and name + dialect.around_name[1])
            schema, after = schemas[name] if name and dialect.json_arguments else None, []
            closing = "" if schema is None else closing_of(opening)
        begun = prompt._replace(text=prompt.text + opening)
        tokens, answers = self._tokens(request, prompt.text, lambda: template.tokenize(begun)), []
        for index in range(request.n):
            constraint = None if schema is None else self._grammars.json(schema, after)
            answers.append(answer := self._answer(request, tokens, index, constraint))
            answer.parser, answer.opening, answer.closing = ReplyParser(dialect, prompt.text, schemas), opening, closing
            answer.most_calls = None if request.parallel_tool_calls and isinstance(request.tool_choice, str) else 1
        return answers
