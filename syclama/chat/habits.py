"""What a template can be given, found by trying; and messages rewritten so that all of their text gets through it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

from syclama.chat.learning import DESCRIPTION, IDS, NAMES, TOOLS, Learner, Message, Render, Unlearned, calling
from syclama.chat.syntax import GENERIC_CALLS, Bracketed, ReplySyntax

# Ways of passing calls that one template or another insists on.
_WAYS = ("", "arguments as text", "reasoning always", "tools as text")
_SOUGHT = "zzsought"
_EXAMPLE = [("TOOL_NAME", {"PARAMETER": "VALUE"})]


def _said(role: str, content: str = "it") -> Message:
    return {"role": role, "content": content}


def _joined(first: str, second: str) -> str:
    return "\n\n".join(filter(None, (first, second)))


class Habits:
    def __init__(self, render: Any, source: str, ends: Sequence[str]) -> None:
        """`render` takes a template's variables."""
        self._render, self._way, self.syntax = render, "", ReplySyntax(GENERIC_CALLS, is_generic=True)
        marked = False
        for way in _WAYS:
            with suppress(Unlearned):
                learner = Learner(partial(self._rendered, way), source, ends)
                if not marked:
                    self._way, self.syntax, marked = way, learner.marks().generic(), True
                self._way, self.syntax = way, learner.syntax()
                break

    def _rendered(
        self, way: str, messages: Sequence[Message], tools: list[Any] | None, begins: bool, **variables: Any
    ) -> str:
        messages = json.loads(json.dumps(messages))  # a template may change them
        for message in messages:
            for function in (call["function"] for call in message.get("tool_calls", ()) if way == "arguments as text"):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            if way == "reasoning always" and message["role"] == "assistant":
                message.setdefault("reasoning_content", "")
        if way == "tools as text":
            variables = {"functions": json.dumps(tools or [], ensure_ascii=False), "datetime": ""} | variables
        return self._render(variables, messages=messages, tools=tools, add_generation_prompt=begins)

    def _shows(self, *messages: Message, tools: list[Any] | None = None, sought: str = _SOUGHT) -> bool:
        """Whether it renders all of `sought` that the messages hold."""
        render: Render = partial(self._rendered, self._way)
        try:
            return render(messages, tools, True).count(sought) >= max(json.dumps(messages).count(sought), 1)
        except Exception:  # a template is a program, and may fail in any way
            return False

    @cached_property
    def _shows_system(self) -> bool:
        return all(
            self._shows(_said("system", _SOUGHT), _said("user"), tools=tools)
            for tools in (None, TOOLS)[: 2 - self.syntax.is_generic]
        )

    @cached_property
    def _shows_later_systems(self) -> bool:
        system, user, answer = _said("system", _SOUGHT), _said("user"), _said("assistant")
        orders = (
            (system, system, user),
            (system, user, answer, system, user),
            (user, answer, system, user),
            (user, system),
        )
        return all(self._shows(*order) for order in orders)

    @cached_property
    def _needs_turns(self) -> bool:
        return not self._shows(*[_said("user", _SOUGHT)] * 2) and self._shows(_said("user", _SOUGHT))

    @cached_property
    def _shows_tools(self) -> bool:
        return not self.syntax.is_generic and self._shows(_said("user"), tools=TOOLS, sought=DESCRIPTION)

    @cached_property
    def _results(self) -> str:
        """Where a tool's result must go: in its own message, in the one that called, or in the user's."""
        user, result = _said("user"), _said("tool", _SOUGHT) | {"tool_call_id": IDS[0], "name": NAMES[0]}
        inside = calling({}, tool_responses=[{"name": NAMES[0], "response": _SOUGHT}])
        if self.syntax.is_generic:
            return "user"
        ways = {"inside": (user, inside), "own": (user, calling({}), result)}
        # Gemma 4's first template prints a result's own message too, but not as its model knows results.
        if self._shows(*ways["inside"], tools=TOOLS):
            marked = self._rendered(self._way, ways["inside"], TOOLS, True).partition(_SOUGHT)[0][-40:]
            return "own" if self._shows(*ways["own"], tools=TOOLS, sought=marked) else "inside"
        return "own" if self._shows(*ways["own"], tools=TOOLS) else "user"

    def render(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None,
        variables: dict[str, Any],
        add_generation_prompt: bool = True,
    ) -> str:
        messages = self._with_results(self._with_reminders([dict(message) for message in messages]))
        if tools and not self._shows_tools:
            first = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
            messages.insert(0, _said("system", _joined(first, self._description(tools))))
        tools = None if self.syntax.is_generic else tools
        return self._rendered(self._way, self._with_systems(messages), tools, add_generation_prompt, **variables)

    def _description(self, tools: list[Any]) -> str:
        listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        calls = self.syntax.calls
        how = f" To call, reply in exactly this form:\n{calls.written(_EXAMPLE).strip()}" * (
            calls.arguments == Bracketed()
        )
        return (
            f"You have these tools, which you can call as functions:\n<tools>\n{listed}\n</tools>\n\n"
            f"Whenever one of them can do what the user asks, call it, and add no other text.{how}\n"
            "You will be given the result. If no tool suits the request, answer in your own words."
        )

    def _with_reminders(self, messages: list[Message]) -> list[Message]:
        """Moves each system message of a tool loop into the result beside it, if the template cannot show it there.

        As the user's words it would start a new turn, and templates drop the reasoning of earlier turns.
        """
        out: list[Message] = []
        for message in messages:
            follows_result = bool(out) and out[-1]["role"] == "tool"
            if message["role"] == "system" and follows_result and not self._shows_later_systems:
                out[-1]["content"] = _joined(out[-1]["content"], message["content"])
                continue
            if message["role"] == "tool":
                while out[1:] and out[-1]["role"] == "system" and not self._shows_later_systems:
                    message["content"] = _joined(out.pop()["content"], message["content"])
            out.append(message)
        return out

    def _with_results(self, messages: list[Message]) -> list[Message]:
        names = dict[Any, str]()
        if not any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
            return messages
        out, unanswered = list[Message](), list[str]()
        for message in messages:
            if calls := message.get("tool_calls"):
                names |= {call.get("id"): call["function"]["name"] for call in calls}
                unanswered = [call["function"]["name"] for call in calls]
                if self.syntax.is_generic:
                    text = self.syntax.calls.written(
                        [(c["function"]["name"], c["function"]["arguments"]) for c in calls]
                    )
                    message["content"] = "\n".join(filter(None, (message["content"], text)))
                    del message["tool_calls"]
            if message["role"] == "tool":
                synchronized = unanswered.pop(0) if unanswered else ""
                name = message.get("name") or names.get(message.get("tool_call_id") or None, synchronized)
                if self._results == "own":
                    message |= {"name": name} if name else {}
                elif self._results == "inside" and out and out[-1].get("tool_calls"):
                    out[-1].setdefault("tool_responses", []).append({"name": name, "response": message["content"]})
                    continue
                else:
                    message = _said("user", f"The tool {name} returned:\n{message['content']}") | {"_joins": True}
            out.append(message)
        return out

    def _with_systems(self, messages: list[Message]) -> list[Message]:
        leading = [*takewhile(lambda message: message["role"] == "system", messages)]
        rest = messages[len(leading) :]
        if (leading[1:] or any(message["role"] == "system" for message in rest)) and not self._shows_later_systems:
            leading = [_said("system", "\n\n".join(message["content"] for message in leading))] * bool(leading)
            rest = [_said("user", m["content"]) | {"_joins": True} if m["role"] == "system" else m for m in rest]
        if leading and not self._shows_system:
            leading = [_said("user", message["content"]) | {"_joins": True} for message in leading]
        out, joined = list[Message](), False
        for message in (*leading, *rest):
            joins, follows = message.pop("_joins", False), out and out[-1]["role"] == message["role"] == "user"
            if follows and (joins or joined or self._needs_turns):
                out[-1] = _said("user", _joined(out[-1]["content"], message["content"]))
            else:
                out.append(message)
            joined = joins
        return out
