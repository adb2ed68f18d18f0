"""Generates example requests from the type annotations in the `openai` and `anthropic` client packages."""

import os
import types
import typing
from collections.abc import Iterator

import pydantic
import typing_extensions as te

_SIMPLE = {str: "x", int: 1, float: 0.5, bool: True, object: {}}
_WRAPPERS = (te.Required, te.NotRequired, te.Annotated)
_MOST_LITERALS = 8


def _members(kind):
    """Return the members of a union, or else the one type, without wrappers such as `Required`."""
    if isinstance(kind, te.TypeAliasType):
        return _members(kind.__value__)
    origin = te.get_origin(kind)
    if origin in _WRAPPERS:
        return _members(te.get_args(kind)[0])
    if origin in (typing.Union, types.UnionType):
        return [member for each in te.get_args(kind) for member in _members(each)]
    # A pydantic model is a response that the client may send back. The union also has a TypedDict of the same shape.
    is_answer = origin is None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)
    return [] if kind is type(None) or is_answer else [kind]


def _fields(kind):
    return te.get_type_hints(kind, include_extras=True)


def _is_required(hint):
    origin = te.get_origin(hint)
    return origin is te.Required or (origin is te.Annotated and _is_required(te.get_args(hint)[0]))


def variants(kind, depth) -> Iterator[tuple[str, object]]:
    """Yield labelled values: one for each member of a union, and one for each field of an object, down to `depth`.

    An object has its required fields, and at most one other. A label reads like `tools[function].strict`.
    """
    for member in _members(kind):
        origin = te.get_origin(member)
        if origin in (te.Literal, typing.Literal):
            yield from ((f"={value}", value) for value in te.get_args(member)[:_MOST_LITERALS])
        elif te.is_typeddict(member):
            yield from _objects(member, depth)
        elif origin is dict:
            yield "", {}
        elif origin is not None and origin is not typing.IO and origin is not os.PathLike:
            yield from ((label, [item]) for label, item in variants(te.get_args(member)[0], depth))
        elif member in _SIMPLE:
            yield "", _SIMPLE[member]


def _objects(kind, depth):
    """Yield a TypedDict with only its required fields, and then with each variant of each field."""
    fields = _fields(kind)
    minimal = {
        name: next(variants(hint, 0))[1] for name, hint in fields.items() if name == "type" or _is_required(hint)
    }
    tag = minimal.get("role") if minimal.get("type", "message") == "message" else minimal["type"]
    prefix = f"[{tag}]" if tag else ""
    yield prefix, minimal
    if depth > 0:
        for name, hint in fields.items():
            for label, value in variants(hint, depth - 1):
                if name not in minimal or value != minimal[name]:
                    yield f"{prefix}.{name}{label}", minimal | {name: value}


def requests(kind, depth=3) -> Iterator[tuple[str, dict]]:
    """Yield each variant of each field of a request's type, as a label and a body with that one field."""
    for name, hint in _fields(kind).items():
        for label, value in variants(hint, depth):
            yield name + label, {name: value}
