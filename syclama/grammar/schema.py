"""Splits a JSON schema into plain alternatives, which a grammar can follow one by one.

The alternatives together allow every valid value. Where a keyword has no such form, as `not` mostly has none, they
allow more, and the finished answer is validated against the schema itself.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any

from syclama.grammar.normalize import DEFINITIONS, TYPES, JsonSchema, normalize
from syclama.grammar.numbers import Bound
from syclama.grammar.patterns import FORMATS
from syclama.grammar.strings import Strings

if TYPE_CHECKING:
    from syclama.grammar.validation import Validator, Violation

AllOf = Sequence[JsonSchema]  # A value must fit each of these.

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
# Choices inside choices multiply, so past these limits a further `anyOf` is only validated afterwards.
_MAX_COMBINATIONS = 256
_MAX_STEPS = 200_000


def type_of(value: Any) -> str:
    return "null" if value is None else _TYPE_NAMES[type(value)]


@dataclass(frozen=True)
class Alternative:
    """One way to fit a schema: a value that fits all of `parts`, whose `anyOf`, `allOf` and `$ref` are resolved."""

    parts: tuple[dict[str, Any], ...] = ()

    def values_of(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def at_least(self, keyword: str) -> int:
        return max(self.values_of(keyword), default=0)

    def at_most(self, keyword: str) -> int | None:
        return min(self.values_of(keyword), default=None)

    @cached_property
    def types(self) -> set[str]:
        types = set(TYPES)
        for named in self.values_of("type"):
            types &= {*named, "integer"} if "number" in named else set(named)
        return types

    @cached_property
    def choices(self) -> list[Any] | None:
        """These are the values of an `enum` or a `const`. Other keywords may still rule some out."""
        lists = [*([value] for value in self.values_of("const")), *self.values_of("enum")]
        return min(lists, key=len, default=None)

    @property
    def bounds(self) -> tuple[Bound | None, Bound | None]:
        """These are the tightest lower and upper bound of a number."""

        def named(keyword: str) -> list[Bound]:
            return [Bound(Decimal(str(value)), keyword.startswith("exclusive")) for value in self.values_of(keyword)]

        lower = max(named("minimum") + named("exclusiveMinimum"), default=None)
        uppers = named("maximum") + named("exclusiveMaximum")
        return lower, min(uppers, key=lambda bound: (bound.value, not bound.is_exclusive), default=None)

    @property
    def strings(self) -> Strings:
        patterns = [*self.values_of("pattern"), *(FORMATS[name] for name in self.values_of("format"))]
        return Strings(None, tuple(patterns), self.at_least("minLength"), self.at_most("maxLength"))

    @property
    def required(self) -> list[str]:
        return list(dict.fromkeys(key for keys in self.values_of("required") for key in keys))

    @property
    def named_keys(self) -> list[str]:
        """These are all the keys that it mentions, with the required ones first."""
        declared = [key for properties in self.values_of("properties") for key in properties]
        dependent = [key for needs in self.values_of("dependentRequired") for keys in needs.values() for key in keys]
        required = set(self.required)
        return sorted(dict.fromkeys([*declared, *self.required, *dependent]), key=lambda key: key not in required)

    def item(self, index: int | None) -> AllOf:
        """Return the schemas of an array's item. None stands for any item past the `prefixItems`."""
        schemas = []
        for part in self.parts:
            prefix = part.get("prefixItems", ())
            schemas.append(prefix[index] if index is not None and index < len(prefix) else part.get("items", True))
        return schemas


