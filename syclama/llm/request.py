"""What can be asked of a model. Python's calls, the commands and the server's bodies all become these requests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sycl_backend import Error

TextOrTokens = str | Sequence[int]


@dataclass(frozen=True)
class TextWithImages:
    """A prompt with no chat template: texts with special tokens, and the bytes of image files, in order."""

    pieces: Sequence[str | bytes]


class BadRequest(Error):
    """A request that is refused. It names the `field` at fault, or has a `code`, for protocols that pass those on.

    Its `detail` may quote the request, and so stays out of logs.
    """

    def __init__(self, message: str, field: str | None = None, code: str | None = None, detail: str = "") -> None:
        super().__init__(f"{message}: {detail}" if detail else message)
        self.field = field
        self.code = code
        self.detail = detail


@dataclass(frozen=True, kw_only=True)
class Request:
    """The fields that every request for generated text has."""

    # These keywords of `GenerationOptions` replace the engine's defaults for this request.
    generation: Mapping[str, Any] = field(default_factory=dict)
    stop: str | Sequence[str] | None = None
    schema: Mapping[str, Any] | None = None
    grammar: str | None = None  # It is in llama.cpp's GBNF.
    regex: str | None = None  # The whole answer matches it.
    cache_prompt: bool = True  # If not, the whole prompt is evaluated, whatever the cache holds.
    n: int = 1  # Each prompt gets this many answers.
    # If this is set, each token's log probability is kept, with those of this many likeliest tokens.
    n_top_logprobs: int | None = None
    needs_room: bool = True  # If so, a prompt that fills the whole context is refused.


@dataclass(frozen=True, kw_only=True)
class CompletionRequest(Request):
    """Continue each prompt as it is, with no chat template."""

    prompts: Sequence[TextOrTokens | TextWithImages]
    echo: bool = False  # If so, each answer's text starts with its prompt.
    # If this is set, each prompt token's log probability is kept, with those of this many likeliest tokens.
    n_prompt_logprobs: int | None = None


@dataclass(frozen=True, kw_only=True)
class InfillRequest(Request):
    """Write the code between `prefix` and `suffix`, which starts with the text `begun`."""

    prefix: str
    suffix: str
    begun: str = ""
    other_files: Sequence[tuple[str, str]] = ()  # Each is a name and a text, which the model sees first.


@dataclass(frozen=True, kw_only=True)
class ChatRequest(Request):
    """Answer a conversation. Messages, tools and the choice among tools are in OpenAI's shapes.

    An image part holds the image's data, and never its path or its address. See `image_parts.py`.
    """

    messages: Sequence[Any]
    tools: Sequence[Any] = ()
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True  # If not, the prompt ends with the last message.
