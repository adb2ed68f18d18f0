"""Defines the tools of OpenAI's Responses API and the choice among them, and converts both for chat completions."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from pydantic import Field

from syclama.server import chats
from syclama.server.bodies import MAX_TOOLS, Body, Json, LenientBody, ListOf, name_set
from syclama.server.custom_tools import Grammar, custom_tool
from syclama.server.errors import HttpError

# OpenAI's own server runs the tools whose types start so. The client runs the others.
_HOSTED_TOOLS = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "clock",
    "tool_search",
    "programmatic_tool_calling",
)


class FreeText(Body):
    """The format of a custom tool that has no grammar."""

    type: Literal["text"] = "text"


class GrammarFormat(Grammar):
    """The format of a custom tool that has one."""

    type: Literal["grammar"]


class Tool(LenientBody):
    """A function, a custom tool, a namespace of those, or one of OpenAI's tools."""

    SUPPORTED_VALUES = {"async": (False,)}
    type: str
    name: str = ""
    namespace: str = ""  # Only a choice has one.
    description: str = ""
    parameters: Json = chats.NO_PARAMETERS
    strict: bool = False
    format: GrammarFormat | FreeText = FreeText()
    allowed_callers: ListOf[str] = ["direct"]
    tools: "ListOf[Tool]" = Field(default=[], max_length=MAX_TOOLS)

    @property
    def is_hosted(self) -> bool:
        """A hosted tool is one that only OpenAI's server could run. It is accepted, and hidden from the model."""
        return self.type.startswith(_HOSTED_TOOLS)

    def unsupported(self) -> Iterator[str]:
        if self.is_hosted:
            return
        if self.type not in ("function", "custom", "namespace"):  # Only OpenAI's models know how to call such a tool.
            yield f"type={self.type}"
        elif not self.name:
            yield "name=null"
        elif "direct" not in self.allowed_callers:
            yield "allowed_callers"
        yield from super().unsupported()

    def to_openai(self, name: str) -> Json:
        if self.type == "custom":
            return custom_tool(name, self.description, self.format if isinstance(self.format, Grammar) else None)
        return chats.function_tool(name, self.description, self.parameters, self.strict)


class CallableTool(NamedTuple):
    """A tool that the model can call."""

    tool: Tool
    namespace: str


def full_name(namespace: str, name: str) -> str:
    """Return the name that the model sees for a tool."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def callable_tools(tools: Sequence[Tool]) -> dict[str, CallableTool]:
    """Return the tools that the model can call, by the names that it sees."""
    found = []
    for tool in tools:
        if tool.type == "namespace":
            found += [CallableTool(inner, tool.name) for inner in tool.tools]
        else:
            found.append(CallableTool(tool, ""))
    return {
        full_name(each.namespace, each.tool.name): each for each in found if each.tool.type in ("function", "custom")
    }


class ToolChoice(Body):
    """One tool that must be called, or the tools that may be."""

    IGNORED_FIELDS = name_set("server_label")
    type: str
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: ListOf[Tool] = Field(default=[], max_length=MAX_TOOLS)

    def to_openai(self, tools: dict[str, CallableTool]) -> Json:
        if self.type in ("function", "custom"):
            return chats.named_tool(_name_among(tools, self.namespace, self.name))
        if self.type != "allowed_tools":
            message = f"tool_choice asks for a tool of the type {self.type[:40]}, which this server does not have"
            raise HttpError(400, message, "tool_choice")
        allowed = []
        for chosen in self.tools:
            if chosen.type == "namespace":
                allowed += [name for name, each in tools.items() if each.namespace == chosen.name]
            elif not chosen.is_hosted:
                allowed.append(_name_among(tools, chosen.namespace, chosen.name))
        return chats.allowed_tools(self.mode, allowed)


def _name_among(tools: dict[str, CallableTool], namespace: str, name: str) -> str:
    """Return the full name of a chosen tool. A choice need not say which namespace its tool is in."""
    if namespace or name in tools:
        return full_name(namespace, name)
    return next((full for full, each in tools.items() if each.tool.name == name), name)
