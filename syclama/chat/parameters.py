"""A tool's parameters: which may come, of what types, and the grammars that hold a model to them.

Grammars are in llguidance's Lark. Each covers one step, such as a value and what follows it, so that arguments may come
in any order.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from syclama.chat.patterns import SPACE, escaped
from syclama.schemas import resolved, with_definitions

_KINDS = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_IMPLIED = {"properties": "object", "items": "array", "pattern": "string"}
_ANY = r"(?s:.*)"
_DEEPEST = 8


def kind_of(value: Any) -> str:
    return _KINDS[type(value)]


def lark(*steps: str, rules: str = "") -> str:
    return f"start: {' '.join(steps)}\n{rules}"


def then(expression: str, overhang: str = r"[ \n]{0,2}") -> str:
    """The last part of a step. A token may reach past its end, by what any next step would allow."""
    return f"/({expression}){overhang}/"


class Parameters:
    def __init__(self, schema: Any, is_held: bool = False) -> None:
        """Unless it `is_held`, it gives types but no grammars."""
        self._root = schema if isinstance(schema, Mapping) else {}
        top = resolved(self._root, self._root)
        known, required = top.get("properties"), top.get("required")
        self.known: Mapping[str, Any] = known if isinstance(known, Mapping) else {}
        self._required = {name for name in required if isinstance(name, str)} if isinstance(required, list) else set()
        self._others = top.get("additionalProperties", not self.known and "properties" not in top)
        self.is_held = is_held
        # Such a schema can only be held as a whole.
        self.is_tangled = any(key in top for key in ("anyOf", "oneOf", "allOf", "patternProperties", "minProperties"))

    def _branches(self, schema: Any, depth: int = 0) -> Iterator[Mapping[str, Any]]:
        schema = resolved(schema, self._root)
        parts = [
            part for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list) for part in schema[key]
        ]
        if parts and depth < _DEEPEST and "type" not in schema:
            for part in parts[:16]:
                yield from self._branches(part, depth + 2)
        else:
            yield schema

    def schema_of(self, key: str) -> Any:
        branches = (branch.get("properties") for branch in self._branches(self._root))
        found = (known[key] for known in (self.known, *branches) if isinstance(known, Mapping) and key in known)
        return next(found, self._others if isinstance(self._others, Mapping) else {})

    def kinds(self, schema: Any) -> set[str]:
        """The JSON types that it allows, or none if it does not say."""
        kinds = set[str]()
        for branch in self._branches(schema):
            named, values = branch.get("type", []), _choices(branch)
            kinds |= {str(name).lower() for name in (named if isinstance(named, list) else [named])}
            kinds |= set(map(kind_of, values)) | ({"null"} if branch.get("nullable") is True else set())
            kinds |= {kind for key, kind in _IMPLIED.items() if key in branch and not named}
        return kinds | ({"integer"} if "number" in kinds else set())

    def lacks(self, given: Collection[str]) -> bool:
        return not self._required.issubset(given)

    def keys(self, given: Collection[str]) -> str | None:
        """An expression for the keys that may still come."""
        names = [escaped(name) for name in dict.fromkeys([*self.known, *sorted(self._required)]) if name not in given]
        names += [r"[\w.-]{1,64}"] * (self._others is not False or self.is_tangled)
        return f"({'|'.join(names)})" if names else None

    def as_json(self, schema: Any) -> str:
        return f"%json {json.dumps(with_definitions(schema, self._root))}"

    def whole(self) -> str:
        return self.as_json(self._root)

    def text(self, schema: Any, close: str) -> str | None:
        """A terminal for a string that is written as it is before `close`, if not every string will do."""
        options = []
        for branch in self._branches(schema):
            limits = (
                [f"/({'|'.join(map(escaped, texts))})/"]
                if (texts := [v for v in _choices(branch) if isinstance(v, str)])
                else []
            )
            if not limits and "string" not in (self.kinds(branch) or {"string"}):
                continue
            least, most = (value if type(value := branch.get(key)) is int else "" for key in ("minLength", "maxLength"))
            limits += [f"/(?s:.{{{least or 0},{most}}})/"] * bool(least or most != "")
            if isinstance(pattern := branch.get("pattern"), str):
                limits.append(f"/{_searched(pattern)}/")
            if not limits:
                return None
            options.append(f"({' & '.join(limits)})")
        return f"({' | '.join(options)}) & ~/{_ANY}{escaped(close)}{_ANY}/" if options else None

    def quoted(self, schema: Any, quote: str, rules: list[str], depth: int = 0) -> str:
        """A value whose strings stand between marks and whose keys are bare. It adds to `rules`."""
        if not rules:
            mark = json.dumps(quote)
            rules += [
                f"text[lazy]: /{_ANY}/ {mark}",
                f"string: {mark} text",
                'bare: %json {"type": ["number", "boolean", "null"]}',
            ]
            rules += [
                'any: string | bare | "[" (any ("," any)*)? "]" | "{" (pair ("," pair)*)? "}"',
                r'pair: /[\w.-]+/ ":" any',
            ]
        options = []
        for branch in self._branches(schema):
            for kind in sorted(self.kinds(branch)) if depth < _DEEPEST and len(rules) < 500 else ():
                options.append(self._quoted_kind(branch, kind, quote, rules, depth + 1))
        rules.append(f"{(name := f'r{len(rules)}')}: {' | '.join(options) or 'any'}")
        return name

    def _quoted_kind(self, schema: Mapping[str, Any], kind: str, quote: str, rules: list[str], depth: int) -> str:
        if kind == "string":
            if not (text := self.text(schema, quote)):
                return "string"
            rules.append(f"{(name := f'T{len(rules)}')}: {json.dumps(quote)} ({text}) {json.dumps(quote)}")
            return name
        if kind == "array":
            item = self.quoted(schema.get("items", {}), quote, rules, depth)
            least, most = schema.get("minItems", 0), schema.get("maxItems")
            items = f'{item} ("," {item}){{{max(least - 1, 0)},{"" if most is None else max(most - 1, 0)}}}'
            return f'"[" ({items}){"?" * (not least)} "]"' if most != 0 else '"[" "]"'
        if kind != "object":
            return self.as_json({**schema, "type": kind})
        if not (known := sorted(schema.get("properties", {}).items())):  # the template sorts them too
            return '"{" (pair ("," pair)*)? "}"'
        first, later = "", ""  # the pairs from one on: with none before them, and after a comma
        for key, own in reversed(known):
            pair = f"{json.dumps(key + ':')} {self.quoted(own, quote, rules, depth)}"
            optional, name = key not in schema.get("required", ()), f"p{len(rules)}"
            leading = f"{pair} {later}"
            if optional:
                leading = f"{leading} | {first}" if first else f"({leading})?"
            rules.append(f"{name}a: {leading}")
            rules.append(f'{name}b: ("," {pair}){"?" * optional} {later}')
            first, later = f"{name}a", f"{name}b"
        return f'"{{" {first} "}}"'


def _choices(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else schema["enum"] if isinstance(schema.get("enum"), list) else []


def _searched(pattern: str) -> str:
    """A schema's pattern may match anywhere, and a grammar's matches all."""
    inner = pattern.replace("\\/", "/").replace("/", "\\/").replace("\n", "\\n")
    before, after = _ANY * (not inner.startswith("^")), _ANY * (not inner.endswith("$"))
    return f"{before}({inner.removeprefix('^').removesuffix('$')}){after}"


LEADING_SPACE = f"/{SPACE.replace('0,', '1,')}/?"
