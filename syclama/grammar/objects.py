"""Builds the grammar rules for a JSON object whose keys may come in any order.

llguidance lets a rule have a 64-bit parameter, and a production a condition on it. Here the parameter remembers which
keys have come, so that none comes twice and the object cannot close without the required ones. `name::_` defines
such a rule, `name::0x0` starts it at 0, `%if` gives a condition, and `[a:b]` is a range of the parameter's bits.
"Steps" are a series of terminals and rules.

An `Alternative` is one way to fit a schema, and `AllOf` is a list of schemas that a value must all fit. A permissive
grammar also allows what is valid but should be the model's own idea, such as keys that the schema does not name.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from syclama.grammar.lark import PARAMETER_BITS, Definitions
from syclama.grammar.schema import AllOf, Alternative, Schema
from syclama.grammar.strings import Strings

# A model that never sees the schema cannot guess a required key, and would go on inventing others without end.
_MAX_UNNAMED_BEFORE_REQUIRED = 7
# Higher counts of keys, and further pairs of `dependentRequired`, are left to the validation of the answer.
_MAX_COUNTED = 1 << 12
_MAX_DEPENDENCIES = 8


class ObjectSyntax(ABC):
    """How an object is written. The three marks are terminals, and the opening and the separator may be empty."""

    opening: str
    separator: str
    closing: str

    @abstractmethod
    def member(self, keys: Strings, schemas: AllOf) -> str | None:
        """Return the steps for one of `keys` with its value, or None if no value fits `schemas`."""

    def first_member(self, keys: Strings, schemas: AllOf) -> str | None:
        return self.member(keys, schemas)

    def value_continuation(self, may_close: bool) -> str | None:
        """Return a terminal with which a value goes on after it has seemed to end, if this syntax has one."""
        return None


class _Member(NamedTuple):
    """A key, or a set of keys, with the schemas of its value and its effect on the rule's parameter."""

    keys: Strings
    schemas: AllOf
    conditions: list[str]  # The member may come only if all of them hold.
    change: str  # It is applied to the parameter afterwards. llguidance takes only one.


class _ParameterBits:
    """Hands out the bits of a rule's parameter."""

    def __init__(self) -> None:
        self.n_used = 0

    def counter(self, maximum: int) -> str:
        """Return a range of bits that can count to `maximum`."""
        start = self.n_used
        self.n_used += max(maximum.bit_length(), 1)
        return f"[{start}:{self.n_used}]"


def _joined(operator: str, conditions: Sequence[str]) -> str:
    """llguidance's operators take two conditions, and its parser limits their nesting."""
    if len(conditions) == 1:
        return conditions[0]
    half = len(conditions) // 2
    return f"{operator}({_joined(operator, conditions[:half])}, {_joined(operator, conditions[half:])})"


def _all(conditions: Sequence[str]) -> str:
    return _joined("and", conditions) if conditions else "true"


def _sum_reaches(total: int, counter: str, bits: range) -> str:
    """Return the condition that a counter and the number of set `bits` add up to `total` or more."""
    ways = [f"ge({counter}, {total})"]
    for n_set in range(1, min(total, len(bits)) + 1):
        ways.append(f"and(bit_count_ge([{bits.start}:{bits.stop}], {n_set}), ge({counter}, {total - n_set}))")
    return _joined("or", ways)


def _invites_other_keys(alternative: Alternative) -> bool:
    """Return whether the schema asks for keys that it does not name, and does not merely fail to forbid them."""
    inviting = ("additionalProperties", "patternProperties", "propertyNames", "minProperties")
    return not alternative.values_of("properties") or any(map(alternative.values_of, inviting))


