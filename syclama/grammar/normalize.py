"""Rewrites JSON schemas, as programs write them, to draft 2020-12 with no annotations and no outside references."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from sycl_backend import Error
from syclama.grammar.patterns import FORMATS, python_pattern

JsonSchema = dict[str, Any] | bool
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
DEFINITIONS = "#/$defs/"  # Every reference of a normalized schema starts with this.

MAX_PARTS = 20_000  # A part is any JSON value inside the schema, at any level.
MAX_DEPTH = 120
# If a definition refers back to itself, the levels of all definitions together are limited instead.
_MAX_LEVELS_IN_CYCLES = 400

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_SUBSCHEMAS = (
    *("items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("not", "if", "then", "else"),
)
_COUNTS = (
    *("minLength", "maxLength", "minItems", "maxItems"),
    *("minContains", "maxContains", "minProperties", "maxProperties"),
)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


class SchemaError(Error):
    """A schema that cannot be used. Its message is the reason alone, and may quote the schema."""


def _children(value: Any) -> Collection[Any]:
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def _parts(value: Any) -> Iterator[tuple[int, Any]]:
    """Yield every value inside `value` with its level, and refuse a schema that is too large."""
    pending = [(1, value)]
    count = 0
    while pending:
        level, part = pending.pop()
        count += 1
        children = _children(part)
        if count + len(pending) + len(children) > MAX_PARTS:
            raise SchemaError(f"it has more than {MAX_PARTS} parts")
        pending += [(level + 1, child) for child in children]
        yield level, part


def _reference_of(part: Any) -> str | None:
    if not isinstance(part, Mapping):
        return None
    return next((part[keyword] for keyword in _REFERENCES if isinstance(part.get(keyword), str)), None)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


# Each of the following functions checks and normalizes the value of a keyword, or raises a ValueError.


def _number(value: Any) -> float:
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    _require(is_number and not isinstance(value, bool), "it is no number")
    return value


def _count(value: Any) -> int:
    _require(_number(value) >= 0 and value == int(value), "it is no count")
    return int(value)


def _divisor(value: Any) -> float:
    _require(_number(value) > 0, "it is not positive")
    return value


def _list(value: Any) -> list[Any]:
    _require(isinstance(value, list | tuple), "it is no list")
    return list(value)


def _mapping(value: Any) -> Mapping[str, Any]:
    _require(isinstance(value, Mapping) and all(isinstance(key, str) for key in value), "it is no object")
    return value


def _names(value: Any) -> list[str]:
    _require(all(isinstance(name, str) for name in _list(value)), "it is no list of names")
    return list(dict.fromkeys(value))


def _types(value: Any) -> list[str]:
    names = [name.lower() for name in _names([value] if isinstance(value, str) else value)]
    _require(all(name in TYPES for name in names), f"{value!r} is not one of {', '.join(TYPES)}")
    return names


def _pattern(value: Any) -> str:
    _require(isinstance(value, str), "it is no string")
    return python_pattern(value)


def _constant(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _constant(item) for key, item in _mapping(value).items()}
    if isinstance(value, list | tuple):
        return [_constant(item) for item in value]
    return value if value is None or isinstance(value, str | bool) else _number(value)


def _in_current_draft(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Rewrite the spellings of older drafts and of OpenAPI."""
    rewritten = dict(schema)
    if isinstance(rewritten.get("items"), list | tuple):
        rewritten["prefixItems"] = rewritten.pop("items")
        rewritten["items"] = rewritten.get("additionalItems", True)
    for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        # In draft 4, the exclusive keyword is a flag on the inclusive one.
        if not isinstance(rewritten.get(exclusive), bool):
            continue
        is_exclusive = rewritten.pop(exclusive)
        if is_exclusive and inclusive in rewritten:
            rewritten[exclusive] = rewritten.pop(inclusive)
    if isinstance(dependencies := rewritten.get("dependencies"), Mapping):
        rewritten["dependentRequired"] = {key: value for key, value in dependencies.items() if isinstance(value, list)}
        rewritten["dependentSchemas"] = {
            key: value for key, value in dependencies.items() if not isinstance(value, list)
        }
    return rewritten


