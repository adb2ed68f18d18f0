"""A model's chat template, run in Jinja's sandbox as `transformers` runs it."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

from gguf_io import GGUFFile
from sycl_backend import Error
from syclama.chat.habits import Habits
from syclama.chat.learning import Message
from syclama.chat.reply import ReplyStart, start_after
from syclama.files import file_errors
from syclama.tokenizer import Tokenizer
from syclama.tokenizer.tokenizer import longest_match_regex

_GUARDS = [*map(chr, range(0xFDD0, 0xFDF0))]  # Unicode sets these aside for a program's own use
_STRETCH, _LONGEST_MARKER = 1 << 16, 1 << 10
_FOR_TRAINING = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class RenderedPrompt(NamedTuple):
    text: str
    guard: str  # stands inside each marker that came from a message, and so is only text
    start: ReplyStart = "open"


class ChatTemplateError(Error):
    """Its `detail` may quote the messages."""

    def __init__(self, detail: str, is_its_own: bool) -> None:
        super().__init__(f"the chat template refused the messages: {detail}")
        self.detail = "" if is_its_own else detail


class ChatTemplate:
    @file_errors()
    def __init__(self, file: GGUFFile, tokenizer: Tokenizer, source: str | None = None) -> None:
        source = file.get("tokenizer.chat_template", str, "") if source is None else source
        if not source:
            raise Error(f"{file.path} has no chat template; give one with --chat-template-file")
        self._tokenizer, self.source, template = tokenizer, source, _compile(source)
        ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        names = {name: "" if token is None else tokenizer.piece(token).decode() for name, token in ids.items()}
        ends = [text for token in tokenizer.end_ids if (text := tokenizer.piece(token).decode(errors="replace"))]
        self._habits = Habits(lambda variables, **given: template.render(variables | names | given), source, ends)
        self.syntax, markers = self._habits.syntax, tokenizer.special_tokens()
        self.visible_tokens = frozenset(
            text for text in markers if text in self.syntax.text and text.strip()
        )  # to the parser
        guarded = [
            text
            for text, control in markers.items()
            if control or (text[0] in "<[" and text in source + self.syntax.text)
        ]
        # Templates look for the marks of reasoning in what the model said earlier.
        spoken = [text for text in guarded if text not in self.syntax.thinking or self.syntax.has_headers]
        self._markers, self._spoken_markers = (
            re.compile(f"(?={longest_match_regex(m)})(.)", re.S) for m in (guarded, spoken)
        )

    def render(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None = None,
        options: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> RenderedPrompt:
        """The prompt for the assistant's next turn, or for the rest of its last message if that calls nothing.

        `options` are further variables, such as enable_thinking. Without `add_generation_prompt`, the prompt ends
        where the template ends the last message, whoever wrote that.
        """
        try:
            given = json.dumps([messages, tools, options], ensure_ascii=False)
        except (TypeError, ValueError) as error:
            raise Error(f"messages and tools may hold only what JSON can: {error}") from None
        if (guard := next((each for each in _GUARDS if each not in given), None)) is None:
            raise Error("the messages hold all of the noncharacters U+FDD0 to U+FDEF; remove one")
        safe = [
            _guarded(message, self._spoken_markers if message["role"] == "assistant" else self._markers, guard)
            for message in messages
        ]
        is_begun = len(safe) > 1 and safe[-1]["role"] == "assistant" and not safe[-1].get("tool_calls")
        begun = safe.pop() if is_begun and add_generation_prompt else {}
        tools, variables = _guarded([tools or None, dict(options or {})], self._markers, guard)
        try:
            text = self._habits.render(safe, tools, variables, add_generation_prompt)
        except Exception as error:  # a template is a program, and may fail in any way
            detail = str(error).replace(guard, "")[:300]
            raise ChatTemplateError(detail, detail in self.source) from None
        prompt = RenderedPrompt(text, guard, start_after(self.syntax, text))
        return self._continued(prompt, begun.get("reasoning_content") or "", begun.get("content") or "")

    def _continued(self, prompt: RenderedPrompt, reasoning: str, content: str) -> RenderedPrompt:
        (opening, closing), text, is_open = self.syntax.thinking, prompt.text, prompt.start == "reasoning"
        if is_open and content.lstrip().startswith(opening):
            content = content.lstrip().removeprefix(opening).lstrip()
            reasoning, closed, content = content.partition(closing)
            content = content.lstrip() if closed else ""
        if reasoning:
            text, is_open = text + opening * (not is_open) + reasoning, True
        if not content:
            return prompt._replace(text=text, start="reasoning" if is_open else prompt.start)
        text += self.end_of_reasoning * is_open + self.syntax.around_content[0].lstrip("\n")
        return RenderedPrompt(text + content, prompt.guard, "content")

    @property
    def end_of_reasoning(self) -> str:
        closing = self.syntax.thinking[1]
        return f"\n{closing}\n\n" if closing.startswith("</") else closing

    def tokenize(self, prompt: RenderedPrompt) -> list[int]:
        tokenizer = self._tokenizer
        tokens = tokenizer.encode(prompt.text, special=True, guard=prompt.guard)
        return tokens[1:] if tokenizer.add_bos and tokens[1:2] == [tokenizer.bos_id] else tokens


def _guarded(value: Any, markers: re.Pattern[str], guard: str) -> Any:
    if isinstance(value, str):
        pieces = []
        for first in range(0, len(value), _STRETCH):  # one long search would keep other threads waiting
            found = markers.finditer(value, first, first + _STRETCH + _LONGEST_MARKER)
            cuts = [first, *(match.end() for match in found if match.start() < first + _STRETCH), first + _STRETCH]
            pieces.append(guard.join(value[start:end] for start, end in pairwise(cuts)))
        return "".join(pieces)
    if isinstance(value, dict):
        return {_guarded(key, markers, guard): _guarded(item, markers, guard) for key, item in value.items()}
    return [_guarded(item, markers, guard) for item in value] if isinstance(value, list) else value


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _compile(source: str) -> Any:
    # Jinja is slow to import, and a run with no template starts without it.
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Sandbox(ImmutableSandboxedEnvironment):
        def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
            # Some templates build lists of their own. The messages that they could reach are copies.
            return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)

    jinja = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    # Jinja's own filter escapes for HTML.
    jinja.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, "default": list, **options}
    )
    jinja.globals |= {"raise_exception": _raise, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    try:
        return jinja.from_string(
            _FOR_TRAINING.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
        )
    except (TemplateError, RecursionError) as error:
        raise Error(f"the chat template is not valid Jinja: {error}") from None
