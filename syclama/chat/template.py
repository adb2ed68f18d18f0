"""Renders messages into a prompt with the model's chat template, and tokenizes that prompt.

A message may quote a special token, such as <|im_end|>. That must stay plain text, or a user could forge a turn. So
before rendering, a guard character is inserted into each such quotation. The tokenizer then does not recognize the
token, and drops the guard afterwards. The special tokens that the template itself writes have no guard.
"""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from gguf_io import GGUFFile
from sycl_backend import Error
from syclama.chat import images
from syclama.chat.capabilities import TemplateCapabilities
from syclama.chat.jinja import compile_template
from syclama.chat.message import Message
from syclama.chat.polyfills import apply_polyfills
from syclama.chat.reply import ReplyStart, find_reply_start
from syclama.files import file_errors
from syclama.tokenizer import Tokenizer
from syclama.tokenizer.tokenizer import longest_match_regex

# Unicode sets these noncharacters aside for a program's own use.
_GUARDS = [chr(code) for code in range(0xFDD0, 0xFDF0)]
# A long text is searched in chunks, because one search holds the GIL and would keep other threads waiting.
_CHUNK_CHARACTERS = 1 << 16
_MAX_TOKEN_CHARACTERS = 1 << 10
_MAX_ERROR_CHARACTERS = 300


class RenderedPrompt(NamedTuple):
    """The text of a prompt, before it is tokenized."""

    text: str
    guard: str
    """The character in `text` that keeps the special tokens quoted by messages from being recognized."""
    start: ReplyStart = "open"
    """Whether the prompt ends at the very start of the reply, inside its reasoning, or inside its content."""
    image_delimiter: str = ""
    """If the messages have images, `text` has each one's number between two of this character."""

    def pieces(self) -> list[str | int]:
        """Return the texts of the prompt, and between them the numbers of its images."""
        return images.split_at_marks(self.text, self.image_delimiter)


class ChatTemplateError(Error):
    """The template raised an error on the messages. `detail` is the part of the text that may quote them, if any."""

    def __init__(self, reason: str, may_quote_messages: bool) -> None:
        super().__init__(f"the chat template refused the messages: {reason}")
        self.detail = reason if may_quote_messages else ""


