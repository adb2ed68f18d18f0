"""Reading a request's body, in any protocol. A field is read, is known to be harmless, or gets a 400 that names it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from syclama.server.errors import HttpError

MAX_CHOICES = 16
MAX_MESSAGES = 10_000
MAX_TOOLS = 512
_MOST_FIELDS = 256
# Parsing holds Python's lock, so what would take long is refused by counting.
_MOST_CONTAINERS = 300_000
_MOST_ITEMS = 1_200_000

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]
Token = Annotated[int, Field(ge=0, lt=1 << 31)]
Stop = Annotated[str, Field(max_length=256)]
StopList = Annotated[Many[Stop], Field(max_length=32)]
Stops = Stop | StopList
Name = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
Json = dict[str, Any]

_HIGH_SURROGATE = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW_SURROGATE = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(
    rb"%b(?!%b)|%b(?<!%b.{6})" % (_HIGH_SURROGATE, _LOW_SURROGATE, _LOW_SURROGATE, _HIGH_SURROGATE)
)
_UNESCAPED_SURROGATE = re.compile(rb"\xed[\xa0-\xbf][\x80-\xbf]")
# In the place of an error, pydantic puts the name of a union's member among the names of fields.
_UNION_MEMBER = re.compile(r"str|int|float|bool|[A-Z]\w*|.*[\[-].*")


def names(listed: str) -> frozenset[str]:
    return frozenset(listed.split())


class Body(BaseModel):
    """An object in a request. A null counts as missing, and 40.0 as a whole number."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    # These fields are not read, and would not change the answer.
    HARMLESS: ClassVar[frozenset[str]] = frozenset()
    # These fields ask for what we cannot do, except at the listed values.
    ONLY_AT: ClassVar[Mapping[str, Sequence[Any]]] = {}
    # Nobody can tell what an unknown field would have changed, so as a rule it is refused.
    ACCEPTS_UNKNOWN: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _normalized(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MOST_FIELDS:
            raise ValueError(f"it has more than {_MOST_FIELDS} fields")
        return {key: _whole_as_int(value) for key, value in given.items() if value is not None}

    def unsupported(self) -> Iterator[str]:
        """Yields this object's fields that ask for something which we do not do."""
        for name, value in (self.model_extra or {}).items():
            if name in self.ONLY_AT and value not in self.ONLY_AT[name]:
                yield name

    def unknown(self) -> Iterator[str]:
        """Yields this object's fields that we know nothing of, unless they are empty."""
        for name, value in (self.model_extra or {}).items():
            is_known = name in self.HARMLESS or name in self.ONLY_AT
            if not is_known and not self.ACCEPTS_UNKNOWN and value not in ("", [], {}):
                yield name

    def objects(self, path: str = "") -> Iterator[tuple[str, "Body"]]:
        """Yields this object and each one inside it, with the path that leads to its fields."""
        yield path, self
        for name, value in vars(self).items():
            if isinstance(value, Body):
                yield from value.objects(f"{path}{name}.")
            elif isinstance(value, list) and value and not isinstance(value[0], int):
                for index, part in enumerate(value):
                    if isinstance(part, Body):
                        yield from part.objects(f"{path}{name}.{index}.")

    def hosted_tools(self) -> list[str]:
        """Returns the types of the offered tools that only their vendor's server could run."""
        return []


class Record(Body):
    """A part of a conversation. Clients send these back with notes of their own and of other servers in them."""

    ACCEPTS_UNKNOWN = True


def _whole_as_int(value: Any) -> Any:
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 1 << 64
    return int(value) if is_whole else value


def _without_lone_surrogates(body: bytes) -> bytes:
    """A client that cuts a text in the middle of an emoji sends half of it, which becomes U+FFFD."""
    if b"\\ud" in body or b"\\uD" in body:
        # Once backslashes are spelled by their number, each one that is left starts an escape.
        body = _LONE_SURROGATE.sub(rb"\\ufffd", body.replace(b"\\\\", b"\\u005c"))
    return _UNESCAPED_SURROGATE.sub("\ufffd".encode(), body)


def _place(fault: ErrorDetails) -> list[str]:
    return [str(step) for step in fault["loc"] if not _UNION_MEMBER.fullmatch(str(step))]


def _progress(fault: ErrorDetails) -> tuple[int, bool]:
    """Where a field has several forms, the fault of the form that matched furthest says most."""
    has_right_type = not fault["type"].endswith("_type")
    return len(_place(fault)), has_right_type


Kind = TypeVar("Kind", bound=Body)


def parse(kind: type[Kind], body: bytes) -> Kind:
    if body.count(b"[") + body.count(b"{") > _MOST_CONTAINERS or body.count(b",") > _MOST_ITEMS:
        raise HttpError(400, f"the body has more than {_MOST_CONTAINERS:,} brackets or {_MOST_ITEMS:,} commas")
    try:
        return kind.model_validate_json(_without_lone_surrogates(body.removeprefix(b"\xef\xbb\xbf")))
    except ValidationError as error:
        fault = max(error.errors(include_url=False, include_input=False)[:8], key=_progress)
        place = ".".join(_place(fault))[:200]
        reason = fault["msg"].removeprefix("Value error, ")
        raise HttpError(400, f"{place or 'the body'}: {reason}", place or None) from None


def check_fields(body: Body, tolerates_unknown: bool) -> list[str]:
    """Refuses the fields that we cannot honour. Returns the unknown ones, if those are tolerated."""
    refused = []
    unknown = []
    for path, part in body.objects():
        refused += [path + name[:80] for name in part.unsupported()]
        unknown += [path + name[:80] for name in part.unknown()]
    if not tolerates_unknown:
        refused += unknown
    if refused:
        message = f"this server cannot honour {', '.join(refused[:8])}; leave {'them' if refused[1:] else 'it'} out"
        raise HttpError(400, message, refused[0], "unsupported_parameter")
    return unknown
