"""Parses and validates a request's JSON body, in any protocol.

No field is dropped silently. Each one is either read, or known not to change the answer, or gets a 400 that names it.
"""

import codecs
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from syclama.server.errors import HttpError

MAX_CHOICES = 16
MAX_MESSAGES = 10_000
MAX_TOOLS = 512
_MAX_FIELDS = 256
# Parsing holds the GIL, so a body that would take long is refused after counting its brackets and commas.
_MAX_CONTAINERS = 300_000
_MAX_ITEMS = 1_200_000

Item = TypeVar("Item")
# Validation of such a list stops at its first bad item.
ListOf = Annotated[list[Item], Field(fail_fast=True)]
Token = Annotated[int, Field(ge=0, lt=1 << 31)]
Stop = Annotated[str, Field(max_length=256)]
StopList = Annotated[ListOf[Stop], Field(max_length=32)]
Stops = Stop | StopList
Name = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
Json = dict[str, Any]

_HIGH_SURROGATE = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW_SURROGATE = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(
    rb"%b(?!%b)|%b(?<!%b.{6})" % (_HIGH_SURROGATE, _LOW_SURROGATE, _LOW_SURROGATE, _HIGH_SURROGATE)
)
_UNESCAPED_SURROGATE = re.compile(rb"\xed[\xa0-\xbf][\x80-\xbf]")
# In the location of an error, pydantic puts the name of a union's member among the names of fields.
_UNION_MEMBER = re.compile(r"str|int|float|bool|[A-Z]\w*|.*[\[-].*")


def name_set(listed: str) -> frozenset[str]:
    """Return the names in a text that separates them with spaces."""
    return frozenset(listed.split())


class Body(BaseModel):
    """The base of every JSON object in a request. A null counts as missing, and 40.0 as a whole number."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    # These fields are not read, and would not change the answer.
    IGNORED_FIELDS: ClassVar[frozenset[str]] = frozenset()
    # These fields are not read either, so they are accepted only with the listed values, which match what we do.
    SUPPORTED_VALUES: ClassVar[Mapping[str, Sequence[Any]]] = {}
    # Nobody can tell what an unknown field would have changed, so as a rule it is refused.
    ACCEPTS_UNKNOWN: ClassVar[bool] = False
    # A request's body that may hold images may be larger than others.
    TAKES_IMAGES: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_whole_floats(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MAX_FIELDS:
            raise ValueError(f"it has more than {_MAX_FIELDS} fields")
        return {key: _whole_as_int(value) for key, value in given.items() if value is not None}

    def unsupported(self) -> Iterator[str]:
        """Yield this object's fields that ask for something which we do not do."""
        for name, value in (self.model_extra or {}).items():
            if name in self.SUPPORTED_VALUES and value not in self.SUPPORTED_VALUES[name]:
                yield name

    def unknown(self) -> Iterator[str]:
        """Yield this object's fields that we know nothing of, unless they are empty."""
        for name, value in (self.model_extra or {}).items():
            is_known = name in self.IGNORED_FIELDS or name in self.SUPPORTED_VALUES
            if not is_known and not self.ACCEPTS_UNKNOWN and value not in ("", [], {}):
                yield name

    def objects(self, path: str = "") -> Iterator[tuple[str, "Body"]]:
        """Yield this object and each one inside it, with the path that leads to its fields."""
        yield path, self
        for name, value in vars(self).items():
            if isinstance(value, Body):
                yield from value.objects(f"{path}{name}.")
            # A list of tokens can be very long, and holds no objects.
            elif isinstance(value, list) and value and not isinstance(value[0], int):
                for index, part in enumerate(value):
                    if isinstance(part, Body):
                        yield from part.objects(f"{path}{name}.{index}.")

    def hosted_tools(self) -> list[str]:
        """Return the types of the offered tools that only their vendor's server could run."""
        return []

    def image_texts(self) -> Sequence[str]:
        """Return the URL or base64 text of each image that is in this object's own fields."""
        return ()


class LenientBody(Body):
    """An object that may have unknown fields. Clients send a conversation back with notes of their own in it."""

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


def _field_path(problem: ErrorDetails) -> list[str]:
    return [str(step) for step in problem["loc"] if not _UNION_MEMBER.fullmatch(str(step))]


def _specificity(problem: ErrorDetails) -> tuple[int, bool]:
    """Rank a validation error. Where a field has several forms, that of the form that matched furthest says most."""
    has_right_type = not problem["type"].endswith("_type")
    return len(_field_path(problem)), has_right_type


BodyType = TypeVar("BodyType", bound=Body)


def parse(body_type: type[BodyType], body: bytes) -> BodyType:
    """Validate a JSON body, or raise a 400 that names the first bad field."""
    if body.count(b"[") + body.count(b"{") > _MAX_CONTAINERS or body.count(b",") > _MAX_ITEMS:
        raise HttpError(400, f"the body has more than {_MAX_CONTAINERS:,} brackets or {_MAX_ITEMS:,} commas")
    try:
        return body_type.model_validate_json(_without_lone_surrogates(body.removeprefix(codecs.BOM_UTF8)))
    except ValidationError as error:
        problem = max(error.errors(include_url=False, include_input=False)[:8], key=_specificity)
        location = ".".join(_field_path(problem))[:200]
        reason = problem["msg"].removeprefix("Value error, ")
        raise HttpError(400, f"{location or 'the body'}: {reason}", location or None) from None


def check_fields(objects: Sequence[tuple[str, Body]], tolerates_unknown: bool) -> list[str]:
    """Refuse the fields of a body's `objects` that we cannot honour. Return the unknown ones, if tolerated."""
    refused = []
    unknown = []
    for path, part in objects:
        refused += [path + name[:80] for name in part.unsupported()]
        unknown += [path + name[:80] for name in part.unknown()]
    if not tolerates_unknown:
        refused += unknown
    if refused:
        pronoun = "them" if len(refused) > 1 else "it"
        message = f"this server cannot honour {', '.join(refused[:8])}; leave {pronoun} out"
        raise HttpError(400, message, refused[0], "unsupported_parameter")
    return unknown
