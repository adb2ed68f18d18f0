"""Compiles a request's JSON schema, grammar and tools for constrained decoding, or refuses them.

Grammars end up in Lark, the notation that llguidance reads. A schema also gets a "permissive" grammar, which adds valid
but unusual text. It is used only if the model is sure of a token that the usual grammar forbids.
"""

import re
from collections.abc import Mapping
from typing import Any

from syclama.chat import Tool
from syclama.chat.expectation import AnswerFormat
from syclama.chat.syntax import ReplySyntax
from syclama.chat.tools import arguments_grammar
from syclama.grammar.compiler import json_grammar
from syclama.grammar.gbnf import LONGEST_GRAMMAR, MOST_RULES, gbnf_grammar
from syclama.grammar.lark import Grammar
from syclama.grammar.normalize import SchemaError
from syclama.grammar.schema import Schema
from syclama.llm.messages import plain_tool
from syclama.llm.request import BadRequest, ChatRequest, Request
from syclama.tokenizer import Tokenizer

# This matches the start of a rule, up to its colon, so that rules can be counted without parsing the grammar.
_LARK_DEFINITION = re.compile(r"^\s*[?!]?[\w-]+[^\n:\"/]*:", re.MULTILINE)


def _check_compiles(grammar: Grammar | str) -> None:
    """Raise ValueError with llguidance's reason. It is slow to import, and most runs have no grammar."""
    from syclama.llm.matchers import fault_of

    if fault := fault_of(str(grammar)):
        raise ValueError(fault)


def _regex_grammar(regex: str) -> Grammar:
    from llguidance import regex_to_lark

    if len(regex) > LONGEST_GRAMMAR:
        raise ValueError(f"it has more than {LONGEST_GRAMMAR} characters")
    return Grammar(f"/{regex_to_lark(regex, 'dw')}/")  # With "dw", \d and \w match only ASCII, as in JavaScript.


def _schema_format(given: Any) -> AnswerFormat:
    schema = Schema(given)
    grammar = json_grammar(schema, is_permissive=False)
    if grammar is None:
        raise SchemaError("no value fits it")
    _check_compiles(grammar)
    return AnswerFormat(grammar, lambda: [json_grammar(schema, is_permissive=True) or grammar], schema)


def answer_format(request: Request, tokenizer: Tokenizer) -> AnswerFormat | None:
    """Return the format that a request asks for, if it asks for one."""
    if sum((request.schema is not None, bool(request.grammar), request.regex is not None)) > 1:
        raise BadRequest("an answer can keep to a schema or to a grammar, but not to both", "grammar")

    def token_of(text: str) -> int:
        tokens = tokenizer.encode(text, special=True, bos=False)
        if len(tokens) != 1:
            raise ValueError(f"{text} is not one token of this model")
        return tokens[0]

    if request.schema is not None:
        try:
            return _schema_format(request.schema)
        except (SchemaError, ValueError) as error:
            raise BadRequest("the JSON schema cannot be used", "schema", detail=str(error)[:300]) from None
    if not request.grammar and request.regex is None:
        return None
    try:
        grammar = gbnf_grammar(request.grammar, token_of) if request.grammar else _regex_grammar(request.regex or "")
        _check_compiles(grammar)
    except ValueError as error:
        raise BadRequest("the grammar cannot be used", "grammar", detail=str(error)[:300]) from None
    return AnswerFormat(grammar)


def _input_grammar(given: Any) -> str | None:
    """Return a custom tool's grammar in Lark. The limits keep llguidance's recursion within its stack."""
    match given:
        case None:
            return None
        case {"syntax": "regex", "definition": str(regex)}:
            grammar = str(_regex_grammar(regex))
        case {"syntax": "lark", "definition": str(grammar)}:
            if len(grammar) > LONGEST_GRAMMAR or len(_LARK_DEFINITION.findall(grammar)) > MOST_RULES:
                raise ValueError(f"its grammar has more than {LONGEST_GRAMMAR} characters or {MOST_RULES} rules")
            if re.search("%(json|lark)", grammar) or grammar.lstrip().startswith("{"):
                raise ValueError("its grammar must be plain Lark, with no schema or other grammar inside")
        case _:
            raise ValueError("its grammar needs a definition, and a syntax of lark or regex")
    _check_compiles(grammar)
    return grammar


def _tool(given: Mapping[str, Any], syntax: ReplySyntax, must_call: bool) -> Tool:
    # The client of a required or strict call counts on it to fit its schema, so only then is a bad schema refused.
    is_promised = must_call or given["function"].get("strict") is True
    parameters = plain_tool(given)["function"]["parameters"]
    try:
        schema = Schema({} if parameters is None else parameters, is_strict=is_promised)
        if is_promised:
            grammar = arguments_grammar(schema, syntax.calls.arguments, False)
            if grammar is None:
                raise SchemaError("no object fits it")
            _check_compiles(grammar)
        return Tool(schema, is_promised, _input_grammar(given["function"].get("input_grammar")))
    except (SchemaError, ValueError) as error:
        raise BadRequest("a tool's JSON schema cannot be used", "tools", detail=str(error)[:300]) from None


def _chosen(choice: Any, names: list[str]) -> tuple[list[str], bool]:
    """Return the tools that `tool_choice` allows, and whether one of them must be called."""
    match choice:
        case "none":
            return [], False
        case "auto":
            return names, False
        case "required" if names:
            return names, True
        case {"function": {"name": str(name)}} if name in names:
            return [name], True
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
            return _chosen(mode, [name for tool in allowed for name in _chosen(tool, names)[0]])
    raise BadRequest("tool_choice must be none, auto or required, or ask for a tool that is in tools", "tool_choice")


def callable_tools(request: ChatRequest, syntax: ReplySyntax) -> tuple[dict[str, Tool], bool]:
    """Return the tools that an answer may call, by name, and whether it must call one."""
    offered = {plain_tool(tool)["function"]["name"]: tool for tool in request.tools}
    names, must_call = _chosen(request.tool_choice, list(offered))
    return {name: _tool(offered[name], syntax, must_call) for name in names}, must_call
