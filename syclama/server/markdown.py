"""Renders a model's Markdown as HTML that is safe to show: no raw HTML, no image, and links only to the web and mail.

This is CommonMark with tables. It departs from that where a model's text would otherwise lose characters.
"""

import re
from time import thread_time
from typing import Any, NamedTuple

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode

from syclama.server.errors import HttpError

MAX_CHARACTERS = 100_000
_MAX_SECONDS = 1.0
_SAFE_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)
_SPECIAL_NAME = re.compile(r"__[a-z][a-z0-9_]{0,40}__")
_ENDS_OPERAND = re.compile(r"[A-Za-z0-9/)\]]")
_GLOB = re.compile(r"\*\.\w|\*\*/\*")
_TIMES = re.compile(r"\*[A-Za-z0-9(]|\*\*[0-9]")
_CODE_SPAN = re.compile(r"`[^`]*`")
_BARE_PIPE = re.compile(r"(?<!\\)\|")


class Block(NamedTuple):
    """A paragraph, list, table or the like. `line` is where it starts in the text, counting from 0."""

    line: int
    html: str


def _check_time(state: StateBlock | StateInline, *_: Any) -> bool:
    """This rule matches nothing. The parser tries it first at each step, so that no text can keep it busy for long."""
    if thread_time() > state.env["deadline"]:
        raise HttpError(400, f"the text takes more than {_MAX_SECONDS:g} s to render", "text")
    return False


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Read emphasis, but leave the marks of `2*3*4`, `src/*.py` and `__init__` as text."""
    start = state.pos
    if not silent and (name := _SPECIAL_NAME.match(state.src, start, state.posMax)):
        state.pending += name[0]
        state.pos = name.end()
        return True
    n_earlier = len(state.delimiters)
    if not emphasis.tokenize(state, silent):
        return False
    follows_operand = start > 0 and _ENDS_OPERAND.match(state.src, start - 1)
    is_literal = _GLOB.match(state.src, start) or (follows_operand and _TIMES.match(state.src, start))
    for delimiter in state.delimiters[n_earlier:]:
        if follows_operand or is_literal:
            delimiter.open = False
        if is_literal:
            delimiter.close = False
    return True


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"html": False, "linkify": True})
        # An image becomes a link. File names such as setup.py end like domains, so a bare address needs its scheme.
        self.disable("image")
        assert self.linkify
        self.linkify.set({"fuzzy_link": False, "fuzzy_email": False})
        self.block.ruler.before("table", "check_time", _check_time)
        self.inline.ruler.before("text", "check_time", _check_time)
        self.inline.ruler.at("emphasis", _emphasis)
        # The inline rule finds the addresses. This second search is slow on long texts, and cannot be interrupted.
        self.core.ruler.disable("linkify")

    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_ADDRESS.match(url))


_PARSER = _Parser()


def _escape_pipes_in_code(lines: list[str], first: int, end: int) -> None:
    """A pipe in a table's code would end the cell, and the rest of the row would be dropped."""
    for number in range(first, end):
        lines[number] = _CODE_SPAN.sub(lambda code: _BARE_PIPE.sub(r"\\|", code[0]), lines[number])


def _lengthen_outer_fence(lines: list[str], first: int) -> None:
    """Models put a Markdown file in three backticks, although its own code has three too."""
    depth = 0
    for number in range(first, len(lines)):
        line = lines[number].rstrip()
        if line.startswith("```"):
            depth += 1 if line.strip("`") else -1
        if depth == 0:
            lines[number] = "`" + line
            break
    lines[first] = "`" + lines[first]


def _parse(text: str, deadline: float) -> list[Token]:
    lines = re.split(r"\r\n?|\n", text)
    while True:
        tokens = _PARSER.parse("\n".join(lines), {"deadline": deadline})
        before = lines.copy()
        for token in tokens:
            first, end = token.map or (0, 0)
            if token.type == "table_open":
                _escape_pipes_in_code(lines, first, end)
            is_markdown_file = token.type == "fence" and lines[first].rstrip().lower() in ("```markdown", "```md")
            if is_markdown_file and re.search(r"^```\w", token.content, re.MULTILINE):
                _lengthen_outer_fence(lines, first)
                break  # What follows was parsed wrongly.
        if lines == before:
            return tokens


def render(text: str) -> list[Block]:
    """Return the top-level blocks of a text, or raise a 400 if that takes too long."""
    tokens = _parse(text, thread_time() + _MAX_SECONDS)
    for token in tokens:
        # A list item keeps its elements when a later blank line makes the list loose, so a selection in it stays.
        token.hidden = False
        # The page's policy forbids inline styles.
        if style := token.attrs.pop("style", None):
            token.attrSet("class", str(style).removeprefix("text-align:"))
    return [
        Block(node.map[0], _PARSER.renderer.render(node.to_tokens(), _PARSER.options, {}))
        for node in SyntaxTreeNode(tokens).children
        if node.map
    ]