class ChatTemplate:
    """A model's chat template, and the `syntax` of reasoning and tool calls that was inferred from it."""

    @file_errors()
    def __init__(self, file: GGUFFile, tokenizer: Tokenizer, source: str | None = None, image_marker: str = "") -> None:
        """Compile and probe the Jinja in `source`, which by default is the file's own template.

        `image_marker` is what this model's templates write for an image, if it can see.
        """
        if source is None:
            source = file.get("tokenizer.chat_template", str, "")
        if not source:
            raise Error(f"{file.path} has no chat template; give one with --chat-template-file")
        self.source = source
        self._tokenizer = tokenizer

        template = compile_template(source)
        token_variables = {
            "bos_token": "" if tokenizer.bos_id is None else tokenizer.piece(tokenizer.bos_id).decode(),
            "eos_token": "" if tokenizer.eos_id is None else tokenizer.piece(tokenizer.eos_id).decode(),
        }
        end_pieces = [tokenizer.piece(token) for token in tokenizer.end_ids]
        end_texts = [piece.decode(errors="replace") for piece in end_pieces if piece]
        self._capabilities = TemplateCapabilities(
            lambda variables: template.render(variables | token_variables), source, end_texts
        )
        self.syntax = self._capabilities.syntax
        self._image_marker = image_marker
        self._takes_image_parts = bool(image_marker) and self._capabilities.writes_for_image(image_marker)

        special_tokens = tokenizer.special_tokens()
        # Generated text hides control tokens, but the reply's parser must see those that the syntax uses.
        self.visible_tokens = frozenset(text for text in special_tokens if text in self.syntax.text and text.strip())

        # Guard every control token, and every other special token that is a marker in this template.
        template_text = source + self.syntax.text + image_marker
        guarded = [
            text
            for text, is_control in special_tokens.items()
            if is_control or (text[0] in "<[" and text in template_text)
        ]
        self._guarded_tokens = _token_starts_regex(guarded)
        # Templates look for the markers of reasoning in what the model said earlier, so those must stay intact.
        if not self.syntax.has_headers:
            guarded = [text for text in guarded if text not in self.syntax.thinking]
        self._guarded_tokens_of_assistant = _token_starts_regex(guarded)

    def render(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None = None,
        options: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> RenderedPrompt:
        """Return the prompt for the assistant's next turn.

        If the last message is the assistant's and calls no tool, the prompt continues that message instead. Without
        `add_generation_prompt`, it ends where the template ends the last message, whoever wrote that. `options` are
        further variables for the template, such as `enable_thinking`.

        A message's content is a text, or a list of the parts {"type": "text", "text": ...} and {"type": "image"}.
        """
        guard = _choose_guard([messages, tools, options])
        guarded_messages = [self._guard_message(message, guard) for message in messages]
        n_images = images.count_images(messages)
        delimiter = _choose_guard([messages, tools, options, guard]) if n_images else ""
        guarded_messages = images.with_marks(guarded_messages, delimiter)
        tools = _insert_guards(tools or None, self._guarded_tokens, guard)
        variables = _insert_guards(dict(options or {}), self._guarded_tokens, guard)

        continued: Message = {}
        if add_generation_prompt and len(messages) > 1 and _is_assistant_text(messages[-1]):
            continued = guarded_messages.pop()

        try:
            renderable = apply_polyfills(self._capabilities, guarded_messages, tools)
            if n_images and self._takes_image_parts:
                renderable = [images.with_image_parts(message, delimiter) for message in renderable]
            # With the generic syntax, a polyfill has described the tools, and the template must not do so again.
            template_tools = None if self.syntax.is_generic else tools
            text = self._capabilities.render(renderable, template_tools, add_generation_prompt, variables)
        except Exception as error:  # A template is a program, and may fail in any way.
            reason = str(error).replace(guard, "")[:_MAX_ERROR_CHARACTERS]
            raise ChatTemplateError(reason, may_quote_messages=reason not in self.source) from None

        if n_images:
            text = images.without_markers(text, self._image_marker, delimiter)
        prompt = RenderedPrompt(text, guard, find_reply_start(self.syntax, text), delimiter)
        if not set(prompt.pieces()).issuperset(range(n_images)):
            raise ChatTemplateError("it leaves out a message that has an image", may_quote_messages=False)
        return self._continue(prompt, continued.get("reasoning_content") or "", continued.get("content") or "")

    def _guard_message(self, message: Message, guard: str) -> Message:
        is_assistant = message["role"] == "assistant"
        tokens = self._guarded_tokens_of_assistant if is_assistant else self._guarded_tokens
        return _insert_guards(message, tokens, guard)

    def _continue(self, prompt: RenderedPrompt, reasoning: str, content: str) -> RenderedPrompt:
        """Append the reasoning and the content with which the assistant's reply must start."""
        opening, closing = self.syntax.thinking
        text = prompt.text
        is_in_reasoning = prompt.start == "reasoning"
        if is_in_reasoning and content.lstrip().startswith(opening):
            # The content opens the reasoning, which the template has done already.
            after_opening = content.lstrip().removeprefix(opening).lstrip()
            reasoning, _, content = after_opening.partition(closing)
            content = content.lstrip()

        if reasoning:
            if not is_in_reasoning:
                text += opening
            text += reasoning
            is_in_reasoning = True
        if not content:
            return prompt._replace(text=text, start="reasoning" if is_in_reasoning else prompt.start)

        if is_in_reasoning:
            text += self.end_of_reasoning
        before_content, _ = self.syntax.around_content
        return prompt._replace(text=text + before_content.lstrip("\n") + content, start="content")

    @property
    def end_of_reasoning(self) -> str:
        """The text that closes the reasoning, with the line breaks that models put around a tag like </think>."""
        _, closing = self.syntax.thinking
        return f"\n{closing}\n\n" if closing.startswith("</") else closing

    def tokenize(self, prompt: RenderedPrompt) -> list[int]:
        """Tokenize a prompt that has no image, or the text before its first."""
        tokenizer = self._tokenizer
        tokens = tokenizer.encode(prompt.text, special=True, guard=prompt.guard)
        # Many templates write BOS themselves, and the tokenizer has then added a second one.
        has_double_bos = tokenizer.add_bos and tokens[1:2] == [tokenizer.bos_id]
        return tokens[1:] if has_double_bos else tokens


def _is_assistant_text(message: Message) -> bool:
    return message["role"] == "assistant" and not message.get("tool_calls")


def _choose_guard(template_input: Any) -> str:
    """Return a guard character that occurs nowhere in the input."""
    try:
        text = json.dumps(template_input, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise Error(f"messages and tools may hold only what JSON can: {error}") from None
    for guard in _GUARDS:
        if guard not in text:
            return guard
    raise Error("the messages hold all of the noncharacters U+FDD0 to U+FDEF; remove one")


def _token_starts_regex(token_texts: list[str]) -> re.Pattern[str]:
    """Return a pattern that matches the first character of each of these tokens, even where they overlap."""
    return re.compile(f"(?={longest_match_regex(token_texts)})(.)", re.S)


def _insert_guards(value: Any, token_starts: re.Pattern[str], guard: str) -> Any:
    """Return a copy of a JSON value, with `guard` after the first character of each token in any of its strings."""
    if isinstance(value, list):
        return [_insert_guards(item, token_starts, guard) for item in value]
    if isinstance(value, dict):
        return {
            _insert_guards(key, token_starts, guard): _insert_guards(item, token_starts, guard)
            for key, item in value.items()
        }
    if not isinstance(value, str):
        return value
    chunks = []
    for start in range(0, len(value), _CHUNK_CHARACTERS):
        end = start + _CHUNK_CHARACTERS
        # A token that starts in this chunk may end in the next one.
        matches = token_starts.finditer(value, start, end + _MAX_TOKEN_CHARACTERS)
        cuts = [start, *(match.end() for match in matches if match.start() < end), end]
        chunks.append(guard.join(value[left:right] for left, right in pairwise(cuts)))
    return "".join(chunks)
