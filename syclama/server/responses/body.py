"""Defines the body of a request to OpenAI's /v1/responses, and converts it to the library's `ChatRequest`.

In a body's class, `IGNORED_FIELDS` are accepted and not read, and `SUPPORTED_VALUES` are accepted only with the listed
values. A hosted tool is one that only OpenAI's server could run. It is accepted, and hidden from the model.
"""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from syclama.llm import request as llm_request
from syclama.llm.input_processor import InputProcessor
from syclama.server import chats
from syclama.server.bodies import MAX_MESSAGES, MAX_TOOLS, Body, Json, ListOf, name_set
from syclama.server.images import ImageReader
from syclama.server.openai import MAX_LOGPROBS, Schema
from syclama.server.responses.history import Item, to_chat_messages
from syclama.server.responses.tools import Tool, ToolChoice, callable_tools


class Format(Schema):
    """The form of the answer."""

    type: Literal["text", "json_object", "json_schema"] = "text"

    def answer_schema(self) -> Json | None:
        if self.type == "text":
            return None
        return {"type": "object"} if self.schema_ is None else self.schema_


class Text(Body):
    """The settings of the answer's text."""

    format: Format = Format()
    verbosity: chats.Verbosity | None = None


class PromptCacheOptions(Body):
    """With `prewarm`, the prompt is evaluated and nothing is generated."""

    IGNORED_FIELDS = name_set("mode ttl comparison_response_id")
    prewarm: bool = False


class Responses(chats.ChatBody):
    """The body of /v1/responses."""

    IGNORED_FIELDS = chats.ChatBody.IGNORED_FIELDS | name_set(
        "client_metadata access_programs background_options storage_routing image request_country "
        "max_tool_calls"  # It counts only the calls of hosted tools.
    )
    SUPPORTED_VALUES = {
        **chats.ChatBody.SUPPORTED_VALUES,
        "background": (False,),
        "context_management": ([],),
        "moderation": (),
    }

    input: str | Annotated[ListOf[Item], Field(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: ListOf[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    include: ListOf[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    metadata: Json = {}
    prompt_cache_options: PromptCacheOptions = PromptCacheOptions()
    # With auto as with disabled, an input that is too long is refused, so no answer depends on this.
    truncation: Literal["disabled", "auto"] = "disabled"

    @model_validator(mode="before")
    @classmethod
    def _needs_nothing_stored(cls, given: Any) -> Any:
        for name in ("previous_response_id", "conversation", "prompt"):
            if isinstance(given, dict) and given.get(name):
                raise ValueError(f"this server stores nothing, so it cannot take {name}; send the whole input")
        return given

    @property
    def items(self) -> list[Item]:
        return [Item(content=self.input)] if isinstance(self.input, str) else self.input

    @property
    def n_top_logprobs(self) -> int | None:
        wants_logprobs = self.top_logprobs > 0 or "message.output_text.logprobs" in self.include
        return self.top_logprobs if wants_logprobs else None

    def all_tools(self) -> list[Tool]:
        """Return the request's tools, and those that items of the input add."""
        return self.tools + [tool for item in self.items if isinstance(item.tools, list) for tool in item.tools]

    def hosted_tools(self) -> list[str]:
        return [tool.type for tool in self.all_tools() if tool.is_hosted]

    def to_request(self, input_processor: InputProcessor, images: ImageReader) -> llm_request.ChatRequest:
        messages = to_chat_messages(self.items, images)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        for item in self.items:
            if item.type == "configuration_update" and item.reasoning and item.reasoning.effort:
                self.reasoning = self.reasoning.model_copy(update={"effort": item.reasoning.effort})
        tools = callable_tools(self.all_tools())
        limit = 0 if self.prompt_cache_options.prewarm else self.max_output_tokens
        fields = self.request_fields(input_processor.tokenizer, limit, None, self.text.format.answer_schema())
        fields["n_top_logprobs"] = self.n_top_logprobs
        fields["tool_choice"] = (
            self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.to_openai(tools)
        )
        fields["parallel_tool_calls"] = self.parallel_tool_calls
        chat_tools = [each.tool.to_openai(name) for name, each in tools.items()]
        return self.build_chat_request(chats.with_verbosity(messages, self.text.verbosity), chat_tools, fields)