def _members(schema: Schema, alternative: Alternative, is_permissive: bool) -> tuple[list[_Member], list[str]] | None:
    """Return the members that an object may have, and the conditions on which it may close."""
    required = alternative.required
    named = {key: schema.property_of(alternative, key) for key in alternative.named_keys}
    named = {key: schemas for key, schemas in named.items() if schema.alternatives(schemas)}
    maximum = alternative.at_most("maxProperties")
    if not named.keys() >= set(required) or (maximum is not None and maximum < len(required)):
        return None

    min_optional = min(alternative.at_least("minProperties") - len(required), _MAX_COUNTED)
    max_optional = maximum - len(required) if maximum is not None and maximum < _MAX_COUNTED else None

    # Each named key has a bit while they last, the required ones first. The other keys are only counted.
    parameter = _ParameterBits()
    n_other = parameter.counter(max(_MAX_UNNAMED_BEFORE_REQUIRED, min_optional, max_optional or 0))
    n_counted = parameter.counter(len(required))
    first_bit = parameter.n_used
    bits = dict(zip(named, range(first_bit, PARAMETER_BITS), strict=False))
    # The required keys that got no bit share a counter, so the default grammar takes them in a fixed order.
    required_without_bit = [key for key in named if key in required and key not in bits]
    counted = {key: index for index, key in enumerate(required_without_bit)}
    optional_bits = range(first_bit + len(required) - len(counted), first_bit + len(bits))
    has_required = [f"eq({n_counted}, {len(counted)})"]
    if optional_bits.start > first_bit:
        has_required.append(f"is_ones([{first_bit}:{optional_bits.start}])")
    has_enough = [_sum_reaches(min_optional, n_other, optional_bits)] if min_optional > 0 else []
    has_room = [] if max_optional is None else [f"not({_sum_reaches(max_optional, n_other, optional_bits)})"]

    members = []
    for key, schemas in named.items():
        conditions = [] if key in required else list(has_room)
        if key in bits:
            conditions.append(f"bit_clear({bits[key]})")
            change = f"set_bit({bits[key]})"
        elif key in counted:
            in_any_order = f"lt({n_counted}, {len(counted)})"
            conditions.append(in_any_order if is_permissive else f"eq({n_counted}, {counted[key]})")
            change = f"incr({n_counted})"
        else:
            change = f"incr({n_other})"
        members.append(_Member(Strings(choices=(key,)), schemas, conditions, change))
    if is_permissive or _invites_other_keys(alternative):
        may_come = _all(has_required)
        if is_permissive:
            may_come = f"or({may_come}, lt({n_other}, {_MAX_UNNAMED_BEFORE_REQUIRED}))"
        for keys, schemas in schema.other_properties(alternative):
            members.append(_Member(keys, schemas, [*has_room, may_come], f"incr({n_other})"))

    dependencies = [
        f"or(bit_clear({bits[key]}), bit_set({bits[needed]}))"
        for needs in alternative.values_of("dependentRequired")
        for key, needed_keys in needs.items()
        for needed in needed_keys
        if key in bits and needed in bits
    ]
    return members, [*has_enough, *has_required, *dependencies[:_MAX_DEPENDENCIES]]


def object_rule(
    schema: Schema, alternative: Alternative, syntax: ObjectSyntax, definitions: Definitions, is_permissive: bool
) -> str | None:
    """Return the steps of an object that fits `alternative`, or None if none can."""
    found = _members(schema, alternative, is_permissive)
    if found is None:
        return None
    members, closing_conditions = found
    may_close = _all(closing_conditions)
    first = definitions.new_rule()
    rest = definitions.new_rule()
    first_productions = [f"{syntax.closing} %if {may_close}"]
    later_productions = list(first_productions)
    for member in members:
        steps = syntax.member(member.keys, member.schemas)
        if steps is None:
            continue
        ending = f"{rest}::{member.change} %if {_all(member.conditions)}"
        first_productions.append(f"{syntax.first_member(member.keys, member.schemas)} {ending}")
        later_productions.append(f"{syntax.separator} {steps} {ending}")
    for closes, condition in ((True, may_close), (False, f"not({may_close})")):
        if continuation := syntax.value_continuation(closes):
            later_productions.append(f"{continuation} {rest}::_ %if {condition}")
    definitions.define(f"{first}::_", first_productions)
    definitions.define(f"{rest}::_", later_productions)
    return f"{syntax.opening} {first}::0x0"
