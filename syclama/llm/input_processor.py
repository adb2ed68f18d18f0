"""The input processor turns a request into answers that are ready to generate.

It renders the chat template, tokenizes, decodes images, and builds each answer's sampler and grammar. All that can
refuse a request happens here, in the caller's thread, so that a bad request costs the running ones nothing.
"""

import math
import os
from collections import abc
from collections.abc import Sized
from contextlib import suppress
from dataclasses import fields, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sycl_backend import Error
from syclama.chat import ChatTemplate, Message
from syclama.chat.expectation import AnswerFormat
from syclama.chat.patterns import NAME, fill_slots
from syclama.chat.template import RenderedPrompt
from syclama.checks import whole_numbers
from syclama.files import read_text
from syclama.generation import Prompt, Sequence
from syclama.generation.prompt_scores import PromptScores
from syclama.generation.sequence import Constraint
from syclama.llm.answer import Answer
from syclama.llm.formats import answer_format, callable_tools
from syclama.llm.image_parts import ImageData
from syclama.llm.images import ImageProcessor, Layout
from syclama.llm.infill import infill_tokens
from syclama.llm.messages import images_of, plain_messages, plain_tool, text_in
from syclama.llm.output import OutputProcessor, ReplyRules
from syclama.llm.request import (
    BadRequest,
    ChatRequest,
    CompletionRequest,
    InfillRequest,
    Request,
    TextOrTokens,
    TextWithImages,
)
from syclama.options import GenerationOptions, LLMOptions, checks
from syclama.runtime.kv_cache import CheckpointPriority
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.model_settings import require_generation
from syclama.runtime.prompt import common_prefix_length
from syclama.sampling import Sampler
from syclama.tokenizer import Tokenizer

if TYPE_CHECKING:  # llguidance is slow to import, and most runs have no schema.
    from syclama.llm.matchers import Matchers

_UNKNOWN_TEXT = "\u2026"  # It stands for a message whose words are not known yet.
_MAX_IMAGES = 1024  # Even a tiny file may take a tenth of a second to resize, and counting tokens has no other limit.


def too_long(n_prompt: int | None, n_ctx: int, has_images: bool = False) -> BadRequest:
    """Return the error for a prompt that does not fit. `n_prompt` is None if the prompt was too long to count."""
    count = n_prompt or f"more than {n_ctx}"
    room = f"{n_ctx} with the answer" if n_prompt == n_ctx else n_ctx
    message = f"the prompt has {count} tokens, and the context holds {room}; raise -c (n_ctx in Python)"
    if has_images:
        message += ", or lower --image-max-tokens"
    return BadRequest(message, code="context_length_exceeded")


