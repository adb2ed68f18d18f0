"""What can be asked of a model. Python's calls and the server's bodies both become this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sycl_backend import Error

TextOrTokens = str | Sequence[int]


class BadRequest(Error):
    """It names the field at fault, or a kind of fault, for protocols that pass those on.

    Its `detail` may quote the request, and so stays out of logs.
    """

    def __init__(self, message: str, field: str | None = None, code: str | None = None, detail: str = "") -> None:
        super().__init__(f"{message}: {detail}" if detail else message)
        self.field, self.code, self.detail = field, code, detail


@dataclass(frozen=True, kw_only=True)
class Request:
    generation: Mapping[str, Any] = field(default_factory=dict)  # the `GenerationOptions` that it sets itself
    stop: str | Sequence[str] | None = None
    schema: Mapping[str, Any] | None = None
    grammar: str | None = None  # in llama.cpp's GBNF
    regex: str | None = None  # The whole answer matches it.
    cache_prompt: bool = True  # If not, the whole prompt is evaluated, whatever the cache holds.
    n: int = 1  # answers for each prompt
    n_top_logprobs: int | None = None  # each token's log probability is kept, and those of this many others
    needs_room: bool = True  # a prompt that leaves none for an answer is refused


@dataclass(frozen=True, kw_only=True)
class CompletionRequest(Request):
    prompts: Sequence[TextOrTokens]
    echo: bool = False


@dataclass(frozen=True, kw_only=True)
class InfillRequest(Request):
    """For the text between `prefix` and `suffix`, which begins with `begun`."""

    prefix: str
    suffix: str
    begun: str = ""
    other_files: Sequence[tuple[str, str]] = ()  # names and texts


@dataclass(frozen=True, kw_only=True)
class ChatRequest(Request):
    """Messages, tools and the choice among them are in OpenAI's shapes."""

    messages: Sequence[Any]
    tools: Sequence[Any] = ()
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True  # If not, the prompt ends with the last message.