class _Normalizer:
    """Normalizes one schema. A "target" is a part that a reference names, and becomes a numbered definition."""

    def __init__(self, root: Any, is_strict: bool) -> None:
        self._root = root
        self._is_strict = is_strict
        self._named: dict[str, Any] = {"": root}  # It holds the parts that have an `$id` or an anchor.
        for _, part in _parts(root):
            for keyword, prefix in (("$id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
                if isinstance(part, Mapping) and isinstance(name := part.get(keyword), str):
                    self._named.setdefault((prefix + name).removesuffix("#"), part)
        self._targets: list[Any] = []
        self._target_indices: dict[int, int] = {}  # It maps a target's identity to its place in `_targets`.
        self._readers: dict[str, Callable[[Any], Any]] = {
            "type": _types,
            "const": _constant,
            "enum": lambda values: _constant(_list(values)),
            "pattern": _pattern,
            "multipleOf": _divisor,
            "uniqueItems": bool,
            "required": _names,
            "dependentRequired": lambda names: {key: _names(value) for key, value in _mapping(names).items()},
            "patternProperties": lambda parts: {_pattern(key): value for key, value in self._map(parts).items()},
            **dict.fromkeys(("properties", "dependentSchemas"), self._map),
            **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), self._each),
            **dict.fromkeys(_SUBSCHEMAS, self._schema),
            **dict.fromkeys(_COUNTS, _count),
            **dict.fromkeys(_BOUNDS, _number),
        }

    def normalize(self) -> dict[str, Any]:
        self._check_depth()
        top = self._schema(self._root)
        # Reading a target may add further ones to the list.
        definitions = {str(number): self._schema(target) for number, target in enumerate(self._targets)}
        return {"allOf": [top], "$defs": definitions}

    def _target(self, reference: str) -> Any:
        """Return what a reference names inside the schema, or None. Nothing is ever fetched."""
        document, _, fragment = reference.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._named.get("#" + fragment)
        target = self._named.get(document)
        for step in unquote(fragment).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")  # These are the escapes of a JSON pointer.
            if isinstance(target, list | tuple):
                target = {str(index): item for index, item in enumerate(target)}
            target = target.get(step) if isinstance(target, Mapping) else None
        return target

    def _check_depth(self) -> None:
        """llguidance and the validator follow references by recursion, which a long chain would overflow."""
        too_deep = SchemaError(f"with its references it is more than {MAX_DEPTH} levels deep")
        depths: dict[int, int | None] = {}  # A target that is still being measured has None.
        n_levels = 0
        n_parts = 0
        has_cycle = False

        def depth_of(target: Any, above: int) -> int:
            nonlocal n_levels, n_parts, has_cycle
            if id(target) not in depths:
                depths[id(target)] = None
                parts = list(_parts(target))
                depth = max(level for level, _ in parts)
                n_levels += depth
                n_parts += len(parts)
                if above + depth > MAX_DEPTH or n_parts > 8 * MAX_PARTS:
                    raise too_deep
                for level, part in parts:
                    if (reference := _reference_of(part)) is not None:
                        depth = max(depth, level + depth_of(self._target(reference), above + level))
                depths[id(target)] = depth
            if depths[id(target)] is None:
                has_cycle = True
            return depths[id(target)] or 0

        if depth_of(self._root, 0) > MAX_DEPTH or (has_cycle and n_levels > _MAX_LEVELS_IN_CYCLES):
            raise too_deep

    def _reference(self, reference: str) -> str:
        target = self._target(reference)
        _require(target is not None, f"{reference!r} names nothing inside the schema")
        if id(target) not in self._target_indices:
            self._target_indices[id(target)] = len(self._targets)
            self._targets.append(target)
        return f"{DEFINITIONS}{self._target_indices[id(target)]}"

    def _each(self, parts: Any) -> list[JsonSchema]:
        return [self._schema(part) for part in _list(parts)]

    def _map(self, parts: Any) -> dict[str, JsonSchema]:
        return {key: self._schema(part) for key, part in _mapping(parts).items()}

    def _schema(self, schema: Any) -> JsonSchema:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, Mapping):
            if self._is_strict:
                raise SchemaError(f"a schema is an object or a boolean, and not {schema!r}")
            return True
        normalized: dict[str, Any] = {}
        for keyword, value in _in_current_draft(schema).items():
            try:
                if keyword in _REFERENCES:
                    normalized["$ref"] = self._reference(str(value))
                elif keyword == "format" and str(value) in FORMATS:
                    normalized[keyword] = value
                elif keyword in self._readers and (value is not None or keyword == "const"):
                    normalized[keyword] = self._readers[keyword](value)
            except ValueError as error:
                if self._is_strict:
                    raise SchemaError(f"{keyword}: {error}") from None
        if schema.get("nullable") is True:
            return {"anyOf": [normalized, {"type": ["null"]}]}
        return normalized


def normalize(schema: Any, is_strict: bool) -> dict[str, Any]:
    """Return an equivalent schema whose `$defs` hold all that it refers to, and whose patterns are Python's.

    A malformed keyword is an error if `is_strict`, and otherwise constrains nothing.
    """
    return _Normalizer(schema, is_strict).normalize()
