"""The body of a request for one of OpenAI's responses."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from syclama.llm import request as asked
from syclama.llm.input_processor import InputProcessor
from syclama.server import chats
from syclama.server.bodies import MAX_MESSAGES, MAX_TOOLS, Body, Json, Many, names
from syclama.server.openai import MAX_LOGPROBS, Schema
from syclama.server.responses.history import Item, translated
from syclama.server.responses.tools import Tool, ToolChoice, offered


class Format(Schema):
    """The form of the answer."""

    type: Literal["text", "json_object", "json_schema"] = "text"

    def wanted(self) -> Json | None:
        if self.type == "text":
            return None
        return {"type": "object"} if self.schema_ is None else self.schema_


class Text(Body):
    """The settings of the answer's text."""

    format: Format = Format()
    verbosity: chats.Verbosity | None = None


class PromptCacheOptions(Body):
    """With `prewarm`, the prompt is evaluated and nothing is generated."""

    HARMLESS = names("mode ttl comparison_response_id")
    prewarm: bool = False


class Responses(chats.ChatBody):
    """The body of /v1/responses."""

    HARMLESS = chats.ChatBody.HARMLESS | names(
        "client_metadata access_programs background_options storage_routing image request_country "
        "max_tool_calls"  # It counts only the calls of hosted tools.
    )
    ONLY_AT = {**chats.ChatBody.ONLY_AT, "background": (False,), "context_management": ([],), "moderation": ()}

    input: str | Annotated[Many[Item], Field(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: Many[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    include: Many[str] = []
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
        """Items of the input may bring further tools."""
        return self.tools + [tool for item in self.items if isinstance(item.tools, list) for tool in item.tools]

    def hosted_tools(self) -> list[str]:
        return [tool.type for tool in self.all_tools() if tool.is_hosted]

    def request(self, input_processor: InputProcessor) -> asked.ChatRequest:
        messages = translated(self.items)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        for item in self.items:
            if item.type == "configuration_update" and item.reasoning and item.reasoning.effort:
                self.reasoning = self.reasoning.model_copy(update={"effort": item.reasoning.effort})
        tools = offered(self.all_tools())
        limit = 0 if self.prompt_cache_options.prewarm else self.max_output_tokens
        fields = self.common(input_processor.tokenizer, limit, None, self.text.format.wanted())
        fields["n_top_logprobs"] = self.n_top_logprobs
        fields["tool_choice"] = self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.plain(tools)
        fields["parallel_tool_calls"] = self.parallel_tool_calls
        plain_tools = [each.tool.plain(name) for name, each in tools.items()]
        return self.chat(chats.with_verbosity(messages, self.text.verbosity), plain_tools, fields)
