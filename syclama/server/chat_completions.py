"""Serves OpenAI's /v1/chat/completions.

A `Delta` is what is new in one generated choice: its parts are pieces of content, of reasoning or of tool calls.
A call comes as "begin" and pieces of "arguments", and then once more as a whole "call". A response that is not
streamed is given only the whole calls.

A "custom" tool takes free text, and not JSON. The model calls it as a function whose one argument is that text.
`input_of` takes the text out of the arguments again, and an `InputStream` does so while they arrive.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from pydantic import Field, model_validator
from starlette.requests import Request
from starlette.responses import Response

from syclama.chat import Part
from syclama.llm import request as llm_request
from syclama.llm.answer import Delta
from syclama.llm.input_processor import InputProcessor
from syclama.server import chats
from syclama.server.bodies import MAX_MESSAGES, MAX_TOOLS, Body, Json, LenientBody, ListOf, Name, name_set
from syclama.server.custom_tools import Grammar, InputStream, custom_tool, input_of
from syclama.server.formatter import is_new_output, new_call_id
from syclama.server.images import ImageReader, part_of
from syclama.server.openai import MAX_LOGPROBS, CompletionFormatter, OpenAIBody, logprobs_entry
from syclama.server.service import Service


class ImageUrl(LenientBody):
    """An image's URL. Its `detail` is not read, since --image-max-tokens decides that for all images."""

    url: str = ""


