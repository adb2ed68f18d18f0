"""Checks a value against a normalized schema with the `jsonschema` package, in bounded time.

Schemas come from clients, and are checked in the thread that runs every request. So a pattern has a time limit, the
references that are followed are counted, and no reference leaves the schema.
"""

import re
import time
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from syclama.grammar.normalize import JsonSchema, SchemaError
from syclama.grammar.patterns import FORMATS

_SECONDS_FOR_PATTERNS = 1.0
_MAX_REFERENCES = 50_000
_MAX_KEYWORDS_NAMED = 6
_TOO_COSTLY = "checking a value against it takes too long"


class Violation(NamedTuple):
    """How a value breaks a schema. `detail` may quote both, while `keywords` only names the failed keywords."""

    keywords: list[str]
    detail: str


def _keys(value: Any) -> set[str]:
    """Return the keys of every object inside `value`."""
    if isinstance(value, dict):
        return set(value).union(*map(_keys, value.values()))
    return set().union(*map(_keys, value)) if isinstance(value, list) else set()


def _causes(error: ValidationError) -> Iterator[ValidationError]:
    yield error
    for cause in error.context or ():
        yield from _causes(cause)


class Validator:
    """Checks values against the parts of one schema. All of its checks together share one allowance of work."""

    def __init__(self, definitions: dict[str, JsonSchema], has_pattern_properties: bool) -> None:
        self._definitions = definitions
        self._has_pattern_properties = has_pattern_properties
        self._seconds_left = _SECONDS_FOR_PATTERNS
        self._references_left = _MAX_REFERENCES
        keywords = {"$ref": self._ref, "pattern": self._pattern, "format": self._format, "multipleOf": _multiple_of}
        self._class = validators.extend(Draft202012Validator, keywords)

    def matches(self, pattern: str, text: str) -> bool:
        began = time.process_time()
        try:
            return regex.search(pattern, text, timeout=max(self._seconds_left, 1e-6)) is not None
        except TimeoutError:
            raise SchemaError(_TOO_COSTLY) from None
        finally:
            self._seconds_left -= time.process_time() - began

    def violation(self, schemas: Sequence[JsonSchema], value: Any) -> Violation | None:
        """Return how `value` breaks one of `schemas`, or None if it fits them all."""
        document = {"allOf": list(schemas) or [True], "$defs": self._definitions}
        try:
            if self._has_pattern_properties:
                document = self._with_listed_keys(document, _keys(value))
            error = next(self._class(document, registry=Registry()).iter_errors(value), None)
        except RecursionError:
            raise SchemaError(_TOO_COSTLY) from None
        if error is None:
            return None
        keywords = dict.fromkeys(str(cause.validator or "false") for cause in _causes(error))
        return Violation(list(keywords)[:_MAX_KEYWORDS_NAMED], f"at {error.json_path}, {error.message}"[:300])

    def _with_listed_keys(self, part: Any, keys: set[str]) -> Any:
        """Replace each key pattern by a list of the keys that it matches, since `jsonschema` gives it no time limit."""
        if isinstance(part, list):
            return [self._with_listed_keys(item, keys) for item in part]
        if not isinstance(part, dict):
            return part
        copy = {}
        for keyword, value in part.items():
            if keyword in ("const", "enum", "dependentRequired"):
                copy[keyword] = value
            elif keyword in ("properties", "patternProperties", "dependentSchemas", "$defs"):
                copy[keyword] = {name: self._with_listed_keys(item, keys) for name, item in value.items()}
            else:
                copy[keyword] = self._with_listed_keys(value, keys)
        listed = {}
        for number, (pattern, schema) in enumerate(copy.get("patternProperties", {}).items()):
            matching = "|".join(rf"^{re.escape(key)}\Z" for key in keys if self.matches(pattern, key))
            # The comment keeps two patterns apart that match the same keys.
            listed[f"(?#{number}){matching or '(?!)'}"] = schema
        return copy | {"patternProperties": listed} if listed else copy

    def _ref(self, validator: Any, reference: str, value: Any, schema: Any) -> Iterator[ValidationError]:
        self._references_left -= 1
        if self._references_left < 0:
            raise SchemaError(_TOO_COSTLY)
        yield from Draft202012Validator.VALIDATORS["$ref"](validator, reference, value, schema)

    def _pattern(self, validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
        if isinstance(value, str) and not self.matches(pattern, value):
            yield ValidationError(f"{value!r} does not match the pattern")

    def _format(self, validator: Any, name: str, value: Any, schema: Any) -> Iterator[ValidationError]:
        if isinstance(value, str) and not self.matches(FORMATS[name], value):
            yield ValidationError(f"{value!r} is no {name}")


def _multiple_of(validator: Any, divisor: float, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Divide the numbers as they were written: in binary, 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
        yield ValidationError(f"{value!r} is not a multiple of {divisor}")
