"""JSON schemas as programs write them, brought to what a grammar can hold."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from sycl_backend import Error

MOST_PARTS, DEEPEST = 20_000, 120
_MOST_IN_CIRCLES = 400  # levels of all definitions together, if any refers back to itself
_MAPS = ("properties", "patternProperties", "$defs", "definitions")  # of schemas; the others hold one or a list
_HOLDERS = ("items", "prefixItems", "additionalProperties", "additionalItems", "anyOf", "oneOf", "allOf")
_UNHELD = "uniqueItems propertyNames contains minContains maxContains not if then else dependencies dependentRequired"
_UNHELD += " dependentSchemas unevaluatedItems unevaluatedProperties"
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# With any amount of space allowed, a small model can fill its context with it.
_SETTINGS = {"whitespace_pattern": r"[ ]?|\n[ \t]{0,20}", "lenient": True, "coerce_one_of": True}


def _target(reference: str, root: Any) -> Any:
    for step in unquote(reference).split("/")[1:] if reference.startswith("#") else [None]:
        step = step and step.replace("~1", "/").replace("~0", "~")
        if isinstance(root, list) and step and step.isdecimal() and int(step[:9]) < len(root):
            root = root[int(step)]
        else:
            root = root.get(step, {}) if isinstance(root, Mapping) else {}
    return root


def resolved(schema: Any, root: Any) -> Mapping[str, Any]:
    """With what its `$ref` names in place of that."""
    for _ in range(DEEPEST):
        if not isinstance(schema, Mapping) or not isinstance(reference := schema.get("$ref"), str):
            break
        target = _target(reference, root)
        schema = {**(target if isinstance(target, Mapping) else {}), **{k: v for k, v in schema.items() if k != "$ref"}}
    return schema if isinstance(schema, Mapping) else {}


def _survey(schema: Any) -> tuple[int, list[tuple[int, str]], int]:
    """Its depth, its references with theirs, and its number of parts."""
    pending, depth, references, count = [(1, schema)], 0, [], 0
    while pending:
        level, value = pending.pop()
        depth, count = max(depth, level), count + 1
        if isinstance(value, Mapping) and isinstance(value.get("$ref"), str):
            references.append((level, value["$ref"]))
        parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
        if count + len(pending) + len(parts) > MOST_PARTS:
            raise Error(f"the JSON schema cannot be used: it has more than {MOST_PARTS} parts")
        pending += ((level + 1, part) for part in parts)
    return depth, references, count


def check_size(schema: Any) -> None:
    """llguidance follows references by recursion, and a long chain of them would overflow its stack."""
    depths: dict[str, int | None] = {}
    too_deep = Error(f"the JSON schema cannot be used: with its references it is more than {DEEPEST} levels deep")
    n_levels, n_parts, is_circular = 0, 0, False

    def depth_of(reference: str, above: int) -> int:
        nonlocal n_levels, n_parts, is_circular
        if reference not in depths:
            depths[reference], (own, references, count) = None, _survey(_target(reference, schema))
            n_levels, n_parts = n_levels + own, n_parts + count
            if above + own > DEEPEST or n_parts > 8 * MOST_PARTS:
                raise too_deep
            depths[reference] = max([own, *(level + depth_of(other, above + level) for level, other in references)])
        is_circular |= depths[reference] is None
        return depths[reference] or 0

    if depth_of("#", 0) > DEEPEST or (is_circular and n_levels > _MOST_IN_CIRCLES):
        raise too_deep


def _rewritten(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    if isinstance(schema, list | tuple):
        return [_rewritten(part, change) for part in schema]
    if not isinstance(schema, Mapping):
        return schema
    own = change(dict(schema))
    own |= {key: _rewritten(own[key], change) for key in _HOLDERS if key in own}
    for key in (key for key in _MAPS if isinstance(own.get(key), Mapping)):
        own[key] = {name: _rewritten(part, change) for name, part in own[key].items()}
    return own


def holdable(schema: Mapping[str, Any], compiles: Callable[[str], bool]) -> tuple[dict[str, Any], list[str]]:
    """The schema without what a grammar cannot express, and the keywords of that. `compiles` judges a pattern."""
    check_size(schema)
    dropped = dict[str, None]()

    def unheld(own: dict[str, Any]) -> Iterator[str]:
        yield from (key for key in _UNHELD.split() if key in own)
        if isinstance(own.get("format"), str) and own["format"] not in _FORMATS:
            yield "format"
        if isinstance(own.get("pattern"), str) and not compiles(own["pattern"]):
            yield "pattern"
        if isinstance(patterns := own.get("patternProperties"), Mapping) and not all(map(compiles, patterns)):
            yield from ("patternProperties", "additionalProperties")

    def change(own: dict[str, Any]) -> dict[str, Any]:
        for key in list(unheld(own)):
            if own.pop(key, False) not in (False, {"type": "string"}):
                dropped[key] = None
        if own.get("nullable") is True and isinstance(own.get("type"), str):
            own["type"] = [own["type"], "null"]
        return {key: value for key, value in own.items() if key != "x-guidance"}

    return _rewritten(schema, change) | {"x-guidance": _SETTINGS}, list(dropped)


def with_definitions(part: Any, root: Mapping[str, Any]) -> dict[str, Any]:
    """A part of `root`, as a schema of its own."""
    if part is root or not isinstance(part, Mapping):
        return {**(root if part is root else {}), "x-guidance": _SETTINGS}
    if not _survey(part)[1]:
        return {**part, "x-guidance": _SETTINGS}

    def moved(own: dict[str, Any]) -> dict[str, Any]:
        own = {key: value for key, value in own.items() if key not in ("$id", "$schema", "x-guidance")}
        return own | ({"$ref": "#/$defs/all" + own["$ref"][1:]} if str(own.get("$ref"))[0:1] == "#" else {})

    return _rewritten(part, moved) | {"$defs": {"all": _rewritten(root, moved)}, "x-guidance": _SETTINGS}
