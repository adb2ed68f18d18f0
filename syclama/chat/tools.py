"""A tool that a model may call, and the grammar of its arguments in each call syntax."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from syclama.chat.patterns import SPACE, regex
from syclama.chat.syntax import Bracketed, Tagged
from syclama.grammar.compiler import Brackets, Compiler, Notation
from syclama.grammar.lark import ANY_TEXT, Grammar, either, escaped, literal
from syclama.grammar.objects import ObjectSyntax
from syclama.grammar.schema import AllOf, Alternative, Schema, type_of
from syclama.grammar.strings import Strings

_TAGGED_KEY = r"""/[^\s<>"']([^\n<>"']*[^\s<>"'])?/"""
_STARTS_WITH_BRACKET = r"/\s*[\[{](?s:.*)/"


@dataclass(frozen=True)
class Tool:
    """What is known of a tool's arguments."""

    schema: Schema
    is_promised: bool = False  # The client was promised that every call fits the schema.
    input_grammar: str | None = None  # A custom tool's one argument keeps to this Lark grammar.

    @property
    def needs_arguments(self) -> bool:
        return all(alternative.required for alternative in self._objects())

    def _objects(self) -> list[Alternative]:
        return [each for each in self.schema.alternatives(self.schema.root) if "object" in each.types]

    def _values(self, key: str) -> list[Alternative]:
        schemas = (self.schema.property_of(alternative, key) for alternative in self._objects())
        return [value for each in schemas for value in self.schema.alternatives(each)]

    def types_of(self, key: str) -> set[str]:
        """Return the JSON types that an argument may have."""
        types = set[str]()
        for value in self._values(key):
            choices = self.schema.choices(value)
            types |= value.types if choices is None else set(map(type_of, choices))
        return types

    def takes_any_string(self, key: str) -> bool:
        free = (value for value in self._values(key) if value.choices is None and value.strings == Strings())
        return any("string" in value.types for value in free)

    def takes(self, key: str, value: Any) -> bool:
        """Whether an argument may have this value."""
        schemas = (self.schema.property_of(alternative, key) for alternative in self._objects())
        return any(not self.schema.violation(value, each) for each in schemas)


class _Tags(ObjectSyntax):
    """Arguments between tags. A string stands as it is, and any other value as in JSON or Python.

    Each value's terminal includes the closing tag, so that all of them end at the same place.
    """

    def __init__(self, compiler: Compiler, form: Tagged) -> None:
        self._compiler = compiler
        self._terminal = compiler.definitions.terminal
        self._form = form
        self._close = f"/{regex(form.close.strip())}/"
        self._any_string = self._terminal(f"{compiler.raw_before(Strings(), form.close.strip())} {self._close}")
        self.opening = ""
        self.separator = ""
        self.closing = f"/{SPACE}{regex(form.end.strip())}/"

    def first_member(self, keys: Strings, schemas: AllOf) -> str | None:
        return self._member(self._form.first, keys, schemas)

    def member(self, keys: Strings, schemas: AllOf) -> str | None:
        return self._member(self._form.next, keys, schemas)

    def value_continuation(self, may_close: bool) -> str | None:
        """A string may hold the closing tag, unless a further argument or the call's end seems to follow that."""
        if not self._compiler.is_permissive:
            return None
        form = self._form
        # Steering must begin as soon as the model sets out to write a tag that may not come.
        tags = [form.next] if may_close else [form.next, form.end]
        starts = [escaped(tag[: len(tag) - len(tag.lstrip()) + 2]) for tag in tags]
        starts += [SPACE + regex(tag.strip()) for tag in (form.next, form.end)]
        return self._terminal(f"{self._any_string} & ~(/{either(starts)}/ {ANY_TEXT})")

    def _member(self, before_key: str, keys: Strings, schemas: AllOf) -> str | None:
        values = self._values(schemas)
        if not values:
            return None
        key = f"({self._compiler.raw.terminal(keys)} & {_TAGGED_KEY})"
        tag = self._terminal(f"/{SPACE}{regex(before_key.lstrip())}/ {key} /{regex(self._form.assign.rstrip())}/")
        return f"{tag} {either(values)}"

    def _values(self, schemas: AllOf) -> list[str]:
        compiler = self._compiler
        values = compiler.values(schemas)
        if Strings() in values.strings:
            return [self._any_string]
        texts = [self._padded(strings, has_brackets=bool(values.rules)) for strings in values.strings]
        # A model that was shown a schema in JSON may well put a constant in quotes.
        words = [*values.scalars, *map(compiler.quoted, values.strings)]
        texts += [f"/{SPACE}/ {word} /{SPACE}/" for word in words]
        options = [self._terminal(f"{either(texts)} {self._close}")] if texts else []
        closing = self._terminal(f"/{SPACE}/ {self._close}")
        return options + [rf"/[ \t\n]{{1,24}}/? {rule} {closing}" for rule in values.rules]

    def _padded(self, strings: Strings, has_brackets: bool) -> str:
        """The reader drops the padding wherever it finds it, so a string with none must not look padded."""
        compiler = self._compiler
        close = self._form.close.strip()
        text = compiler.raw_before(strings, close)
        if self._form.has_cdata:
            text = self._terminal(f"{text} | {literal('<![CDATA[')} {text} {literal(']]>')}")
        before, after = self._form.padding
        if after:
            text = self._terminal(f"{text} {literal(after)} | {text} & ~({ANY_TEXT} {literal(after)})")
        if before:
            text = self._terminal(f"{literal(before)} {text} | {text} & ~({literal(before)} {ANY_TEXT})")
        if not has_brackets or strings.choices is not None:
            return text
        # The lexer cannot follow a string and an array at once, so only the final check tells them apart.
        if compiler.is_permissive:
            return self._terminal(f"{text} | {compiler.raw_before(Strings(), close)} & {_STARTS_WITH_BRACKET}")
        return self._terminal(f"{text} & ~{_STARTS_WITH_BRACKET}")


@lru_cache(maxsize=128)
def arguments_grammar(schema: Schema, form: Bracketed | Tagged, is_permissive: bool) -> Grammar | None:
    """Return the grammar of a text that starts with a call's arguments, or None if no object fits the schema."""
    syntax: ObjectSyntax
    if isinstance(form, Tagged):
        compiler = Compiler(schema, Notation(is_python=True), is_permissive)
        syntax = _Tags(compiler, form)
    else:
        compiler = Compiler(schema, Notation(is_permissive or form.assign == "=", form.quote), is_permissive)
        syntax = Brackets(compiler, form.opening, form.assign, form.closing, has_bare_keys=not form.quotes_keys)
    rules = compiler.objects(schema.root, syntax)
    if not rules:
        return None
    grammar = compiler.finish(compiler.definitions.rule(rules)).as_prefix()
    return grammar if isinstance(form, Tagged) else grammar.after_space()
