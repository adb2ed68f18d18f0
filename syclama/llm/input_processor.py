"""From a request to its answers' jobs. It does all that may refuse a request, in the thread that asks."""

import math
import os
from collections import abc
from collections.abc import Callable, Mapping, Sized
from contextlib import suppress
from dataclasses import fields, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sycl_backend import Error
from syclama import options
from syclama.chat import ChatTemplate, Message
from syclama.chat.expectation import AnswerFormat
from syclama.chat.patterns import NAME, fill_slots
from syclama.chat.template import RenderedPrompt
from syclama.checks import whole_numbers
from syclama.files import read_text
from syclama.generation import Sequence
from syclama.generation.prefixes import CheckpointPriority, common_prefix_length
from syclama.generation.sequence import Constraint
from syclama.llm.answer import Answer
from syclama.llm.formats import answer_format, callable_tools
from syclama.llm.infill import infill_tokens
from syclama.llm.messages import plain_messages, plain_tool
from syclama.llm.output import ReplyRules
from syclama.llm.request import BadRequest, ChatRequest, CompletionRequest, InfillRequest, Request, TextOrTokens
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.model_settings import require_generation
from syclama.sampling import Sampler
from syclama.tokenizer import Tokenizer

if TYPE_CHECKING:  # llguidance is slow to import, and most runs have no schema
    from syclama.llm.matchers import Matchers

_OTHER = "\u2026"  # stands for words that are not known yet
_Rendered = tuple[ChatTemplate, RenderedPrompt, Callable[[abc.Sequence[Message]], str]]


def too_long(count: int | None, n_ctx: int) -> BadRequest:
    room = f"the context holds {n_ctx}{' with the answer' * (count == n_ctx)}"
    message = f"the prompt has {count or f'more than {n_ctx}'} tokens, and {room}; raise -c (n_ctx in Python)"
    return BadRequest(message, code="context_length_exceeded")


