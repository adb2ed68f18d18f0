"""A model's chat template, run in Jinja's sandbox as `transformers` runs it."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

from gguf_io import GGUFFile
from sycl_backend import Error
from syclama.chat.dialects import dialect_of
from syclama.files import file_errors
from syclama.tokenizer import Tokenizer
from syclama.tokenizer.tokenizer import longest_of

Message = dict[str, Any]
_GUARDS = [*map(chr, range(0xFDD0, 0xFDF0))]  # Unicode sets these aside for a program's own use
_FOR_TRAINING = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class Prompt(NamedTuple):
    text: str
    guard: str  # stands inside each marker that came from a message, and so is only text


class ChatTemplate:
    @file_errors()
    def __init__(self, file: GGUFFile, tokenizer: Tokenizer, source: str | None = None) -> None:
        source = file.get("tokenizer.chat_template", str, "") if source is None else source
        if not source:
            raise Error(f"{file.path} has no chat template; give one with --chat-template-file")
        self._tokenizer, self.dialect = tokenizer, dialect_of(source)
        self._template = _compile(source)
        ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        self._names = {name: "" if token is None else tokenizer.piece(token).decode() for name, token in ids.items()}
        known = source + "".join(self.dialect.markers)
        markers = [
            text for text, control in tokenizer.markers().items() if control or (text[0] in "<[" and text in known)
        ]
        # Templates look for the marks of reasoning in what the model said earlier.
        spoken = [text for text in markers if text not in self.dialect.thinking]
        self._markers, self._spoken_markers = (re.compile(f"(?={longest_of(m)})(.)", re.S) for m in (markers, spoken))

    def render(
        self, messages: Sequence[Message], tools: list[Any] | None = None, options: Mapping[str, Any] | None = None
    ) -> Prompt:
        """The prompt for the assistant's next turn. `options` are further variables, such as enable_thinking."""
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
        variables = _guarded({**(options or {}), "tools": tools or None}, self._markers, guard)
        try:
            return Prompt(
                self._template.render(variables | self._names, messages=safe, add_generation_prompt=True), guard
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise Error(f"the chat template refused the messages: {str(error).replace(guard, '')[:300]}") from None

    def tokenize(self, prompt: Prompt) -> list[int]:
        tokenizer = self._tokenizer
        tokens = tokenizer.encode(prompt.text, special=True, guard=prompt.guard)
        return tokens[1:] if tokenizer.add_bos and tokens[1:2] == [tokenizer.bos_id] else tokens


def _guarded(value: Any, markers: re.Pattern[str], guard: str) -> Any:
    if isinstance(value, str):
        return markers.sub(rf"\1{guard}", value)
    if isinstance(value, dict):
        return {_guarded(key, markers, guard): _guarded(item, markers, guard) for key, item in value.items()}
    return [_guarded(item, markers, guard) for item in value] if isinstance(value, list) else value


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _compile(source: str) -> Any:
    # Jinja is slow to import, and a run with no template starts without it.
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    # Jinja's own filter escapes for HTML.
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    jinja.globals |= {"raise_exception": _raise, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    try:
        return jinja.from_string(
            _FOR_TRAINING.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
        )
    except (TemplateError, RecursionError) as error:
        raise Error(f"the chat template is not valid Jinja: {error}") from None
