"""Turns a request's wish for more or less reasoning into the chat template's variables and a budget of tokens."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class ReasoningControls(NamedTuple):
    """What a `ChatRequest` needs in order to reason as it was asked to."""

    template_variables: dict[str, Any]
    budget: int | None  # It is None if the engine's default holds.


def thinks_at(effort: str | None) -> bool | None:
    """OpenAI's effort "none" turns reasoning off, and any other turns it on."""
    return effort.lower() != "none" if effort else None


def reasoning_controls(
    effort: str | None, thinks: bool | None, budget: int | None, template_variables: Mapping[str, Any]
) -> ReasoningControls:
    """The request's own `template_variables` overrule those that come from `effort` and `thinks`."""
    variables: dict[str, Any] = {}
    if effort:
        variables["reasoning_effort"] = effort.lower()
    if thinks is not None:
        variables["enable_thinking"] = thinks
    # Some templates have no switch for reasoning, and a budget of 0 turns it off there too.
    if thinks is False and not template_variables.get("enable_thinking"):
        budget = 0
    return ReasoningControls(variables | dict(template_variables), budget)