class InputProcessor:
    def __init__(self, memory_plan: MemoryPlan, tokenizer: Tokenizer, asked: Mapping[str, Any]) -> None:
        """`asked` are `LLMOptions`. Those of generation serve the requests that do not give their own."""
        self.memory_plan, self.tokenizer, self.n_ctx = memory_plan, tokenizer, memory_plan.settings.n_ctx
        self.defaults, self._template_source = options.within(options.GenerationOptions, asked), None
        if path := asked["chat_template_file"]:
            self._template_source = read_text(Path(path))
            if not self._template_source.strip():
                raise Error(f"the chat template {path} is empty")
        self._matchers_by_marks: dict[frozenset[str], Matchers] = {}
        self.stops, self.template_variables = asked["stop"] or (), asked["chat_template_kwargs"] or {}
        self.sampler(self.defaults)
        # It serves the requests that ask for no format of their own.
        self._answer_format = answer_format(Request(schema=asked["schema"], grammar=asked["grammar"]), tokenizer)
        if self._answer_format:
            require_generation(memory_plan.network)
            self.constraint(ReplyRules(self._answer_format))

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.memory_plan.network.weights.file, self.tokenizer, self._template_source)

    @cached_property
    def _tool_template(self) -> ChatTemplate:
        file = self.memory_plan.network.weights.file
        source = None if self._template_source else file.metadata.get("tokenizer.chat_template.tool_use")
        return ChatTemplate(file, self.tokenizer, source) if source and isinstance(source, str) else self.template

    @property
    def has_template(self) -> bool:
        return (
            bool(self._template_source) or "tokenizer.chat_template" in self.memory_plan.network.weights.file.metadata
        )

    def _matchers(self, marks: frozenset[str]) -> "Matchers":
        from syclama.llm.matchers import Matchers

        if marks not in self._matchers_by_marks:
            self._matchers_by_marks[marks] = Matchers(self.tokenizer, self.memory_plan.network.n_vocab, marks)
        return self._matchers_by_marks[marks]

    def _format_of(self, request: Request) -> AnswerFormat | None:
        return answer_format(request, self.tokenizer) or self._answer_format

    def _generation_of(self, request: Request) -> dict[str, Any]:
        return options.checked(options.GenerationOptions, self.defaults | dict(request.generation))

    def constraint(self, rules: ReplyRules) -> Constraint | None:
        """Return what makes one answer keep to `rules`, if they constrain anything."""
        if not rules.answer and not rules.tools and rules.reasoning_budget is None:
            return None
        from syclama.llm.constraint import ReplyConstraint

        return ReplyConstraint(self._matchers(rules.marks), rules)

    def variables_of(self, request: ChatRequest) -> dict[str, Any]:
        """Return the variables for the template. With no budget for reasoning, it is best not begun."""
        implied = {"enable_thinking": False} if self._generation_of(request)["reasoning_budget"] == 0 else {}
        return {**implied, **self.template_variables, **request.template_variables}

    def reply_rules(self, request: ChatRequest, template: ChatTemplate, prompt: RenderedPrompt) -> ReplyRules:
        """Return how the reply to `prompt` is read, and what it must keep to."""
        syntax = template.syntax
        tools, must_call = callable_tools(request, syntax)
        answer = self._format_of(request)
        budget = self._generation_of(request)["reasoning_budget"]
        rules = ReplyRules(
            template=template,
            start=prompt.start,
            tools=tools,
            most_calls=None if request.parallel_tool_calls else 1,
            reasoning_budget=None if budget == -1 else budget,
        )
        if must_call:
            # The answer is begun for the model, as far as the call is known.
            opening = template.end_of_reasoning if prompt.start == "reasoning" else ""
            if len(tools) > 1:
                return replace(rules, opening=opening + fill_slots(syntax.calls.opening), must_call=True)
            (name,) = tools
            opening += fill_slots(syntax.calls.opening + NAME + syntax.calls.head.rstrip(), name)
            return replace(rules, opening=opening, must_call=True, most_calls=1)
        if answer:
            mark = syntax.thinking[0].strip()
            has_marks = mark in template.source or mark in template.visible_tokens or any(syntax.around_content)
            may_reason = has_marks and not self._matchers(rules.marks).allows_start(answer.grammar, mark)
            answer = replace(answer, may_reason=may_reason)
        return replace(rules, answer=answer)

    def refuse_if_huge(self, text: str) -> None:
        """Tokenizing megabytes takes seconds and gigabytes."""
        if self.tokenizer.surely_exceeds(text, self.n_ctx):
            raise too_long(None, self.n_ctx)

    def check(self, n_prompt: int, needs_room: bool) -> None:
        require_generation(self.memory_plan.network)
        if not n_prompt:
            raise Error("the prompt is empty")
        if n_prompt + needs_room > self.n_ctx:
            raise too_long(n_prompt, self.n_ctx)
        self.memory_plan.check_prefill(0, n_prompt)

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
        sampler = Sampler(breakers_of=self.tokenizer.sequences_containing, **chosen)
        sampler.check_vocabulary(self.memory_plan.network.n_vocab)
        return sampler

    def _answer(self, request: Request, prompt: list[int], index: int, rules: ReplyRules) -> Answer:
        asked = self._generation_of(request)
        sampler = self.sampler(asked, index)
        sequence = Sequence(prompt, sampler, asked["max_tokens"], self.tokenizer.end_ids, self.constraint(rules))
        sequence.reuses_prefix = request.cache_prompt
        stops = options.texts("stop", request.stop or self.stops)
        answer = Answer(sequence, self.tokenizer.stream(rules.marks), stops, request.n_top_logprobs)
        answer.output.follow(rules)
        return answer

    def _prompt_tokens(self, request: Request, prompt: TextOrTokens) -> list[int]:
        if isinstance(prompt, str):
            return self._tokens(request, prompt, lambda: self.tokenizer.encode(prompt, special=True))
        if isinstance(prompt, Sized):
            self.check(len(prompt), request.needs_room)
        return self._tokens(request, "", lambda: whole_numbers("token", prompt, self.memory_plan.network.n_vocab - 1))

    def complete(self, request: CompletionRequest) -> list[Answer]:
        answers = []
        rules = ReplyRules(self._format_of(request))
        for prompt in request.prompts:
            tokens = self._prompt_tokens(request, prompt)
            for index in range(request.n):
                answers.append(self._answer(request, tokens, index, rules))
                if request.echo:
                    answers[-1].output.echo = prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt)
        return answers

    def infill(self, request: InfillRequest) -> list[Answer]:
        common = {field.name: getattr(request, field.name) for field in fields(Request)}
        return self.complete(CompletionRequest(prompts=[infill_tokens(self.tokenizer, request, self.n_ctx)], **common))

    def rendered(self, request: ChatRequest) -> _Rendered:
        """With a way to render other messages alike."""
        require_generation(self.memory_plan.network)
        return self._rendered(request, plain_messages(request.messages), [plain_tool(tool) for tool in request.tools])

    def _rendered(self, request: ChatRequest, messages: list[Message], tools: list[dict[str, Any]]) -> _Rendered:
        template = self._tool_template if tools else self.template
        if template.syntax.is_generic and request.tool_choice == "none":
            tools = []

        def render(messages: abc.Sequence[Message]) -> RenderedPrompt:
            return template.render(messages, tools, self.variables_of(request), request.add_generation_prompt)

        return template, render(messages), lambda others: render(others).text

    def chat(self, request: ChatRequest) -> list[Answer]:
        messages = plain_messages(request.messages)
        # A template may leave out what the model said, but not what it is asked.
        self.refuse_if_huge("\n".join(message["content"] for message in messages if message["role"] != "assistant"))
        require_generation(self.memory_plan.network)
        offered = [plain_tool(tool) for tool in request.tools]
        template, prompt, render = self._rendered(request, messages, offered)
        self.refuse_if_huge(prompt.text)
        rules = self.reply_rules(request, template, prompt)
        begun = prompt._replace(text=prompt.text + rules.opening)
        tokens = self._tokens(request, "", lambda: template.tokenize(begun))
        checkpoints = self._checkpoints(template, prompt, tokens, messages, render)
        answers = [self._answer(request, tokens, index, rules) for index in range(request.n)]
        for answer in answers:
            answer.sequence.checkpoints = dict(checkpoints)
        return answers

    def _checkpoints(
        self,
        template: ChatTemplate,
        prompt: RenderedPrompt,
        tokens: list[int],
        messages: list[Message],
        render: Callable[[abc.Sequence[Message]], str],
    ) -> dict[int, CheckpointPriority]:
        """Where another conversation, and this one's next question, would part from this prompt."""
        if self.memory_plan.can_rewind:
            return {}
        asked, said = ({"role": role, "content": _OTHER} for role in ("user", "assistant"))
        opening, checkpoints = [*takewhile(lambda message: message["role"] == "system", messages)], {}
        for rank, others in (
            (CheckpointPriority.TURN, [*messages, said, asked]),
            (CheckpointPriority.BRANCH, [*opening, asked]),
        ):
            with suppress(Error):
                text = os.path.commonprefix([prompt.text, render(others)])  # noqa: RUF071 - these are no paths
                shared = template.tokenize(prompt._replace(text=text))
                checkpoints[common_prefix_length(np.array(shared[:-1]), np.array(tokens))] = rank
        return checkpoints
