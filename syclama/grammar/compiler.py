"""Compiles a JSON schema to a grammar in llguidance's Lark notation, for JSON or a notation that is much like it.

Each schema has two grammars. The default one is what a model is steered by. The permissive one adds what is valid but
should be the model's own idea: keys that the schema does not name, needless escapes, `3.0` for an integer, and more
white space. A grammar may allow more than its schema, since the finished answer is validated too.

`AllOf` is a list of schemas that a value must all fit, and an `Alternative` is one way to fit them. In Lark, a terminal
is a regular expression. A rule may have a 64-bit parameter: `name::_` defines such a rule, `name::0x0` starts it at 0,
and `%if` puts a condition on the parameter of one production. "Steps" are a series of terminals and rules.
"""

import json
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from syclama.grammar.lark import ANY_TEXT, PARAMETER_BITS, Definitions, Grammar, either, escaped, literal, repeated
from syclama.grammar.numbers import Bound, integers, numbers
from syclama.grammar.objects import ObjectSyntax, object_rule
from syclama.grammar.schema import AllOf, Alternative, Schema
from syclama.grammar.strings import EscapedSpelling, RawSpelling, Strings

# White space is limited, since a small model can fill its context with it.
_DEFAULT_SPACE = r"( |\n[ \t]{0,20})?"
_PERMISSIVE_SPACE = r"[ \t\r\n]{0,128}"
_WORDS = {None: ("null", "None"), True: ("true", "True"), False: ("false", "False")}
# These limit a grammar's size. What lies beyond them is left to the validation of the answer.
_MAX_VALUE_RULES = 4096
_MAX_COUNTED_ITEMS = 10_000  # This is for `minItems` and `maxItems`.
_MAX_LEADING_ITEMS = 1024  # This is for `prefixItems`.
_LARGEST_EXACT_DOUBLE = 1 << 53


@dataclass(frozen=True)
class Notation:
    """How values are written. The default is JSON."""

    is_python: bool = False  # Python's quotes, escapes, `True`, `False` and `None` are allowed too.
    string_mark: str = ""  # It stands at both ends of a string, in which nothing is escaped. Keys may be bare.


@dataclass
class Values:
    """All values that fit a schema, by how they start."""

    strings: list[Strings] = field(default_factory=list)
    scalars: list[str] = field(default_factory=list)  # Each is a terminal for numbers or words.
    rules: list[str] = field(default_factory=list)  # Each is for arrays, objects or multiples of a number.


