"""Reads the arguments of the calls of `LLM` and `AsyncLLM`, and turns them into the engine's requests."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

from sycl_backend import Error
from syclama.llm.answer import Answer
from syclama.llm.call import Call
from syclama.llm.engine import Engine
from syclama.llm.image_files import with_files_read
from syclama.llm.messages import plain_tool
from syclama.llm.reasoning import ReasoningControls, reasoning_controls, thinks_at
from syclama.llm.request import BadRequest, ChatRequest, CompletionRequest
from syclama.options import AnswerOptions, checks

Messages = str | Sequence[Mapping[str, Any]]

_N_ANSWERS = checks.Range(int, 1, 1024)
_N_TOP_LOGPROBS = checks.Range(int, 0, 20)


class Arguments:
    """The keywords of one call. Each method checks them, and then makes that call."""

    def __init__(self, engine: Engine, default_schema: Any, keywords: Mapping[str, Any]) -> None:
        """`default_schema` is the schema that the `LLM` was given, which may be a pydantic class."""
        self._engine = engine
        self._processor = engine.input_processor
        self._keywords = dict(keywords)  # Each is removed as it is read, and the generation options remain.
        self._progress = checks.switch("progress", self._keywords.pop("progress", True))
        n = self._keywords.pop("n", None)
        self._n = None if n is None else int(_N_ANSWERS("n", n))
        self._n_top_logprobs = _n_top_logprobs(
            self._keywords.pop("logprobs", None), self._keywords.pop("top_logprobs", None)
        )
        self._schema = keywords.get("schema")
        if self._schema is None and not keywords.get("grammar"):
            self._schema = default_schema

    def complete(self, prompt: Any) -> Call:
        echo = checks.switch("echo", self._keywords.pop("echo", False))
        n_prompt_logprobs = self._n_top_logprobs if echo else None
        request = CompletionRequest(
            prompts=(), echo=echo, n_prompt_logprobs=n_prompt_logprobs, needs_room=False, **self._request_fields()
        )

        def prepare(prompt: Any) -> list[Answer]:
            return self._processor.complete(replace(request, prompts=[prompt]))

        # A list of numbers is one prompt. A list of texts or of lists is several.
        if isinstance(prompt, list | tuple) and (not prompt or isinstance(prompt[0], Sized)):
            return self._call(list(prompt), prepare, "prompts")
        return self._call([prompt], prepare, None)

    def chat(self, messages: Any) -> Call:
        request = self._chat_request()

        def prepare(conversation: Any) -> list[Answer]:
            return self._processor.chat(_with_messages(request, conversation))

        # A list of dicts is one conversation. A list of strings or of lists is several.
        if isinstance(messages, list | tuple) and messages and isinstance(messages[0], Sequence):
            _ = self._processor.template  # If the model has none, no conversation is at fault.
            return self._call(list(messages), prepare, "conversations")
        return self._call([messages], prepare, None)

    def apply_template(self, messages: Any) -> str:
        prompt = self._processor.render(_with_messages(self._chat_request(), messages))
        return prompt.text.replace(prompt.guard, "")

    def _call(self, prompts: list[Any], prepare: Callable[[Any], list[Answer]], list_name: str | None) -> Call:
        return Call(
            self._engine,
            prompts,
            prepare,
            list_name=list_name,
            n=self._n,
            has_logprobs=self._n_top_logprobs is not None,
            schema=self._schema,
            progress=self._progress,
        )

    def _chat_request(self) -> ChatRequest:
        """Return the request that each conversation gets, still without messages."""
        keywords = self._keywords
        variables, budget = read_reasoning(keywords)
        if budget is not None:
            keywords["reasoning_budget"] = budget
        tools = keywords.pop("tools", None) or ()
        for tool in tools:
            plain_tool(tool)
        return ChatRequest(
            messages=(),
            tools=tools,
            tool_choice=keywords.pop("tool_choice", "auto"),
            parallel_tool_calls=keywords.pop("parallel_tool_calls", True),
            add_generation_prompt=checks.switch("add_generation_prompt", keywords.pop("add_generation_prompt", True)),
            template_variables=variables,
            **self._request_fields(),
        )

    def _request_fields(self) -> dict[str, Any]:
        """Sort the remaining keywords into the fields of a `Request`."""
        generation = self._keywords
        options = AnswerOptions(
            stop=generation.pop("stop", None),
            schema=generation.pop("schema", None),
            grammar=generation.pop("grammar", None),
        )
        # A bad option is refused here, where the error names no prompt.
        self._processor.sampler(self._processor.defaults.with_keywords(generation))
        return {
            "stop": options.stop,
            "schema": options.schema,
            "grammar": options.grammar,
            "generation": generation,
            "n": self._n or 1,
            "n_top_logprobs": self._n_top_logprobs,
        }


def read_reasoning(keywords: dict[str, Any]) -> ReasoningControls:
    """Take `reasoning_effort` and `chat_template_kwargs` out of `keywords`, and return what they ask for."""
    effort = keywords.pop("reasoning_effort", None)
    if effort is not None:
        effort = checks.text("reasoning_effort", effort)
    variables = checks.json_object("chat_template_kwargs", keywords.pop("chat_template_kwargs", None) or {})
    return reasoning_controls(effort, thinks_at(effort), None, variables)


def listed_texts(texts: Any) -> list[Any]:
    """Return the texts of `embed` or `rerank` as a list."""
    if isinstance(texts, bytes) or not isinstance(texts, Iterable):
        raise BadRequest(f"texts must be a string or a list of them, not {type(texts).__name__}", "input")
    return [texts] if isinstance(texts, str) else list(texts)


def _with_messages(request: ChatRequest, messages: Any) -> ChatRequest:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return replace(request, messages=with_files_read(messages))


def _n_top_logprobs(logprobs: Any, top_logprobs: Any) -> int | None:
    """OpenAI's completions give the number as `logprobs`, and its chats give True and `top_logprobs`."""
    is_number = logprobs is not None and not isinstance(logprobs, bool)
    if top_logprobs is not None:
        if is_number or logprobs is False:
            raise Error(f"top_logprobs goes with logprobs=True, not with logprobs={logprobs!r}")
        return int(_N_TOP_LOGPROBS("top_logprobs", top_logprobs))
    if is_number:
        return int(_N_TOP_LOGPROBS("logprobs", logprobs))
    return 0 if logprobs else None
