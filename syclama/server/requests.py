"""The bodies that the routes take. Fields that are not named here are ignored, and a null counts as missing."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from syclama.server.errors import Refusal

MAX_CHOICES = 16
Token = Annotated[int, Field(ge=0, lt=1 << 31)]
Stop = Annotated[str, Field(max_length=256)]
Name = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(Body):
    include_usage: bool = False


class Schema(Body):
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class Generating(Body):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=-1)
    stop: Stop | Annotated[list[Stop], Field(max_length=32)] = []
    response_format: ResponseFormat = ResponseFormat.model_validate({"type": "text"})
    ignore_eos: bool = False
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 64)
    temperature: float | None = None
    top_k: int | None = Field(None, ge=-1, lt=1 << 31)
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


class Completion(Generating):
    prompt: str | list[Token] | list[str] | list[list[Token]]
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    suffix: Literal[""] = ""
    best_of: Literal[1] = 1


class TextPart(Body):
    type: Literal["text"]
    text: str


class CalledFunction(Body):
    name: Name
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Body):
    id: str = ""
    function: CalledFunction


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None


class Function(Body):
    name: Name
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class Tool(Body):
    type: Literal["function"]
    function: Function


class Chat(Generating):
    messages: list[ChatMessage] = Field(min_length=1, max_length=10_000)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[Tool] = Field([], max_length=512)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _chosen_tool_exists(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if (
            self.tool_choice.function.name not in names
            if isinstance(self.tool_choice, Tool)
            else self.tool_choice == "required" and not names
        ):
            raise ValueError("tool_choice asks for a tool that is not in tools")
        return self


class Tokenize(Body):
    content: str
    add_special: bool = False
    parse_special: bool = True


class Detokenize(Body):
    tokens: list[Token]


Kind = TypeVar("Kind", bound=Body)


def parse(kind: type[Kind], body: bytes) -> Kind:
    try:
        return kind.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        # Where a field has several forms, the one that matched furthest says most.
        fault = max(error.errors(include_url=False, include_input=False)[:8], key=lambda each: len(each["loc"]))
        place = ".".join(str(step) for step in fault["loc"] if "[" not in str(step))[:200]
        raise Refusal(400, f"{place or 'the body'}: {fault['msg']}", place or None) from None
