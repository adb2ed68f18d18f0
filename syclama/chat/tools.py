"""A tool that a model may call, and the grammar that constrains its arguments in each call syntax.

Grammars are written in llguidance's dialect of Lark. There, `/.../` is a regular expression, `a & b` matches what both
match, and `~a` matches what `a` does not. A permissive grammar allows more spellings than the usual one, and is used
only when the model gives over 50% to a token that the usual one forbids.

`AllOf` is a list of schemas that a value must all fit, and `Strings` describes a set of strings.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from syclama.chat.patterns import SPACE, to_regex
from syclama.chat.syntax import BracketedSyntax, TaggedSyntax
from syclama.grammar.compiler import Brackets, Compiler, Notation
from syclama.grammar.lark import ANY_TEXT, Grammar, either, escaped, literal
from syclama.grammar.objects import ObjectSyntax
from syclama.grammar.schema import AllOf, Alternative, Schema, type_of
from syclama.grammar.strings import Strings

# A key inside a tag has no angle brackets, quotes or line breaks, and no white space at its ends.
_TAGGED_KEY = r"""/[^\s<>"']([^\n<>"']*[^\s<>"'])?/"""
_STARTS_WITH_BRACKET = r"/\s*[\[{](?s:.*)/"
# This is a set of strings with no constraint on them.
_ANY_STRING = Strings()


@dataclass(frozen=True)
class Tool:
    """What is known of a tool's arguments. An `Alternative` is one branch of a schema's `anyOf` or `oneOf`."""

    schema: Schema
    is_promised: bool = False
    """Whether the client was promised that every call fits the schema, as with `strict`."""
    input_grammar: str | None = None
    """For a custom tool, the Lark grammar of its one string argument."""

    @property
    def needs_arguments(self) -> bool:
        """Whether an empty object is never enough."""
        return all(alternative.required for alternative in self._object_alternatives())

    def types_of(self, key: str) -> set[str]:
        """Return the JSON types that an argument may have."""
        types = set[str]()
        for alternative in self._argument_alternatives(key):
            choices = self.schema.choices(alternative)
            types |= alternative.types if choices is None else set(map(type_of, choices))
        return types

    def takes_any_string(self, key: str) -> bool:
        """Return whether every string is valid for an argument."""
        return any(
            "string" in alternative.types and alternative.choices is None and alternative.strings == _ANY_STRING
            for alternative in self._argument_alternatives(key)
        )

    def takes(self, key: str, value: Any) -> bool:
        """Return whether an argument may have this value."""
        return any(not self.schema.violation(value, schemas) for schemas in self._argument_schemas(key))

    def _object_alternatives(self) -> list[Alternative]:
        alternatives = self.schema.alternatives(self.schema.root)
        return [alternative for alternative in alternatives if "object" in alternative.types]

    def _argument_schemas(self, key: str) -> list[AllOf]:
        return [self.schema.property_of(alternative, key) for alternative in self._object_alternatives()]

    def _argument_alternatives(self, key: str) -> list[Alternative]:
        alternatives: list[Alternative] = []
        for schemas in self._argument_schemas(key):
            alternatives += self.schema.alternatives(schemas)
        return alternatives


@lru_cache(maxsize=128)
def arguments_grammar(schema: Schema, syntax: BracketedSyntax | TaggedSyntax, is_permissive: bool) -> Grammar | None:
    """Return the grammar of a text that starts with a call's arguments, or None if no object fits the schema."""
    object_syntax: ObjectSyntax
    if isinstance(syntax, TaggedSyntax):
        compiler = Compiler(schema, Notation(is_python=True), is_permissive)
        object_syntax = _TaggedObject(compiler, syntax)
    else:
        allows_python = is_permissive or syntax.assign == "="
        compiler = Compiler(schema, Notation(allows_python, syntax.raw_quote), is_permissive)
        has_bare_keys = not syntax.quotes_keys
        object_syntax = Brackets(compiler, syntax.opening, syntax.assign, syntax.closing, has_bare_keys)
    rules = compiler.objects(schema.root, object_syntax)
    if not rules:
        return None
    grammar = compiler.finish(compiler.definitions.rule(rules)).as_prefix()
    return grammar if isinstance(syntax, TaggedSyntax) else grammar.after_space()


