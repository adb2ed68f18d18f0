"""The base class of the option dataclasses, whose fields are checked whenever an instance is made."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from sycl_backend import Error

# A check takes the option's label and a value. It returns the value in its normal form, or raises `Error`.
Check = Callable[[str, Any], Any]


@dataclass(frozen=True)
class Option:
    """The declaration of one option."""

    default: Any
    label: str  # Error messages call the option by this name.
    check: Check
    flags: tuple[str, ...]
    help: str

    def checked(self, value: Any) -> Any:
        """Return `value` in its normal form. An option whose default is None also takes None."""
        if value is self.default:
            return value
        return self.check(self.label, value)


def option(default: Any, *, label: str, check: Check, flags: str, help: str) -> Any:
    """Declare a dataclass field as an option. Spaces separate its command-line `flags`."""
    declaration = Option(default, label, check, tuple(flags.split()), help)
    return field(default=default, metadata={"option": declaration})


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options. A larger group inherits from the smaller ones, and so can be passed in their place."""

    def __post_init__(self) -> None:
        for name, declaration in self.declarations().items():
            object.__setattr__(self, name, declaration.checked(getattr(self, name)))

    @classmethod
    def declarations(cls) -> dict[str, Option]:
        return {each.name: each.metadata["option"] for each in fields(cls)}

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Build the group from a caller's keyword arguments, and refuse a name that is not in it."""
        return cls().with_keywords(keywords)

    @classmethod
    def known_keywords(cls, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of `keywords` that belong to this group."""
        names = cls.declarations()
        return {name: value for name, value in keywords.items() if name in names}

    @classmethod
    def part_of(cls, options: "Options") -> Self:
        """Return this group's fields of a larger group."""
        return cls(**cls.known_keywords(vars(options)))

    def with_keywords(self, keywords: Mapping[str, Any]) -> Self:
        """Return a copy in which `keywords` replace fields, and refuse a name that is not in the group."""
        names = self.declarations()
        for name in keywords:
            if name not in names:
                similar = difflib.get_close_matches(name, names, n=1)
                hint = f"did you mean {similar[0]}?" if similar else "see docs/python.md"
                raise Error(f"there is no option {name!r}; {hint}")
        return replace(self, **keywords)