class Compiler:
    """Builds one grammar. Values are compiled from a queue, so a deep or recursive schema needs no deep stack."""

    def __init__(self, schema: Schema, notation: Notation, is_permissive: bool) -> None:
        self.schema = schema
        self.is_permissive = is_permissive
        self.definitions = Definitions()
        self.raw = RawSpelling(self.definitions)
        self.space = _PERMISSIVE_SPACE if is_permissive else _DEFAULT_SPACE
        self._notation = notation
        quotes = "\"'" if notation.is_python else '"'
        self._spellings = {
            quote: EscapedSpelling(self.definitions, quote, notation.is_python, is_permissive) for quote in quotes
        }
        self._rules: dict[tuple[str, ...], str] = {}
        self._pending = deque[tuple[str, AllOf]]()
        self._braces = Brackets(self, "{", ":", "}", has_bare_keys=bool(notation.string_mark))

    def finish(self, root: str) -> Grammar:
        """Define every rule that `value` has named, and return the grammar of `root`."""
        while self._pending:
            name, schemas = self._pending.popleft()
            values = self.values(schemas)
            terminals = [*map(self.quoted, values.strings), *values.scalars]
            scalar = [self.definitions.terminal(either(terminals))] if terminals else []
            self.definitions.define(name, [*scalar, *values.rules])
        return self.definitions.grammar(root)

    def value(self, schemas: AllOf) -> str | None:
        """Return the name of a rule for the values that fit all of `schemas`, or None if none does."""
        if not self.schema.alternatives(schemas):
            return None
        distinct = {json.dumps(schema): schema for schema in schemas if schema not in (True, {})}
        key = tuple(sorted(distinct))
        if key not in self._rules and len(self._rules) >= _MAX_VALUE_RULES:
            key = ()  # With no schemas, the rule takes any value.
        if key not in self._rules:
            self._rules[key] = self.definitions.new_rule()
            self._pending.append((self._rules[key], [distinct[text] for text in key]))
        return self._rules[key]

    def values(self, schemas: AllOf) -> Values:
        values = Values()
        texts: list[str] = []
        for alternative in self.schema.alternatives(schemas):
            choices = self.schema.choices(alternative)
            if choices is None:
                self._add_types(values, alternative)
                continue
            for choice in choices:
                if isinstance(choice, str):
                    texts.append(choice)
                else:
                    self._add_constant(values, choice)
        if texts:
            values.strings.append(Strings(choices=tuple(texts)))
        return values

    def objects(self, schemas: AllOf, syntax: ObjectSyntax) -> list[str]:
        """Return rules for the objects that fit, written in `syntax`."""
        rules = []
        for alternative in self.schema.alternatives(schemas):
            choices = self.schema.choices(alternative)
            candidates = [alternative] if choices is None else map(_constant_alternative, choices)
            for each in candidates:
                if "object" in each.types and (rule := self._object(each, syntax)):
                    rules.append(rule)
        return rules

    def quoted(self, strings: Strings) -> str:
        """Return a terminal for `strings` with their quotes."""
        options = []
        if mark := self._notation.string_mark:
            options.append(f"{literal(mark)} {self.raw_before(strings, mark)} {literal(mark)}")
        if not mark or self.is_permissive:
            for quote, spelling in self._spellings.items():
                options.append(f"{literal(quote)} {spelling.terminal(strings)} {literal(quote)}")
        return self.definitions.terminal(either(options))

    def raw_before(self, strings: Strings, mark: str) -> str:
        """Return a terminal for those of `strings` that can be written as they are, and ended by `mark`."""
        text = self.raw.terminal(strings)
        if strings.choices is not None:
            return text
        return self.definitions.terminal(f"{text} & ~({ANY_TEXT} {literal(mark)} {ANY_TEXT})")

    def _add_types(self, values: Values, alternative: Alternative) -> None:
        types = alternative.types
        if "null" in types:
            self._add_constant(values, None)
        if "boolean" in types:
            self._add_constant(values, True)
            self._add_constant(values, False)
        if "integer" in types:  # The types include "integer" whenever they include "number".
            self._add_numbers(values, alternative)
        strings = alternative.strings
        if "string" in types and (strings.max_length is None or strings.min_length <= strings.max_length):
            values.strings.append(strings)
        if "array" in types and (rule := self._array(alternative)):
            values.rules.append(rule)
        if "object" in types and (rule := self._object(alternative, self._braces)):
            values.rules.append(rule)

    def _add_constant(self, values: Values, value: Any) -> None:
        """Add one value of an `enum` or a `const`. A permissive grammar takes a number in any spelling."""
        if value is None or isinstance(value, bool):
            words = _WORDS[value] if self._notation.is_python else _WORDS[value][:1]
            values.scalars += map(literal, words)
        elif isinstance(value, int | float):
            values.scalars.append(literal(json.dumps(value)))
            bound = Bound(Decimal(str(value)), is_exclusive=False)
            is_short = len(f"{bound.value:f}") < 30
            if self.is_permissive and is_short and (spellings := numbers(bound, bound)):
                values.scalars.append(spellings)
        else:
            self._add_types(values, _constant_alternative(value))

    def _add_numbers(self, values: Values, alternative: Alternative) -> None:
        lower, upper = alternative.bounds
        is_integer = "number" not in alternative.types or 1 in alternative.values_of("multipleOf")
        terminal = integers(lower, upper, self.is_permissive) if is_integer else numbers(lower, upper)
        if terminal is None:
            return
        divisors = [divisor for divisor in alternative.values_of("multipleOf") if divisor != 1]
        if divisors and (rule := _multiples(max(divisors), lower, upper, is_integer)):
            values.rules.append(self.definitions.rule([rule]))
        else:
            values.scalars.append(self.definitions.terminal(terminal))

    def _object(self, alternative: Alternative, syntax: ObjectSyntax) -> str | None:
        return object_rule(self.schema, alternative, syntax, self.definitions, self.is_permissive)

    def _array(self, alternative: Alternative) -> str | None:
        """Return the steps of an array that fits `alternative`, or None if none can."""
        min_items = min(alternative.at_least("minItems"), _MAX_COUNTED_ITEMS)
        max_items = alternative.at_most("maxItems")
        if max_items is not None and max_items > _MAX_COUNTED_ITEMS:
            max_items = None
        n_listed = max(map(len, alternative.values_of("prefixItems")), default=0)
        n_leading = min(n_listed, _MAX_LEADING_ITEMS)
        # The last of these stands for every item after the leading ones.
        items: list[str] = []
        later = alternative.item(None) if n_leading == n_listed else []
        for schemas in [*map(alternative.item, range(n_leading)), later]:
            item = None if len(items) == max_items else self.value(schemas)
            if not item:  # No item can stand here, so the array ends before it.
                max_items = len(items)
                break
            items.append(item)
        if max_items is not None and min_items > max_items:
            return None
        opening = rf"/\[{self.space}/"
        closing = rf"/{self.space}\]/"
        comma = self._braces.separator
        if not items:
            return f"{opening} {closing}"
        if not n_leading and (unique := self._unique_items(alternative, min_items, max_items)):
            return f"{opening} {unique} {closing}"
        rest = '""'
        if len(items) > n_leading:
            n_more = None if max_items is None else max_items - len(items)
            rest = repeated(f"({comma} {items[-1]})", max(min_items - len(items), 0), n_more)
        return f"{opening} {self._item_sequence(items, rest, min_items)} {closing}"

    def _item_sequence(self, items: list[str], rest: str, min_items: int) -> str:
        """Return a rule for `items` and then `rest`, which may end after `min_items` items.

        Its parameter counts the items. A chain of rules would do too, but a long one overflows llguidance's stack.
        """
        if len(items) == 1:
            return self.definitions.rule([f"{items[0]} {rest}"] if min_items else [f"{items[0]} {rest}", '""'])
        name = self.definitions.new_rule()
        productions = [f'"" %if ge(_, {min_items})']
        for index, item in enumerate(items):
            separator = self._braces.separator if index else ""
            following = rest if index == len(items) - 1 else f"{name}::incr(_)"
            productions.append(f"{separator} {item} {following} %if eq(_, {index})")
        self.definitions.define(f"{name}::_", productions)
        return f"{name}::0x0"

    def _unique_items(self, alternative: Alternative, min_items: int, max_items: int | None) -> str | None:
        """Enforce `uniqueItems` among a few constants. A bit of the rule's parameter tells that one has been used."""
        choices = [self.schema.choices(each) for each in self.schema.alternatives(alternative.item(None))]
        if not any(alternative.values_of("uniqueItems")) or None in choices:
            return None
        constants = list({json.dumps(value): value for each in choices for value in each or ()}.values())
        if not min_items <= len(constants) < PARAMETER_BITS:
            return None
        max_items = len(constants) if max_items is None else min(max_items, len(constants))
        name = self.definitions.new_rule()

        def productions() -> Iterator[str]:
            yield f'"" %if bit_count_ge(_, {min_items})'
            for bit, constant in enumerate(constants):
                item = f"{self.value([{'const': constant}])} {name}::set_bit({bit})"
                may_follow = f"and(bit_count_gt(_, 0), bit_count_lt(_, {max_items}))"
                yield f"{item} %if bit_count_eq(_, 0)"
                yield f"{self._braces.separator} {item} %if and(bit_clear({bit}), {may_follow})"

        self.definitions.define(f"{name}::_", productions())
        return f"{name}::0x0"


