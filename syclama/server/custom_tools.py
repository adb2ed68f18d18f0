"""Supports OpenAI's custom tools, which take free text. The model sees a function with one argument, `input`."""

import json
import re
from typing import Literal

from syclama.llm.messages import well_formed
from syclama.server.bodies import Body, Json

_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_START_OF_INPUT = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# This matches the inside of a JSON string, up to its closing quote or to an escape that has not arrived whole. The
# first half of a surrogate pair waits for the second.
_COMPLETE_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\["\\/bfnrt]|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[0-9a-fA-F]{4}|\\u(?![dD][89abAB])[0-9a-fA-F]{4})*+'
)


class Grammar(Body):
    """A grammar that a custom tool's text must keep to."""

    syntax: Literal["lark", "regex"]
    definition: str


def custom_tool(name: str, description: str, grammar: Grammar | None) -> Json:
    """Return the function that stands for a custom tool, in the format of Chat Completions."""
    function: Json = {"name": name, "description": description, "parameters": _PARAMETERS}
    if grammar:
        function["input_grammar"] = {"syntax": grammar.syntax, "definition": grammar.definition}
        # A model that is held to a form which it has not seen writes nonsense in that form.
        notice = f"The input must match this {grammar.syntax} grammar:\n{grammar.definition}"
        function["description"] = f"{description}\n\n{notice}".lstrip()
    return {"type": "function", "function": function}


def input_of(arguments: str) -> str:
    """Return the text of a complete call."""
    text = json.loads(arguments).get("input", "")
    return well_formed(text) if isinstance(text, str) else json.dumps(text)


class InputStream:
    """Takes a call's arguments piece by piece, as JSON, and gives the text of `input` as it becomes known."""

    def __init__(self) -> None:
        self.text = ""  # This is the text that has been returned so far.
        self._unread = ""
        self._has_started = False

    def push(self, piece: str) -> str:
        """Take more of the JSON, and return the characters of `input` that it completes."""
        self._unread += piece
        if not self._has_started:
            start = _START_OF_INPUT.match(self._unread)
            if not start:
                return ""
            self._has_started = True
            self._unread = self._unread[start.end() :]
        characters = _COMPLETE_CHARACTERS.match(self._unread)
        assert characters, "the pattern matches the empty text too"
        self._unread = self._unread[characters.end() :]
        new = well_formed(json.loads(f'"{characters[0]}"', strict=False))
        self.text += new
        return new

    def finish(self, arguments: str) -> str:
        """Return the rest of the text, given the arguments of the complete call."""
        rest = input_of(arguments)[len(self.text) :]
        self.text += rest
        return rest
