"""OpenAI's chat completions."""

from dataclasses import dataclass, field
from typing import Literal, Self

from pydantic import Field, model_validator
from starlette.requests import Request
from starlette.responses import Response

from syclama.chat import Part
from syclama.llm import request as asked
from syclama.llm.answer import Delta
from syclama.llm.input_processor import InputProcessor
from syclama.server import chats
from syclama.server.bodies import MAX_MESSAGES, MAX_TOOLS, Body, Json, Many, Name, Record, names
from syclama.server.custom_tools import Grammar, InputStream, custom_tool, input_of
from syclama.server.openai import MAX_LOGPROBS, Generating, TextShapes, scored
from syclama.server.service import Service
from syclama.server.shapes import call_id, streamed


class ContentPart(Record):
    """A part of a message's content."""

    type: Literal["text", "refusal"]
    text: str | None = None
    refusal: str | None = None


class CalledFunction(Record):
    """The name and arguments of an earlier call."""

    name: Name
    arguments: str | Json = "{}"


class CalledCustomTool(Record):
    """The name and text of an earlier call to a custom tool."""

    name: Name
    input: str = ""


class ToolCall(Record):
    """An earlier call, of either kind."""

    id: str = ""
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None


class Message(Record):
    """A message of the conversation."""

    ONLY_AT = {"audio": (), "images": ([],)}
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Many[ContentPart] = ""
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Many[ToolCall] = Field(default_factory=list)
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None


class Function(Record):
    """The definition of a function, or in a choice only its name."""

    name: Name
    description: str = ""
    parameters: Json = chats.NO_PARAMETERS
    strict: bool = False

    def plain(self) -> Json:
        return chats.function_tool(self.name, self.description, self.parameters, self.strict)


class InputFormat(Body):
    """The form of a custom tool's text."""

    type: Literal["text", "grammar"] = "text"
    grammar: Grammar | None = None


class CustomTool(Record):
    """The definition of a custom tool, or in a choice only its name."""

    name: Name
    description: str = ""
    format: InputFormat = InputFormat()

    def plain(self) -> Json:
        return custom_tool(self.name, self.description, self.format.grammar)


class Tool(Record):
    """A tool of either kind."""

    type: Literal["function", "custom"]
    function: Function | None = None
    custom: CustomTool | None = None

    @property
    def definition(self) -> Function | CustomTool:
        definition = self.function if self.type == "function" else self.custom
        if definition is None:
            raise ValueError(f"a tool of the type {self.type} needs the field {self.type}")
        return definition

    @model_validator(mode="after")
    def _is_defined(self) -> Self:
        _ = self.definition
        return self


class AllowedTools(Body):
    """The tools that may be called, of those that the model sees."""

    mode: Literal["auto", "required"]
    tools: Many[Tool] = Field(max_length=MAX_TOOLS)