class InputProcessor:
    """Prepares the requests of one engine, whose options are the defaults for what a request leaves out."""

    def __init__(self, memory_plan: MemoryPlan, tokenizer: Tokenizer, options: LLMOptions) -> None:
        self.memory_plan = memory_plan
        self.tokenizer = tokenizer
        self.n_ctx = memory_plan.settings.n_ctx
        self.defaults = GenerationOptions.part_of(options)
        self.template_variables = options.chat_template_kwargs or {}
        self._network = memory_plan.network
        encoder = memory_plan.image_encoder
        self._images = ImageProcessor(encoder, tokenizer, self._network, options.image_max_tokens) if encoder else None
        self._image_marker = encoder.template_marker if encoder else ""
        self._default_stops = options.stop or ()
        self._matchers_by_marks: dict[frozenset[str], Matchers] = {}
        self._template_source = None
        if options.chat_template_file:
            self._template_source = read_text(Path(options.chat_template_file))
            if not self._template_source.strip():
                raise Error(f"the chat template {options.chat_template_file} is empty")

        # Building a sampler and a grammar now shows a bad default at once, and not at the first request.
        self.sampler(self.defaults)
        self._default_format = answer_format(Request(schema=options.schema, grammar=options.grammar), tokenizer)
        if self._default_format:
            require_generation(self._network)
            self._constraint(ReplyRules(self._default_format))

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._network.weights.file, self.tokenizer, self._template_source, self._image_marker)

    @property
    def has_template(self) -> bool:
        return bool(self._template_source) or "tokenizer.chat_template" in self._network.weights.file.metadata

    @property
    def sees_images(self) -> bool:
        return self._images is not None

    def complete(self, request: CompletionRequest) -> list[Answer]:
        """Return `request.n` answers for each prompt, in the prompts' order."""
        answers = []
        rules = ReplyRules(self._format_of(request))
        for prompt in request.prompts:
            if isinstance(prompt, TextWithImages):
                tokenized = self._prompt_with_images(prompt, request.needs_room)
            else:
                tokenized = Prompt(self._prompt_tokens(prompt, request.needs_room))
            for index in range(request.n):
                answer = self._new_answer(request, tokenized, index, rules)
                if request.echo:
                    answer.output.echo = prompt if isinstance(prompt, str) else self.tokenizer.decode(tokenized.tokens)
                answers.append(answer)
        return answers

    def infill(self, request: InfillRequest) -> list[Answer]:
        prompt = infill_tokens(self.tokenizer, request, self.n_ctx)
        common = {field.name: getattr(request, field.name) for field in fields(Request)}
        return self.complete(CompletionRequest(prompts=[prompt], **common))

    def chat(self, request: ChatRequest) -> list[Answer]:
        messages = plain_messages(request.messages)
        images = self._images_of(request)
        # A template may leave out what the model said, but not what it is asked.
        self.refuse_if_huge("\n".join(text_in(message) for message in messages if message["role"] != "assistant"))
        require_generation(self._network)
        template = self._template_for(request)
        rendered = self._render(request, messages)
        self.refuse_if_huge(rendered.text)
        rules = self._reply_rules(request, template, rendered)
        layouts = self._lay_out(images, max_tokens=self.n_ctx)
        prompt = self._tokenize(request, rendered._replace(text=rendered.text + rules.opening), layouts)
        self.check(len(prompt), request.needs_room, has_images=bool(images))
        checkpoints = self._checkpoints(request, messages, rendered, layouts, prompt)
        answers = [self._new_answer(request, prompt, index, rules) for index in range(request.n)]
        for answer in answers:
            answer.sequence.checkpoints = dict(checkpoints)
        return answers

    def render(self, request: ChatRequest) -> RenderedPrompt:
        """Apply the chat template to a request, without checking that the result fits. An image becomes its marker."""
        require_generation(self._network)
        messages = plain_messages(request.messages)
        self._images_of(request)
        rendered = self._render(request, messages)
        text = "".join(piece if isinstance(piece, str) else self._image_marker for piece in rendered.pieces())
        return rendered._replace(text=text, image_delimiter="")

    def chat_prompt(self, request: ChatRequest) -> Prompt:
        """Return a request's prompt, without checking that it fits."""
        require_generation(self._network)
        messages = plain_messages(request.messages)
        images = self._images_of(request)
        return self._tokenize(request, self._render(request, messages), self._lay_out(images))

    def chat_tokens(self, request: ChatRequest) -> list[int]:
        """Return the tokens of a request's prompt, with a placeholder for each token of an image."""
        return list(self.chat_prompt(request).tokens)

    def check_image(self, image: ImageData) -> None:
        """Refuse an image that no message could hold."""
        self._image_processor().lay_out(image)

    def refuse_if_huge(self, text: str) -> None:
        """Refuse a text that cannot fit without tokenizing it, since megabytes would take seconds and gigabytes."""
        if self.tokenizer.surely_exceeds(text, self.n_ctx):
            raise too_long(None, self.n_ctx)

    def check(self, n_prompt: int, needs_room: bool, has_images: bool = False) -> None:
        """Refuse a prompt of that length if it cannot run, or if it `needs_room` for an answer and leaves none."""
        require_generation(self._network)
        if not n_prompt:
            raise Error("the prompt is empty")
        longest = self.n_ctx - 1 if needs_room else self.n_ctx
        if n_prompt > longest:
            raise too_long(n_prompt, self.n_ctx, has_images)
        self.memory_plan.check_prefill(0, n_prompt)

    def sampler(self, options: GenerationOptions, index: int = 0) -> Sampler:
        """Return the sampler of a prompt's `index`-th answer. A request's logit bias adds to the default one."""
        seed = None if options.seed is None or options.seed == -1 else options.seed + index
        logit_bias = {**(self.defaults.logit_bias or {}), **(options.logit_bias or {})}
        if options.ignore_eos:
            logit_bias |= dict.fromkeys(self.tokenizer.end_ids, -math.inf)
        sampler = Sampler(replace(options, seed=seed, logit_bias=logit_bias), self.tokenizer.sequences_containing)
        sampler.check_vocabulary(self._network.n_vocab)
        return sampler

    def _options_of(self, request: Request) -> GenerationOptions:
        return self.defaults.with_keywords(request.generation)

    def _format_of(self, request: Request) -> AnswerFormat | None:
        return answer_format(request, self.tokenizer) or self._default_format

    def _prompt_tokens(self, prompt: TextOrTokens, needs_room: bool) -> list[int]:
        if isinstance(prompt, str):
            self.refuse_if_huge(prompt)
            tokens = self.tokenizer.encode(prompt, special=True)
        else:
            if isinstance(prompt, Sized):  # A huge list is refused before each of its tokens is checked.
                self.check(len(prompt), needs_room)
            tokens = whole_numbers("token", prompt, self._network.n_vocab - 1)
        self.check(len(tokens), needs_room)
        return tokens

    def _prompt_with_images(self, given: TextWithImages, needs_room: bool) -> Prompt:
        processor = self._image_processor()
        self.refuse_if_huge("".join(piece for piece in given.pieces if isinstance(piece, str)))
        layouts = iter(self._lay_out([piece for piece in given.pieces if isinstance(piece, bytes)], self.n_ctx))
        pieces = [piece if isinstance(piece, str) else next(layouts) for piece in given.pieces]
        prompt = processor.prompt(pieces, lambda text: self.tokenizer.encode(text, special=True))
        self.check(len(prompt), needs_room, has_images=True)
        return prompt

    def _image_processor(self) -> ImageProcessor:
        if not self._images:
            raise BadRequest(
                "no projector is loaded, so the model cannot see images; give one with --mmproj (mmproj in Python)",
                "messages",
            )
        return self._images

    def _images_of(self, request: ChatRequest) -> list[ImageData]:
        """Return the data of a request's images, if the model can take them. None is decoded yet."""
        images = images_of(request.messages)
        if images:
            self._image_processor()
        return images

    def _lay_out(self, images: list[ImageData], max_tokens: float = math.inf) -> list[Layout]:
        """Decode and resize the images in turn. Refuse the rest unread once they have more than `max_tokens`."""
        if len(images) > _MAX_IMAGES:
            raise BadRequest(f"the prompt has {len(images)} images, and the limit is {_MAX_IMAGES}", "messages")
        layouts = []
        n_tokens = 0
        for number, image in enumerate(images, 1):
            if n_tokens > max_tokens:
                raise too_long(None, self.n_ctx, has_images=True)
            try:
                layouts.append(self._image_processor().lay_out(image))
            except Error as error:
                which = f"image {number} of {len(images)}: " if len(images) > 1 else ""
                raise BadRequest(f"{which}{error}", "messages") from None
            n_tokens += sum(piece.n_tokens for piece in layouts[-1] if not isinstance(piece, str))
        return layouts

    def _tokenize(self, request: ChatRequest, rendered: RenderedPrompt, layouts: list[Layout]) -> Prompt:
        template = self._template_for(request)
        if not layouts:
            return Prompt(template.tokenize(rendered))
        pieces = [piece if isinstance(piece, str) else layouts[piece] for piece in rendered.pieces()]
        return self._image_processor().prompt(
            pieces, lambda text: template.tokenize(rendered._replace(text=text)), rendered.guard
        )

    def _new_answer(self, request: Request, prompt: Prompt, index: int, rules: ReplyRules) -> Answer:
        options = self._options_of(request)
        sampler = self.sampler(options, index)
        constraint = self._constraint(rules)
        sequence = Sequence(prompt, sampler, options.max_tokens, self.tokenizer.end_ids, constraint)
        sequence.reuses_prefix = request.cache_prompt
        if isinstance(request, CompletionRequest) and request.n_prompt_logprobs is not None:
            if prompt.spans:
                raise BadRequest("an image's tokens have no log probabilities; score a prompt of text alone", "prompt")
            sequence.prompt_scores = PromptScores(prompt, min(request.n_prompt_logprobs, self._network.n_vocab))
        stops = checks.texts("stop", request.stop or self._default_stops)
        output = OutputProcessor(self.tokenizer.stream(rules.marks), stops, rules)
        return Answer(sequence, output, constraint, request.n_top_logprobs)

    def _constraint(self, rules: ReplyRules) -> Constraint | None:
        """Return what makes one answer keep to `rules`, if they constrain anything."""
        if not rules.answer and not rules.tools and rules.reasoning_budget is None:
            return None
        from syclama.llm.constraint import ReplyConstraint

        return ReplyConstraint(self._matchers(rules.marks), rules)

    def _matchers(self, marks: frozenset[str]) -> "Matchers":
        """Return llguidance's view of the vocabulary, in which the special tokens `marks` count as their text."""
        from syclama.llm.matchers import Matchers

        if marks not in self._matchers_by_marks:
            self._matchers_by_marks[marks] = Matchers(self.tokenizer, self._network.n_vocab, marks)
        return self._matchers_by_marks[marks]

    @cached_property
    def _tool_template(self) -> ChatTemplate:
        """Some files have a second template for requests with tools. The user's own template overrules it."""
        file = self._network.weights.file
        source = file.metadata.get("tokenizer.chat_template.tool_use")
        if self._template_source or not source or not isinstance(source, str):
            return self.template
        return ChatTemplate(file, self.tokenizer, source, self._image_marker)

    def _template_for(self, request: ChatRequest) -> ChatTemplate:
        return self._tool_template if request.tools else self.template

    def _render(self, request: ChatRequest, messages: abc.Sequence[Message]) -> RenderedPrompt:
        """Render `messages` with the request's tools and variables."""
        tools = [plain_tool(tool) for tool in request.tools]
        template = self._template_for(request)
        # If a template has no syntax for calls, our own prompt teaches one. That is left out when no call is allowed.
        if template.syntax.is_generic and request.tool_choice == "none":
            tools = []
        variables: dict[str, Any] = {**self.template_variables, **request.template_variables}
        if self._options_of(request).reasoning_budget == 0:
            variables.setdefault("enable_thinking", False)  # With no budget, reasoning is best not begun.
        return template.render(messages, tools, variables, request.add_generation_prompt)

    def _reply_rules(self, request: ChatRequest, template: ChatTemplate, prompt: RenderedPrompt) -> ReplyRules:
        """Return how the reply to `prompt` is read, and what it must keep to."""
        syntax = template.syntax
        tools, must_call = callable_tools(request, syntax)
        answer = self._format_of(request)
        budget = self._options_of(request).reasoning_budget
        rules = ReplyRules(
            template=template,
            start=prompt.start,
            tools=tools,
            most_calls=None if request.parallel_tool_calls else 1,
            reasoning_budget=None if budget == -1 else budget,
        )
        if must_call:
            # The prompt gets the call's start, so that the model must go on with it. A lone tool's name is added too.
            opening = template.end_of_reasoning if prompt.start == "reasoning" else ""
            if len(tools) > 1:
                return replace(rules, opening=opening + fill_slots(syntax.calls.opening), must_call=True)
            (name,) = tools
            opening += fill_slots(syntax.calls.opening + NAME + syntax.calls.head.rstrip(), name)
            return replace(rules, opening=opening, must_call=True, most_calls=1)
        if answer:
            # A model may reason before its answer, unless the answer itself may start with a mark such as <think>.
            mark = syntax.thinking[0].strip()
            has_marks = mark in template.source or mark in template.visible_tokens or any(syntax.around_content)
            may_reason = has_marks and not self._matchers(rules.marks).allows_start(answer.grammar, mark)
            answer = replace(answer, may_reason=may_reason)
        return replace(rules, answer=answer)

    def _checkpoints(
        self,
        request: ChatRequest,
        messages: list[Message],
        rendered: RenderedPrompt,
        layouts: list[Layout],
        prompt: Prompt,
    ) -> dict[int, CheckpointPriority]:
        """Return the lengths at which a later prompt is likely to part from this one.

        A recurrent or windowed model cannot go back in a sequence, so its state is saved at those lengths. They are
        found by rendering this conversation's next turn, and another conversation with the same system message.
        """
        if self.memory_plan.can_rewind:
            return {}
        question = {"role": "user", "content": _UNKNOWN_TEXT}
        answer = {"role": "assistant", "content": _UNKNOWN_TEXT}
        system_messages = takewhile(lambda message: message["role"] == "system", messages)
        later_conversations = {
            CheckpointPriority.TURN: [*messages, answer, question],
            CheckpointPriority.BRANCH: [*system_messages, question],
        }
        checkpoints = {}
        for priority, later_messages in later_conversations.items():
            with suppress(Error):  # A template may refuse the made-up messages.
                later_text = self._render(request, later_messages).text
                shared_text = os.path.commonprefix([rendered.text, later_text])  # noqa: RUF071 - These are no paths.
                shared = self._tokenize(request, rendered._replace(text=shared_text), layouts).tokens
                # The last shared token could merge with the text that follows it.
                checkpoints[common_prefix_length(np.array(shared[:-1]), np.array(prompt.tokens))] = priority
        return checkpoints