class _TaggedObject(ObjectSyntax):
    """Writes the grammar of arguments such as `<parameter=city>Paris</parameter>`. Each method returns Lark text.

    A string stands as it is, and any other value as in JSON or Python. Each value's terminal includes the closing tag,
    so that all of them end at the same place.
    """

    def __init__(self, compiler: Compiler, syntax: TaggedSyntax) -> None:
        self._compiler = compiler
        self._terminal = compiler.definitions.terminal
        self._syntax = syntax
        self._closing_text = syntax.after_value.strip()
        self._closing_tag = f"/{to_regex(self._closing_text)}/"
        self._any_string = self._terminal(f"{self._raw_text(_ANY_STRING)} {self._closing_tag}")
        self.opening = ""
        self.separator = ""
        self.closing = f"/{SPACE}{to_regex(syntax.end.strip())}/"

    def first_member(self, keys: Strings, schemas: AllOf) -> str | None:
        return self._member(self._syntax.before_first, keys, schemas)

    def member(self, keys: Strings, schemas: AllOf) -> str | None:
        return self._member(self._syntax.before_next, keys, schemas)

    def value_continuation(self, may_close: bool) -> str | None:
        """Let a string go on past its closing tag, unless a further argument or the call's end seems to follow."""
        if not self._compiler.is_permissive:
            return None
        syntax = self._syntax
        # The constraint must take hold as soon as the model starts a tag that may be wrong here, such as "</".
        risky_tags = [syntax.before_next] if may_close else [syntax.before_next, syntax.end]
        tag_starts = [escaped(_first_two_characters(tag)) for tag in risky_tags]
        tag_starts += [SPACE + to_regex(tag.strip()) for tag in (syntax.before_next, syntax.end)]
        return self._terminal(f"{self._any_string} & ~(/{either(tag_starts)}/ {ANY_TEXT})")

    def _member(self, before_key: str, keys: Strings, schemas: AllOf) -> str | None:
        values = self._values(schemas)
        if not values:
            return None
        key = f"({self._compiler.raw.terminal(keys)} & {_TAGGED_KEY})"
        before = to_regex(before_key.lstrip())
        assign = to_regex(self._syntax.assign.rstrip())
        opening_tag = self._terminal(f"/{SPACE}{before}/ {key} /{assign}/")
        return f"{opening_tag} {either(values)}"

    def _values(self, schemas: AllOf) -> list[str]:
        """Return the ways to write a value that fits `schemas`, each with the closing tag."""
        compiler = self._compiler
        values = compiler.values(schemas)
        if _ANY_STRING in values.strings:
            return [self._any_string]
        texts = [self._padded_string(strings, may_be_container=bool(values.rules)) for strings in values.strings]
        # A model that was shown a schema in JSON may well put a constant in quotes.
        words = [*values.scalars, *map(compiler.quoted, values.strings)]
        texts += [f"/{SPACE}/ {word} /{SPACE}/" for word in words]
        options = [self._terminal(f"{either(texts)} {self._closing_tag}")] if texts else []
        # Arrays and objects are rules, which a terminal cannot contain.
        closing = self._terminal(f"/{SPACE}/ {self._closing_tag}")
        return options + [rf"/[ \t\n]{{1,24}}/? {rule} {closing}" for rule in values.rules]

    def _raw_text(self, strings: Strings) -> str:
        """Return a terminal for these strings, unquoted, that stops before the closing tag."""
        return self._compiler.raw_before(strings, self._closing_text)

    def _padded_string(self, strings: Strings, may_be_container: bool) -> str:
        """Return a terminal for these strings, with or without the white space that the template pads them with."""
        text = self._raw_text(strings)
        if self._syntax.has_cdata:
            text = self._terminal(f"{text} | {literal('<![CDATA[')} {text} {literal(']]>')}")
        # The parser drops the padding wherever it finds it, so a string that has none must not look padded.
        left, right = self._syntax.padding
        if right:
            text = self._terminal(f"{text} {literal(right)} | {text} & ~({ANY_TEXT} {literal(right)})")
        if left:
            text = self._terminal(f"{literal(left)} {text} | {text} & ~({literal(left)} {ANY_TEXT})")
        if not may_be_container or strings.choices is not None:
            return text
        # The lexer cannot follow a string and an array at once, so only the final check tells them apart.
        if self._compiler.is_permissive:
            return self._terminal(f"{text} | {self._raw_text(_ANY_STRING)} & {_STARTS_WITH_BRACKET}")
        return self._terminal(f"{text} & ~{_STARTS_WITH_BRACKET}")


def _first_two_characters(tag: str) -> str:
    """Return a tag's leading white space and the two characters after it."""
    n_spaces = len(tag) - len(tag.lstrip())
    return tag[: n_spaces + 2]