class Schema:
    """A client's JSON schema. A malformed keyword is an error if `is_strict`, and otherwise constrains nothing."""

    def __init__(self, given: Any, is_strict: bool = True) -> None:
        document = normalize(given, is_strict)
        self.root: AllOf = document["allOf"]
        self._definitions: dict[str, JsonSchema] = document["$defs"]
        self._text = json.dumps(document)
        self._alternatives: dict[str, list[Alternative]] = {}
        self._n_steps = 0

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and str(other) == self._text

    def __str__(self) -> str:
        return self._text

    def _new_validator(self) -> "Validator":
        # jsonschema is slow to import, and most runs have no schema.
        from syclama.grammar.validation import Validator

        return Validator(self._definitions, '"patternProperties"' in self._text)

    @cached_property
    def _validator(self) -> "Validator":
        """It checks the schema's own constants and keys, all within one allowance of work."""
        return self._new_validator()

    def violation(self, value: Any, schemas: AllOf | None = None) -> "Violation | None":
        """Return how `value` breaks the whole schema, or these parts of it. None means that it fits."""
        return self._new_validator().violation(self.root if schemas is None else schemas, value)

    def alternatives(self, schemas: AllOf) -> list[Alternative]:
        """Return the ways to fit all of `schemas`. If there are none, no value fits."""
        key = json.dumps(schemas)
        if key not in self._alternatives:
            found = [Alternative()]
            for schema in schemas:
                found = self._intersect(found, schema, frozenset())
            self._alternatives[key] = [each for each in found if each.types and self.choices(each) != []]
        return self._alternatives[key]

    def choices(self, alternative: Alternative) -> list[Any] | None:
        """Return the constants that fit an alternative, or None if it is not limited to constants."""
        if alternative.choices is None:
            return None
        keywords = [keyword for part in alternative.parts for keyword in part if keyword != "type"]
        # If only types stand beside the `enum` or `const`, and its values have them, there is nothing to validate.
        if len(keywords) == 1 and all(type_of(value) in alternative.types for value in alternative.choices):
            return alternative.choices
        return [value for value in alternative.choices if not self._validator.violation(alternative.parts, value)]

    def property_of(self, alternative: Alternative, key: str) -> AllOf:
        """Return the schemas of the value that an object has under `key`."""
        key_schemas = alternative.values_of("propertyNames")
        if key_schemas and self._validator.violation(key_schemas, key):
            return [False]
        schemas = []
        for part in alternative.parts:
            direct = [part["properties"][key]] if key in part.get("properties", ()) else []
            for pattern, schema in part.get("patternProperties", {}).items():
                if self._validator.matches(pattern, key):
                    direct.append(schema)
            schemas += direct or [part.get("additionalProperties", True)]
        return schemas

    def other_properties(self, alternative: Alternative) -> Iterator[tuple[Strings, AllOf]]:
        """Yield each set of keys that an object may have beside its named ones, with their values' schemas."""
        named = tuple(alternative.named_keys)
        patterns = tuple(dict.fromkeys(key for each in alternative.values_of("patternProperties") for key in each))
        for names in self.alternatives(alternative.values_of("propertyNames")):
            keys = replace(names.strings, excluded=named)
            if (choices := self.choices(names)) is not None:
                for key in choices:
                    if isinstance(key, str) and key not in named:
                        yield Strings(choices=(key,)), self.property_of(alternative, key)
                continue
            for pattern in patterns:
                schemas = []
                for part in alternative.parts:
                    direct = part.get("patternProperties")
                    schemas.append(direct.get(pattern, True) if direct else part.get("additionalProperties", True))
                yield replace(keys, patterns=(*keys.patterns, pattern)), schemas
            yield replace(keys, excluded_patterns=patterns), alternative.values_of("additionalProperties")

    def _definition(self, reference: str) -> JsonSchema:
        return self._definitions[reference.removeprefix(DEFINITIONS)]

    def _intersect(self, found: list[Alternative], schema: JsonSchema, followed: frozenset[str]) -> list[Alternative]:
        """Return the ways to fit one of `found` and `schema` too. The references in `followed` led here."""
        self._n_steps += len(found) + 1
        if isinstance(schema, bool) or self._n_steps > _MAX_STEPS:
            return [] if schema is False else found
        direct = {keyword: value for keyword, value in schema.items() if keyword not in ("$ref", "allOf", "anyOf")}
        parts = [part for part in (direct, *self._implied(schema)) if part]
        found = [Alternative((*each.parts, *parts)) for each in found]
        reference = schema.get("$ref")
        if reference and reference not in followed:
            found = self._intersect(found, self._definition(reference), followed | {reference})
        for part in schema.get("allOf", ()):
            found = self._intersect(found, part, followed)
        for options in _choices_in(schema):
            if len(found) == 1 or len(found) * len(options) <= _MAX_COMBINATIONS:
                found = [each for option in options for each in self._intersect(found, option, followed)]
        return [each for each in found if each.types]

    def _implied(self, schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield plain keywords that follow from `not` and `unevaluatedProperties`.

        The latter becomes `additionalProperties`, beside every key that some subschema may evaluate. If a subschema
        may evaluate any key at all, nothing follows.
        """
        if key := _sole_required_key(schema.get("not")):
            yield {"properties": {key: False}}
        if "unevaluatedProperties" not in schema:
            return
        parts = list(self._applied_in_place(schema))
        if any("additionalProperties" in part for part in parts):
            return
        if any("unevaluatedProperties" in part for part in parts[1:]):
            return
        evaluated = {
            keyword: {key: True for part in parts for key in part.get(keyword, ())}
            for keyword in ("properties", "patternProperties")
        }
        yield evaluated | {"additionalProperties": schema["unevaluatedProperties"]}

    def _applied_in_place(self, schema: JsonSchema) -> Iterator[dict[str, Any]]:
        """Yield `schema`, and then every schema that may apply to the same value through it."""
        pending = [schema]
        seen = set()
        while pending:
            part = pending.pop()
            if isinstance(part, bool) or id(part) in seen:
                continue
            seen.add(id(part))
            self._n_steps += 1
            yield part
            pending += [*part.get("allOf", ()), *part.get("anyOf", ()), *part.get("oneOf", ())]
            pending += [part[keyword] for keyword in ("if", "then", "else") if keyword in part]
            pending += part.get("dependentSchemas", {}).values()
            if "$ref" in part:
                pending.append(self._definition(part["$ref"]))


def _sole_required_key(schema: JsonSchema | None) -> str | None:
    """Return the key, if all that a schema says is that this one must be there."""
    if isinstance(schema, dict) and schema.keys() == {"required"} and len(schema["required"]) == 1:
        return schema["required"][0]
    return None


def _choices_in(schema: dict[str, Any]) -> Iterator[list[JsonSchema]]:
    """Yield each list of schemas of which a value must fit one."""
    if "anyOf" in schema:
        yield schema["anyOf"]
    if "oneOf" in schema:
        keys = [_sole_required_key(option) for option in schema["oneOf"]]
        exclusive = set(filter(None, keys[:_MAX_COMBINATIONS]))
        options = []
        for option, key in zip(schema["oneOf"], keys, strict=True):
            # Where an option only requires a key, a value that fits another option must not have that key.
            forbidden = dict.fromkeys(sorted(exclusive - {key}), False)
            options.append({"allOf": [option], "properties": forbidden} if exclusive else option)
        yield options
    if "if" in schema:
        # The second option lacks the negation of `if`, so it allows more than the schema does.
        yield [{"allOf": [schema["if"], schema.get("then", True)]}, {"allOf": [schema.get("else", True)]}]
