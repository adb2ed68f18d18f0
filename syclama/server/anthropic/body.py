"""Defines the body of a request to Anthropic's /v1/messages, and converts it to the library's `ChatRequest`.

In a body's class, `IGNORED_FIELDS` are accepted and not read, and `SUPPORTED_VALUES` are accepted only with the listed
values.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from pydantic import Field, ValidationError

from syclama.llm import request as llm_request
from syclama.llm.input_processor import InputProcessor
from syclama.server import chats
from syclama.server.anthropic.history import Content, Message, to_chat_messages, to_content
from syclama.server.bodies import MAX_MESSAGES, MAX_TOOLS, Body, Json, LenientBody, ListOf, StopList, name_set
from syclama.server.errors import HttpError
from syclama.server.images import ImageReader

# Anthropic's own server runs the tools whose types start so. The client runs the others.
_HOSTED_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "wait")


class Tool(LenientBody):
    """A tool that the client defines, or one of Anthropic's, which has only a type and a name."""

    type: str = "custom"
    name: str = Field(default="", pattern=r"^[\w.:-]{1,128}$")
    description: str = ""
    input_schema: Json = chats.NO_PARAMETERS
    input_examples: ListOf[Json] = []
    strict: bool = False
    allowed_callers: ListOf[str] = ["direct"]

    @property
    def is_hosted(self) -> bool:
        """A hosted tool is one that only Anthropic's server could run. It is accepted, and hidden from the model."""
        return self.type.startswith(_HOSTED_TOOLS)

    def unsupported(self) -> Iterator[str]:
        if self.is_hosted:
            return
        if self.type != "custom":  # Only Anthropic's models know how to call such a tool.
            yield f"type={self.type}"
        elif not self.name:
            yield "name=null"
        elif "direct" not in self.allowed_callers:
            yield "allowed_callers"

    def to_openai(self) -> Json:
        examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        description = "\n".join([self.description, *examples])
        return chats.function_tool(self.name, description, self.input_schema, self.strict)


class ToolChoice(Body):
    """Which tools may or must be called."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def to_openai(self) -> str | Json:
        if self.type == "tool":
            return chats.named_tool(self.name)
        return "required" if self.type == "any" else self.type


class Format(Body):
    """A JSON schema for the answer."""

    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class Output(Body):
    """The settings of the answer."""

    SUPPORTED_VALUES = {"task_budget": ()}
    format: Format | None = None
    effort: str | None = None


class KeptTurns(Body):
    """How many of the latest turns keep their thinking."""

    type: Literal["thinking_turns", "all"] = "thinking_turns"
    value: int = Field(default=1, ge=0)


class Edit(Body):
    """A change to the history. The only one that we make is to drop old thinking."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeptTurns = KeptTurns()


class ContextManagement(Body):
    """The changes that the server is to make to the history."""

    edits: ListOf[Edit] = Field(default=[], max_length=16)


class Messages(chats.ChatBody):
    """The body of /v1/messages."""

    IGNORED_FIELDS = chats.ChatBody.IGNORED_FIELDS | name_set(
        "betas anthropic_beta anthropic_version speed inference_geo diagnostics user_profile_id workspace_id "
        "billing_policy server_timeout_minutes fallbacks fallback_credit_token safeguards"
    )
    SUPPORTED_VALUES = {
        **chats.ChatBody.SUPPORTED_VALUES,
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
        "thread": ({"type": "create"},),  # Nothing is stored, so a thread cannot be continued.
    }

    messages: ListOf[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | ListOf[Content] = ""
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: StopList = []
    tools: ListOf[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    output_config: Output = Output()
    output_format: Format | None = None
    context_management: ContextManagement = ContextManagement()

    def hosted_tools(self) -> list[str]:
        return [tool.type for tool in self.tools if tool.is_hosted]

    def effort(self) -> str | None:
        efforts = [message.output_config.effort for message in self.messages if message.output_config]
        # The latest message that sets an effort overrules the earlier ones, and the request's own fields.
        by_priority = [*reversed(efforts), self.output_config.effort, super().effort()]
        return next(filter(None, by_priority), None)

    def _tools(self) -> list[Json]:
        """Return the tools that the model sees, after system messages have added and removed theirs."""
        known = {tool.name: tool for tool in self.tools}
        removed = set()
        system_blocks = [block for message in self.messages if message.role == "system" for block in message.blocks]
        for block in system_blocks:
            name = str(block.tool.get("name"))
            if block.type == "tool_addition" and "definition" in block.tool:
                tool = _added_tool(block.tool["definition"])
                name = tool.name
                known[name] = tool
            if block.type == "tool_addition":
                removed.discard(name)
            elif block.type == "tool_removal":
                removed.add(name)
        return [tool.to_openai() for name, tool in known.items() if name not in removed and not tool.is_hosted]

    def to_request(self, input_processor: InputProcessor, images: ImageReader) -> llm_request.ChatRequest:
        messages = to_chat_messages(self.messages, images)
        if system := to_content(self.system, "system", images):
            messages.insert(0, {"role": "system", "content": system})
        for edit in self.context_management.edits:
            if isinstance(edit.keep, KeptTurns) and edit.keep.type == "thinking_turns":
                chats.drop_earlier_reasoning(messages, edit.keep.value)
        output_format = self.output_config.format or self.output_format
        schema = output_format.schema_ if output_format else None
        fields = self.request_fields(input_processor.tokenizer, self.max_tokens, self.stop_sequences, schema)
        fields["tool_choice"] = self.tool_choice.to_openai()
        fields["parallel_tool_calls"] = not self.tool_choice.disable_parallel_tool_use
        chat = self.build_chat_request(messages, self._tools(), fields)
        # In this protocol thinking is off, unless the request or the server's own settings say otherwise.
        if "enable_thinking" in input_processor.template_variables:
            return chat
        return replace(chat, template_variables={"enable_thinking": False, **chat.template_variables})


def _added_tool(definition: object) -> Tool:
    try:
        tool = Tool.model_validate(definition)
    except ValidationError:
        raise HttpError(400, "the definition in a tool_addition is not that of a tool", "messages") from None
    if field := next(tool.unsupported(), None):
        raise HttpError(400, f"this server cannot honour {field[:80]} in a tool_addition", "messages")
    return tool