class ContentPart(LenientBody):
    """A part of a message's content."""

    type: Literal["text", "refusal", "image_url", "image"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None
    image: str | None = None  # This is the form of Python's API, where it may also be a path.

    def image_texts(self) -> Sequence[str]:
        if self.type not in ("image_url", "image"):
            return ()
        url = self.image_url.url if isinstance(self.image_url, ImageUrl) else self.image_url
        return [url or self.image or ""]


class CalledFunction(LenientBody):
    """The name and arguments of an earlier call."""

    name: Name
    arguments: str | Json = "{}"


class CalledCustomTool(LenientBody):
    """The name and text of an earlier call to a custom tool."""

    name: Name
    input: str = ""


class ToolCall(LenientBody):
    """An earlier call, of either kind."""

    id: str = ""
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None


class Message(LenientBody):
    """A message of the conversation."""

    # These fields are accepted only with the listed values, or as null. A null in any field counts as left out.
    SUPPORTED_VALUES = {"audio": (), "images": ([],)}
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | ListOf[ContentPart] = ""
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: ListOf[ToolCall] = Field(default_factory=list)
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None

    def to_library(self, images: ImageReader) -> Json:
        message = self.model_dump(exclude_none=True)
        if isinstance(self.content, list):
            for index, part in enumerate(self.content):
                for url in part.image_texts():
                    message["content"][index] = part_of(images.read(url, self.role, part.type))
        return message


class Function(LenientBody):
    """The definition of a function, or in a choice only its name."""

    name: Name
    description: str = ""
    parameters: Json = chats.NO_PARAMETERS
    strict: bool = False

    def to_openai(self) -> Json:
        return chats.function_tool(self.name, self.description, self.parameters, self.strict)


class InputFormat(Body):
    """The form of a custom tool's text."""

    type: Literal["text", "grammar"] = "text"
    grammar: Grammar | None = None


class CustomTool(LenientBody):
    """The definition of a custom tool, or in a choice only its name."""

    name: Name
    description: str = ""
    format: InputFormat = InputFormat()

    def to_openai(self) -> Json:
        return custom_tool(self.name, self.description, self.format.grammar)


class Tool(LenientBody):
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
    tools: ListOf[Tool] = Field(max_length=MAX_TOOLS)


class AllowedToolChoice(Body):
    """A `tool_choice` that narrows the tools."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(OpenAIBody, chats.ChatBody):
    """The body of /v1/chat/completions."""

    IGNORED_FIELDS = chats.ChatBody.IGNORED_FIELDS | name_set("prediction")
    SUPPORTED_VALUES = {**chats.ChatBody.SUPPORTED_VALUES, "modalities": (["text"],), "web_search_options": ()}

    messages: ListOf[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: ListOf[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: ListOf[Function] = Field([], max_length=MAX_TOOLS)  # This and the next are the older form of tools.
    function_call: Literal["none", "auto"] | Function | None = None
    verbosity: chats.Verbosity | None = None

    @model_validator(mode="after")
    def _has_one_form_of_tools(self) -> Self:
        if self.functions and self.tools:
            raise ValueError("it has both functions and tools; give only tools")
        return self

    @property
    def n_top_logprobs(self) -> int | None:
        """Number of likeliest tokens to report beside each chosen one. None turns log probabilities off."""
        n_top_logprobs = self.top_logprobs or self.n_probs
        return n_top_logprobs if n_top_logprobs or self.logprobs else None

    def _tool_choice(self) -> str | Json:
        choice = self.function_call or self.tool_choice
        if isinstance(choice, Function):
            return chats.named_tool(choice.name)
        if isinstance(choice, Tool):
            return chats.named_tool(choice.definition.name)
        if isinstance(choice, AllowedToolChoice):
            allowed = choice.allowed_tools
            return chats.allowed_tools(allowed.mode, [tool.definition.name for tool in allowed.tools])
        return choice

    def to_request(self, input_processor: InputProcessor, images: ImageReader) -> llm_request.ChatRequest:
        messages = [message.to_library(images) for message in self.messages]
        tools = [tool.definition.to_openai() for tool in self.tools] + [
            function.to_openai() for function in self.functions
        ]
        fields = self.openai_fields(input_processor.tokenizer, self.n_top_logprobs)
        fields["tool_choice"] = self._tool_choice()
        # The older form has room for one call in a message.
        fields["parallel_tool_calls"] = self.parallel_tool_calls and not self.functions
        return self.build_chat_request(chats.with_verbosity(messages, self.verbosity), tools, fields)


@dataclass
class _ChoiceState:
    """What has been sent of one choice."""

    has_role: bool = False
    n_calls: int = 0
    input: InputStream = field(default_factory=InputStream)  # It belongs to the latest call.


class ChatFormatter(CompletionFormatter):
    """Writes the responses of /v1/chat/completions."""

    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatRequest) -> None:
        super().__init__(service, body, body.n_top_logprobs is not None)
        self._uses_legacy_functions = bool(body.functions)
        self._custom_names = {tool.definition.name for tool in body.tools if tool.type == "custom"}
        self._states = [_ChoiceState() for _ in range(body.n)]

    def _whole_call(self, part: Part) -> Json:
        if part.name in self._custom_names:
            return {"id": new_call_id(), "type": "custom", "custom": {"name": part.name, "input": input_of(part.text)}}
        return {"id": new_call_id(), "type": "function", "function": {"name": part.name, "arguments": part.text}}

    def _stream_call(self, part: Part, state: _ChoiceState, calls: list[Json]) -> None:
        """Add a part of a call to the `calls` of a chunk."""
        is_custom = part.name in self._custom_names
        kind = "custom" if is_custom else "function"
        key = "input" if is_custom else "arguments"
        if part.kind == "begin":
            calls.append({"index": state.n_calls, "id": new_call_id(), kind: {"name": part.name, key: ""}})
            if not is_custom:  # The only type that OpenAI's client allows in a chunk is function.
                calls[-1]["type"] = "function"
            state.n_calls += 1
            state.input = InputStream()
            return
        if is_custom:
            text = state.input.finish(part.text) if part.kind == "call" else state.input.push(part.text)
        else:
            # A whole call only repeats the pieces that have been sent.
            text = "" if part.kind == "call" else part.text
        if not text:
            return
        if not calls:
            calls.append({"index": state.n_calls - 1, kind: {key: ""}})
        calls[-1][kind][key] += text

    def _text(self, delta: Delta, is_full_response: bool) -> Json:
        state = self._states[delta.choice]
        message: Json = {} if state.has_role else {"role": "assistant"}
        state.has_role = True
        calls: list[Json] = []
        # A call that broke off comes again as content. The filter drops that, since its pieces have been sent.
        for part in filter(is_new_output, delta.parts):
            if part.kind in ("content", "reasoning"):
                key = "content" if part.kind == "content" else "reasoning_content"
                message[key] = message.get(key, "") + part.text
            elif is_full_response:
                calls.append(self._whole_call(part))
            else:
                self._stream_call(part, state, calls)
        if calls and self._uses_legacy_functions:
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls
        choice: Json
        if is_full_response:
            message = {"content": None if calls else ""} | message
            choice = {"message": message}
        else:
            choice = {"delta": message}
        if self._uses_legacy_functions and delta.finish == "tool_calls":
            choice["finish_reason"] = "function_call"
        return choice

    def _logprobs_field(self, delta: Delta) -> Json:
        return {"content": [logprobs_entry(self._tokenizer, logprobs) for logprobs in delta.logprobs]}


async def chat(service: Service, request: Request) -> Response:
    body = await service.read_body(request, ChatRequest)
    return await service.generate(
        request, body, lambda: service.prepare_chat(request, body), ChatFormatter(service, body)
    )


POSTS = {"/v1/chat/completions": chat, "/chat/completions": chat}