class Brackets(ObjectSyntax):
    """The syntax of objects in JSON, or of the arguments of a Python call."""

    def __init__(self, compiler: Compiler, opening: str, assign: str, closing: str, has_bare_keys: bool) -> None:
        self._compiler = compiler
        self._assign = f"/{compiler.space}{escaped(assign)}{compiler.space}/"
        self._has_bare_keys = has_bare_keys
        never = rf"\n{{}}{escaped(assign)}"
        # A key without quotes has no sign of the syntax in it, and no white space at its ends.
        self._bare_key = rf"""/[^\s"'<,){never}]([^{never}]*[^\s{never}])?/"""
        self.opening = f"/{escaped(opening)}{compiler.space}/"
        self.separator = f"/{compiler.space},{compiler.space}/"
        self.closing = f"/{compiler.space}{escaped(closing)}/"

    def member(self, keys: Strings, schemas: AllOf) -> str | None:
        compiler = self._compiler
        value = compiler.value(schemas)
        if value is None:
            return None
        spellings = [compiler.quoted(keys)]
        if self._has_bare_keys:
            bare = f"({compiler.raw.terminal(keys)} & {self._bare_key})"
            # A key with a sign of the syntax in it can only be written in quotes.
            needs_quotes = not all(key.isidentifier() for key in keys.choices or ())
            spellings = [bare, *spellings] if needs_quotes or compiler.is_permissive else [bare]
        key = compiler.definitions.terminal(f"{either(spellings)} {self._assign}")
        return f"{key} {value}"


def _constant_alternative(value: Any) -> Alternative:
    """Return an alternative that only this array or object fits, with keys in any order. For a scalar, nothing fits."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return Alternative(({"type": ["array"], "prefixItems": items, "items": False, "minItems": len(items)},))
    if isinstance(value, dict):
        properties = {key: {"const": item} for key, item in value.items()}
        exactly = {"properties": properties, "required": list(value), "additionalProperties": False}
        return Alternative(({"type": ["object"]} | exactly,))
    return Alternative(({"type": []},))


def _multiples(divisor: float, lower: Bound | None, upper: Bound | None, is_integer: bool) -> str | None:
    """Return a rule for the multiples of `divisor` in a range, or None if llguidance cannot build one.

    Only the numbers of llguidance's built-in `%json` can track a remainder. That takes divisors of a few digits, and
    bounds that a double holds.
    """
    from llguidance import LLMatcher

    schema: dict[str, Any] = {"type": "integer" if is_integer else "number", "multipleOf": divisor}
    for bound, keyword in ((lower, "Minimum"), (upper, "Maximum")):
        if bound and abs(bound.value) < _LARGEST_EXACT_DOUBLE:
            schema[f"exclusive{keyword}" if bound.is_exclusive else keyword.lower()] = float(bound.value)
    rule = f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"
    is_invalid, _messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    return None if is_invalid else rule


def json_grammar(schema: Schema, is_permissive: bool) -> Grammar | None:
    """Return the grammar of a whole answer in JSON, or None if no value fits."""
    compiler = Compiler(schema, Notation(), is_permissive)
    values = compiler.values(schema.root)
    if not (values.strings or values.scalars or values.rules):
        return None
    return compiler.finish(str(compiler.value(schema.root)))