class AllowedToolChoice(Body):
    """A `tool_choice` that narrows the tools."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(Generating, chats.ChatBody):
    """The body of /v1/chat/completions."""

    HARMLESS = chats.ChatBody.HARMLESS | names("prediction")
    ONLY_AT = {**chats.ChatBody.ONLY_AT, "modalities": (["text"],), "web_search_options": ()}

    messages: Many[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: Many[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: Many[Function] = Field([], max_length=MAX_TOOLS)  # This and the next are the older form of tools.
    function_call: Literal["none", "auto"] | Function | None = None
    verbosity: chats.Verbosity | None = None

    @model_validator(mode="after")
    def _has_one_form_of_tools(self) -> Self:
        if self.functions and self.tools:
            raise ValueError("it has both functions and tools; give only tools")
        return self

    @property
    def n_top_logprobs(self) -> int | None:
        n_top_logprobs = self.top_logprobs or self.n_probs
        return n_top_logprobs if n_top_logprobs or self.logprobs else None

    def _choice(self) -> str | Json:
        choice = self.function_call or self.tool_choice
        if isinstance(choice, Function):
            return chats.named_tool(choice.name)
        if isinstance(choice, Tool):
            return chats.named_tool(choice.definition.name)
        if isinstance(choice, AllowedToolChoice):
            allowed = choice.allowed_tools
            return chats.allowed_tools(allowed.mode, [tool.definition.name for tool in allowed.tools])
        return choice

    def request(self, input_processor: InputProcessor) -> asked.ChatRequest:
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        tools = [tool.definition.plain() for tool in self.tools] + [function.plain() for function in self.functions]
        fields = self.fields(input_processor.tokenizer, self.n_top_logprobs)
        fields["tool_choice"] = self._choice()
        # The older form has room for one call in a message.
        fields["parallel_tool_calls"] = self.parallel_tool_calls and not self.functions
        return self.chat(chats.with_verbosity(messages, self.verbosity), tools, fields)


@dataclass
class _Progress:
    """What has been sent of one choice."""

    has_role: bool = False
    n_calls: int = 0
    input: InputStream = field(default_factory=InputStream)  # It belongs to the latest call.


class ChatShapes(TextShapes):
    """The answers of /v1/chat/completions."""

    prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatRequest) -> None:
        super().__init__(service, body, body.n_top_logprobs is not None)
        self._has_older_form = bool(body.functions)
        self._custom_names = {tool.definition.name for tool in body.tools if tool.type == "custom"}
        self._progress = [_Progress() for _ in range(body.n)]

    def _whole_call(self, part: Part) -> Json:
        if part.name in self._custom_names:
            return {"id": call_id(), "type": "custom", "custom": {"name": part.name, "input": input_of(part.text)}}
        return {"id": call_id(), "type": "function", "function": {"name": part.name, "arguments": part.text}}

    def _stream_call(self, part: Part, progress: _Progress, calls: list[Json]) -> None:
        """Adds a part of a call to the `calls` of a chunk."""
        is_custom = part.name in self._custom_names
        kind, key = ("custom", "input") if is_custom else ("function", "arguments")
        if part.kind == "begin":
            calls.append({"index": progress.n_calls, "id": call_id(), kind: {"name": part.name, key: ""}})
            if not is_custom:  # The only type that OpenAI's client allows in a chunk is function.
                calls[-1]["type"] = "function"
            progress.n_calls += 1
            progress.input = InputStream()
            return
        if is_custom:
            text = progress.input.finish(part.text) if part.kind == "call" else progress.input.push(part.text)
        else:
            text = "" if part.kind == "call" else part.text
        if text and not calls:
            calls.append({"index": progress.n_calls - 1, kind: {key: ""}})
        if text:
            calls[-1][kind][key] += text

    def _text(self, delta: Delta, whole: bool) -> Json:
        progress = self._progress[delta.choice]
        message: Json = {} if progress.has_role else {"role": "assistant"}
        progress.has_role = True
        calls: list[Json] = []
        for part in filter(streamed, delta.parts):
            if part.kind in ("content", "reasoning"):
                key = "content" if part.kind == "content" else "reasoning_content"
                message[key] = message.get(key, "") + part.text
            elif whole:
                calls.append(self._whole_call(part))
            else:
                self._stream_call(part, progress, calls)
        if calls and self._has_older_form:
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls
        choice: Json = {"message": {"content": None if calls else ""} | message} if whole else {"delta": message}
        if self._has_older_form and delta.finish == "tool_calls":
            choice["finish_reason"] = "function_call"
        return choice

    def _scores(self, delta: Delta) -> Json:
        return {"content": [scored(self._tokenizer, scores) for scores in delta.logprobs]}


async def chat(service: Service, request: Request) -> Response:
    body = await service.read(request, ChatRequest)
    return await service.answer(request, body, lambda: service.chat(body), ChatShapes(service, body))


POSTS = {"/v1/chat/completions": chat, "/chat/completions": chat}
