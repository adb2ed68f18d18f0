"""From a request to its answers' jobs. It does all that may refuse a request, in the thread that asks."""

import math
import os
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import fields
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sycl_backend import Error
from syclama import options
from syclama.chat import ChatTemplate, Message, ReplyParser
from syclama.chat.patterns import NAME, spelled
from syclama.chat.template import Prompt as ChatPrompt
from syclama.checks import whole_numbers
from syclama.files import read_text
from syclama.generation import Job
from syclama.generation.job import Constraint
from syclama.generation.prefixes import Rank, common_length
from syclama.llm.answer import Answer
from syclama.llm.infill import infill_tokens
from syclama.llm.messages import forced_call, plain_messages, plain_tool
from syclama.llm.request import BadRequest, Chat, Completion, Infill, Prompt, Request
from syclama.runtime.layout import Layout
from syclama.runtime.purpose import require_generation
from syclama.sampling import Sampler
from syclama.tokenizer import Tokenizer

if TYPE_CHECKING:  # llguidance is slow to import, and most runs have no schema
    from syclama.llm.grammar import Grammars

_OTHER = "\u2026"  # stands for words that are not known yet
_Rendered = tuple[ChatTemplate, ChatPrompt, Callable[[Sequence[Message]], str]]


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
        self._grammars: dict[frozenset[str], Grammars] = {}
        self.stops, self.template_variables = asked["stop"] or (), asked["chat_template_kwargs"] or {}
        self.grammar: str | None = None  # of answers that ask for none of their own
        self.sampler(self.defaults)
        if grammar := self.grammar_of(Request(schema=asked["schema"], grammar=asked["grammar"])):
            require_generation(layout.network)
            self.held(grammar)
            self.grammar = grammar

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.layout.network.weights.file, self.tokenizer, self._template_source)

    @cached_property
    def _tool_template(self) -> ChatTemplate:
        file = self.layout.network.weights.file
        source = None if self._template_source else file.metadata.get("tokenizer.chat_template.tool_use")
        return ChatTemplate(file, self.tokenizer, source) if source and isinstance(source, str) else self.template

    @property
    def has_template(self) -> bool:
        return bool(self._template_source) or "tokenizer.chat_template" in self.layout.network.weights.file.metadata

    def grammar_of(self, request: Request) -> str | None:
        """That its answers' content must keep to."""
        schema, grammar = request.schema, request.grammar
        if schema is None and not grammar:
            return self.grammar
        if schema is not None and grammar:
            raise BadRequest("an answer can keep to a schema or to a grammar, but not to both", "grammar")
        from syclama.llm.grammar import gbnf_grammar, json_grammar

        return gbnf_grammar(grammar) if schema is None else json_grammar(schema)

    def held(
        self,
        grammar: str | None,
        shown: frozenset[str] = frozenset(),
        parser: ReplyParser | None = None,
        opening: str = "",
    ) -> Constraint:
        from syclama.llm.grammar import Grammars, Held

        if shown not in self._grammars:
            self._grammars[shown] = Grammars(self.tokenizer, self.layout.network.n_vocab, shown)
        return Held(self._grammars[shown], grammar, parser, opening)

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
        sampler = Sampler(breakers_of=self.tokenizer.runs_holding, **chosen)
        sampler.check_vocabulary(self.layout.network.n_vocab)
        return sampler

    def _answer(
        self,
        request: Request,
        prompt: list[int],
        index: int,
        constraint: Constraint | None,
        shown: frozenset[str] = frozenset(),
    ) -> Answer:
        asked = options.checked(options.GenerationOptions, self.defaults | dict(request.generation))
        job = Job(prompt, self.sampler(asked, index), asked["max_tokens"], self.tokenizer.end_ids, constraint)
        job.reuses_prefix = request.cache_prompt
        stops = options.texts("stop", request.stop or self.stops)
        return Answer(job, self.tokenizer.stream(shown), stops, request.n_best)

    def _prompt_tokens(self, request: Request, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self._tokens(request, prompt, lambda: self.tokenizer.encode(prompt, special=True))
        if isinstance(prompt, Sized):
            self.check(len(prompt), request.needs_room)
        return self._tokens(request, "", lambda: whole_numbers("token", prompt, self.layout.network.n_vocab - 1))

    def complete(self, request: Completion) -> list[Answer]:
        answers, grammar = [], self.grammar_of(request)
        for prompt in request.prompts:
            tokens = self._prompt_tokens(request, prompt)
            for index in range(request.n):
                answers.append(self._answer(request, tokens, index, self.held(grammar) if grammar else None))
                if request.echo:
                    answers[-1].opening = prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt)
        return answers

    def infill(self, request: Infill) -> list[Answer]:
        common = {field.name: getattr(request, field.name) for field in fields(Request)}
        return self.complete(Completion(prompts=[infill_tokens(self.tokenizer, request, self.n_ctx)], **common))

    def rendered(self, request: Chat) -> _Rendered:
        """With a way to render other messages alike."""
        require_generation(self.layout.network)
        return self._rendered(request, plain_messages(request.messages), [plain_tool(tool) for tool in request.tools])

    def _rendered(self, request: Chat, messages: list[Message], tools: list[dict[str, Any]]) -> _Rendered:
        template = self._tool_template if tools else self.template
        if template.syntax.is_generic and request.tool_choice == "none":
            tools = []

        def render(messages: Sequence[Message]) -> ChatPrompt:
            variables = {**self.template_variables, **request.template_variables}
            return template.render(messages, tools, variables, request.add_generation_prompt)

        return template, render(messages), lambda others: render(others).text

    def chat(self, request: Chat) -> list[Answer]:
        messages = plain_messages(request.messages)
        # A template may leave out what the model said, but not what it is asked.
        self.refuse_if_huge("\n".join(message["content"] for message in messages if message["role"] != "assistant"))
        require_generation(self.layout.network)
        offered = [plain_tool(tool) for tool in request.tools]
        template, prompt, render = self._rendered(request, messages, offered)
        self.refuse_if_huge(prompt.text)
        functions = (tool["function"] for tool in offered if request.tool_choice != "none")
        schemas = {function["name"]: function["parameters"] for function in functions}
        forced, grammar, syntax, opening = (
            forced_call(request.tool_choice, schemas),
            self.grammar_of(request),
            template.syntax,
            "",
        )
        if forced is not None:  # the answer is begun for the model, as far as the call is known
            opening = template.end_of_reasoning * (prompt.start == "reasoning")
            opening += spelled(syntax.calls.opening + (NAME + syntax.calls.head.rstrip()) * bool(forced), forced)
            grammar, schemas = None, {forced: schemas[forced]} if forced else schemas
        tools = {}
        if schemas:
            from syclama.llm.grammar import tool_parameters

            tools = {name: tool_parameters(schema, name == forced) for name, schema in schemas.items()}
        tokens = self._tokens(request, "", lambda: template.tokenize(prompt._replace(text=prompt.text + opening)))
        checkpoints, answers = self._checkpoints(template, prompt, tokens, messages, render), []
        parser = partial(ReplyParser, syntax, prompt.start, tools, grammar, forced is not None)
        for index in range(request.n):
            constraint = self.held(grammar, template.shown, parser(), opening) if grammar or tools else None
            answers.append(answer := self._answer(request, tokens, index, constraint, template.shown))
            answer.parser, answer.opening, answer.job.checkpoints = parser(), opening, dict(checkpoints)
            answer.most_calls = None if request.parallel_tool_calls and not forced else 1
        return answers

    def _checkpoints(
        self,
        template: ChatTemplate,
        prompt: ChatPrompt,
        tokens: list[int],
        messages: list[Message],
        render: Callable[[Sequence[Message]], str],
    ) -> dict[int, Rank]:
        """Where another conversation, and this one's next question, would part from this prompt."""
        if self.layout.rewinds:
            return {}
        asked, said = ({"role": role, "content": _OTHER} for role in ("user", "assistant"))
        opening, checkpoints = [*takewhile(lambda message: message["role"] == "system", messages)], {}
        for rank, others in ((Rank.TURN, [*messages, said, asked]), (Rank.BRANCH, [*opening, asked])):
            with suppress(Error):
                text = os.path.commonprefix([prompt.text, render(others)])  # noqa: RUF071 - these are no paths
                shared = template.tokenize(prompt._replace(text=text))
                checkpoints[common_length(np.array(shared[:-1]), np.array(tokens))] = rank
        return checkpoints
