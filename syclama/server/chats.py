"""Holds what the three chat protocols share: the controls of reasoning, and the step to the library's `ChatRequest`.

The protocols are OpenAI's Chat Completions and Responses, and Anthropic's Messages. Each converts its messages and
tools to the format of Chat Completions, which is what the library takes.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from syclama.llm.input_processor import InputProcessor
from syclama.llm.reasoning import ReasoningControls, reasoning_controls, thinks_at
from syclama.llm.request import ChatRequest
from syclama.server.bodies import MAX_MESSAGES, MAX_TOOLS, Body, Json, name_set
from syclama.server.errors import HttpError
from syclama.server.images import ImageReader
from syclama.server.sampling import SamplingBody

NO_PARAMETERS = {"type": "object", "properties": {}}
Budget = Annotated[int, Field(ge=-1)]  # This is the most tokens that reasoning may take, and -1 is no limit.
Verbosity = Literal["low", "medium", "high"]
_MAX_PARTS = 50_000
_LISTS_OF_PARTS = ("messages", "input", "system", "content", "output", "summary", "tool_calls")
_VERBOSITY_INSTRUCTIONS = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


class Thinking(Body):
    """This is Anthropic's control of reasoning. DeepSeek's and GLM's clients send it in chat completions too."""

    IGNORED_FIELDS = name_set("block_binding")
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Budget | None = None
    display: str | None = None

    @property
    def is_on(self) -> bool:
        """With between_tools, the model writes at most a note between its calls, and does not reason."""
        return self.type in ("enabled", "adaptive")


class Reasoning(Body):
    """This is the control of reasoning in OpenAI's responses. OpenRouter's clients send it in chat completions."""

    IGNORED_FIELDS = name_set("summary generate_summary")  # The reasoning is returned whole.
    SUPPORTED_VALUES = {"mode": ("standard",), "exclude": (False,), "experimental": ()}
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None


def _first_not_none(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _has_too_many_parts(body: Json) -> bool:
    """Count the messages and all their parts before any is validated, since that takes seconds for a great many."""
    n_parts = 0
    unread = [body]
    while unread:
        part = unread.pop()
        lists = [part[key] for key in _LISTS_OF_PARTS if isinstance(part.get(key), list)]
        n_parts += sum(map(len, lists))
        if n_parts > _MAX_PARTS:
            return True
        candidates = [part.get("source"), *(inner for each in lists for inner in each)]
        unread += [inner for inner in candidates if isinstance(inner, dict)]
    return False


class ChatBody(SamplingBody):
    """The base of each body that holds a conversation."""

    SUPPORTED_VALUES = {**SamplingBody.SUPPORTED_VALUES, "add_special_tokens": (False,)}
    TAKES_IMAGES = True

    add_generation_prompt: bool = True
    continue_final_message: bool | None = None
    enable_thinking: bool | None = None
    thinking: Thinking | None = None
    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = None
    reasoning_budget: Budget | None = None
    reasoning_budget_tokens: Budget | None = None  # This name and the next are llama.cpp's.
    thinking_budget_tokens: Budget | None = None
    thinking_token_budget: Budget | None = None  # This name is vLLM's.

    @model_validator(mode="before")
    @classmethod
    def _within_the_limit(cls, given: Any) -> Any:
        if isinstance(given, dict) and _has_too_many_parts(given):
            raise ValueError(f"it may have at most {MAX_MESSAGES} messages or items, with {_MAX_PARTS} parts in all")
        return given

    def to_request(self, input_processor: InputProcessor, images: ImageReader) -> ChatRequest:
        """Return what the body asks for, in the library's terms."""
        raise NotImplementedError

    def effort(self) -> str | None:
        return self.reasoning.effort or self.reasoning_effort

    def _reasoning_controls(self) -> ReasoningControls:
        """Read the controls of reasoning from whichever of the many fields the client used."""
        thinks = _first_not_none(
            self.enable_thinking,
            self.thinking.is_on if self.thinking else None,
            self.reasoning.enabled,
            thinks_at(self.reasoning.effort or self.reasoning_effort),
        )
        budget = _first_not_none(
            self.thinking.budget_tokens if self.thinking else None,
            self.reasoning.max_tokens,
            self.reasoning_budget,
            self.reasoning_budget_tokens,
            self.thinking_budget_tokens,
            self.thinking_token_budget,
        )
        return reasoning_controls(self.effort(), thinks, budget, self.chat_template_kwargs)

    def build_chat_request(self, messages: list[Json], tools: Sequence[Json], fields: Json) -> ChatRequest:
        """`messages` and `tools` are in OpenAI's format, and `fields` are the request's other keywords."""
        n_calls = sum(len(message.get("tool_calls", ())) for message in messages)
        if max(len(messages), n_calls) > MAX_MESSAGES or len(tools) > MAX_TOOLS:
            limits = f"{MAX_MESSAGES:,} messages and results, as many calls, and {MAX_TOOLS} tools"
            raise HttpError(400, f"a request may have at most {limits}")
        if self.reasoning.context == "current_turn":
            drop_earlier_reasoning(messages, n_turns_kept=0)

        # The library continues a last message from the assistant. An empty one after it makes it start a new turn.
        ends_with_answer = bool(messages) and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
        if self.continue_final_message and not ends_with_answer:
            message = "continue_final_message needs a last message from the assistant"
            raise HttpError(400, message, "continue_final_message")
        if self.continue_final_message is False and ends_with_answer and self.add_generation_prompt:
            messages = [*messages, {"role": "assistant", "content": ""}]

        variables, budget = self._reasoning_controls()
        if budget is not None:
            fields["generation"]["reasoning_budget"] = budget
        return ChatRequest(
            messages=messages,
            tools=tools,
            template_variables=variables,
            add_generation_prompt=self.add_generation_prompt or bool(self.continue_final_message),
            **fields,
        )


def drop_earlier_reasoning(messages: list[Json], n_turns_kept: int) -> None:
    """Remove reasoning in place, except since the last user message and in `n_turns_kept` turns before it."""
    n_turns = 0
    for message in reversed(messages):
        if message["role"] == "user":
            n_turns += 1
        elif n_turns > n_turns_kept:
            message.pop("reasoning_content", None)
            message.pop("reasoning", None)


def with_verbosity(messages: list[Json], verbosity: Verbosity | None) -> list[Json]:
    """Add the verbosity as an instruction after the first system messages, since open models have no such setting."""
    if verbosity not in _VERBOSITY_INSTRUCTIONS:
        return messages
    index = 0
    while index < len(messages) and messages[index]["role"] in ("system", "developer"):
        index += 1
    instruction = {"role": "system", "content": _VERBOSITY_INSTRUCTIONS[verbosity]}
    return [*messages[:index], instruction, *messages[index:]]


def function_tool(name: str, description: str, parameters: Json, strict: bool) -> Json:
    function: Json = {"name": name, "description": description, "parameters": parameters}
    if strict:
        function["strict"] = True
    return {"type": "function", "function": function}


def named_tool(name: str) -> Json:
    """Return the `tool_choice` that forces a call of one tool."""
    return {"type": "function", "function": {"name": name}}


def allowed_tools(mode: str, allowed: Sequence[str]) -> Json:
    """Return the `tool_choice` that limits calls to some tools. `mode` is "auto" or "required"."""
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named_tool(name) for name in allowed]}}
