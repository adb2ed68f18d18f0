"""Every option that Python and the commands share: its name, default, check, help and flags."""

import difflib
import math
import operator
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Annotated, Any, Literal, TypedDict, get_type_hints

from dequant import CACHE_FORMATS
from graphs.attention import MODES
from sycl_backend import Error

MAX_BATCH, MAX_PARALLEL, MAX_RANKS = 1 << 15, 256, 64
ALL_LAYERS = LONGEST_CONTEXT = 1 << 30
_MOST_BREAKERS = 32
_LARGEST = 1e6  # penalty or bias, with which logits stay finite
Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Range:
    kind: type[int] | type[float]
    lowest: float
    highest: float = math.inf

    def __str__(self) -> str:
        return f"{self.lowest} {'or more' if self.highest == math.inf else f'to {self.highest}'}"

    def __contains__(self, number: float) -> bool:
        return self.lowest <= number <= self.highest and number != math.inf

    def __call__(self, what: str, value: Any) -> float:
        if not (hasattr(value, "__index__") if self.kind is int else isinstance(value, Real)):
            raise Error(f"{what} must be a {'whole ' * (self.kind is int)}number, not {value!r}")
        if (number := operator.index(value) if self.kind is int else value) not in self:
            raise Error(f"{what} must be {self}, not {number}")
        return number


@dataclass(frozen=True)
class OneOf:
    names: Collection[str]

    def __call__(self, what: str, value: Any) -> str:
        if (name := str(value).strip().lower()) not in self.names:
            raise Error(f"{value!r} is not {what}; use one of {', '.join(self.names)}")
        return name


def switch(what: str, value: Any) -> bool:
    return bool(value)


def path(what: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise Error(f"{what} must be a path, not {type(value).__name__}")
    return value


def paths(what: str, value: Any) -> list[Path]:
    return [path(what, each) for each in (value if isinstance(value, list | tuple) else [value])]


def scaled_paths(what: str, value: Any) -> list[tuple[Path, float]]:
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if not isinstance(pairs, list | tuple) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
        raise Error(f"{what} should map files to their scales")
    scale = Range(float, -_LARGEST, _LARGEST)
    return [(path(what, file), scale(f"the scale of {file}", factor)) for file, factor in pairs]


def overrides(what: str, value: Any) -> dict[str, Any]:
    kinds = int, float, bool, str
    if not isinstance(value, Mapping) or not all(type(k) is str and type(v) in kinds for k, v in value.items()):
        raise Error(f"{what} should map keys to numbers, booleans or strings")
    return dict(value)


def text(what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise Error(f"{what} must be a string, not {type(value).__name__}")
    return value


def texts(what: str, value: Any) -> tuple[str, ...]:
    listed = [value] if isinstance(value, str) else value
    if not isinstance(listed, list | tuple | set | frozenset) or not all(isinstance(each, str) for each in listed):
        raise Error(f"{what} must be a string or a list of strings")
    return tuple(filter(None, listed))


def breakers(what: str, value: Any) -> tuple[str, ...]:
    """Each takes a pass over the vocabulary. llama.cpp too reads only the start of a long one."""
    if len(listed := texts(what, value)) > _MOST_BREAKERS:
        raise Error(f"there may be at most {_MOST_BREAKERS} {what}")
    return tuple(each[:40] for each in listed)


def json_object(what: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise Error(f"{what} must be a dict, not {type(value).__name__}")
    return value


def json_schema(what: str, value: Any) -> Mapping[str, Any]:
    if hasattr(value, "model_json_schema"):
        # pydantic's schemas allow fields that the class would drop, and a model can invent those without end.
        for each in (value := value.model_json_schema(), *value.get("$defs", {}).values()):
            if "properties" in each:
                each.setdefault("additionalProperties", False)
    if not isinstance(value, Mapping):
        raise Error(f"schema must be a JSON schema as a dict, or a pydantic class, not {value!r}")
    return value


def context_size(what: str, value: Any) -> float:
    if isinstance(value, str) and value.strip().lower() == "max":
        return Preferred(LONGEST_CONTEXT)
    return Range(int, 1, LONGEST_CONTEXT)(what, value)


def anything(what: str, value: Any) -> Any:
    return value


def biases(what: str, value: Any) -> dict[int, float]:
    if not isinstance(value := value or {}, Mapping):
        raise Error(f"{what} is {type(value).__name__}, and should map tokens to numbers")
    token, bias = Range(int, 0, 1 << 30), Range(float, -_LARGEST, _LARGEST)
    return {
        int(token("a biased token", key)): each if each == -math.inf else bias(f"the bias of token {key}", each)
        for key, each in value.items()
    }


class Option:
    """An option whose default is None also takes None."""

    def __init__(self, default: Any, what: str, check: Callable[[str, Any], Any], flags: str, help: str) -> None:
        self.default, self.what, self.check, self.flags, self.help = default, what, check, flags.split(), help

    def checked(self, value: Any) -> Any:
        return value if value is self.default or isinstance(value, Preferred) else self.check(self.what, value)


class Preferred(int):
    """A default that gives way where it costs too much. The same number, asked for, does not."""


class UpToTrained(int):
    """A default context size, which is cut to the length that the model was trained for."""


_FRACTION, _PENALTY, _TYPE = Range(float, 0, 1), Range(float, -_LARGEST, _LARGEST), OneOf(CACHE_FORMATS)
_TYPES = ", ".join(CACHE_FORMATS)


# fmt: off
class PlacementOptions(TypedDict, total=False):
    device: Annotated[str | None, Option(
        None, "the device", anything, "-dev --device",
        "SYCL0, SYCL1, ..., cpu or gpu, or several with -sm (default: the best)")]
    threads: Annotated[int | None, Option(
        None, "the number of threads", Range(int, -1), "-t --threads",
        "threads of the CPU device's kernels (default: its cores)")]
    n_gpu_layers: Annotated[int | None, Option(
        None, "the number of layers", Range(int, -2), "-ngl --gpu-layers --n-gpu-layers",
        "the last N layers run on the device, and the others on the CPU (default: all)")]
    cpu_moe: Annotated[bool, Option(False, "cpu_moe", switch, "-cmoe --cpu-moe", "keep the experts on the CPU")]
    n_cpu_moe: Annotated[int, Option(
        0, "the number of layers", Range(int, 0), "-ncmoe --n-cpu-moe", "those of the first N layers")]
    split_mode: Annotated[str | None, Option(
        None, "a split mode", OneOf(("none", "tensor", "context")), "-sm --split-mode",
        "divide among ranks the heads and feed-forward columns, or the cache's positions")]
    ranks: Annotated[int | None, Option(
        None, "the number of ranks", Range(int, 1, MAX_RANKS), "--ranks", "start this many ranks on one device")]


class ModelOptions(TypedDict, total=False):
    rope_scaling: Annotated[str | None, Option(
        None, "a RoPE scaling", OneOf(("none", "linear", "yarn")), "--rope-scaling",
        "none, linear or yarn (default: the model's, or linear)")]
    rope_scale: Annotated[float | None, Option(
        None, "the RoPE scale", Range(float, 0, _LARGEST), "--rope-scale", "stretch the context by this factor")]
    rope_freq_scale: Annotated[float | None, Option(
        None, "the RoPE frequency scale", Range(float, 0, _LARGEST), "--rope-freq-scale", "or by its inverse")]
    rope_freq_base: Annotated[float | None, Option(
        None, "the RoPE base", Range(float, 0, 1e30), "--rope-freq-base", "RoPE's base (default: the model's)")]
    yarn_orig_ctx: Annotated[int | None, Option(
        None, "YaRN's original context", Range(int, 0, 1 << 30), "--yarn-orig-ctx",
        "the length that YaRN stretches (default: the model's)")]
    override_kv: Annotated[Mapping[str, Any] | None, Option(
        None, "override_kv", overrides, "--override-kv", "replace metadata; TYPE is int, float, bool or str")]
    lora: Annotated[Path | Sequence[Path] | None, Option(None, "an adapter", paths, "--lora", "apply a LoRA adapter")]
    lora_scaled: Annotated[Mapping[Path, float] | None, Option(
        None, "lora_scaled", scaled_paths, "--lora-scaled", "apply one with a scale")]


class ContextOptions(TypedDict, total=False):
    n_ctx: Annotated[int | Literal["max"], Option(
        UpToTrained(4096), "the context size", context_size, "-c --ctx-size",
        "tokens; 0 is the training length, and max as much of that as fits")]
    type_k: Annotated[str, Option("f16", "a cache type", _TYPE, "-ctk --cache-type-k", f"K's cache type: {_TYPES}")]
    type_v: Annotated[str, Option("f16", "a cache type", _TYPE, "-ctv --cache-type-v", f"V's cache type: {_TYPES}")]
    n_ubatch: Annotated[int, Option(
        512, "the batch size", Range(int, 1, MAX_BATCH), "-ub --ubatch-size", "tokens in a forward pass")]
    attn: Annotated[str, Option(
        "auto", "an attention path", OneOf(MODES), "--attn", f"the attention path: {', '.join(MODES)}")]
    workspace_mib: Annotated[float, Option(
        256, "the attention workspace", Range(float, 0), "--attn-workspace", "the most MiB that attention may use")]
    rotate_kv: Annotated[bool, Option(
        True, "rotate_kv", switch, "--no-kv-rotate", "quantize K and V without the Hadamard rotation")]
    kv_exact: Annotated[int, Option(
        Preferred(128), "the number of exact positions", Range(int, 0, 1 << 30), "--kv-exact",
        "a quantized cache keeps its first 4 and last N or more positions in FP16; 0 is off")]
    n_batch: Annotated[int | None, Option(
        None, "the batch size", Range(int, 1), "-b --batch-size", "an upper limit for -ub")]


class SamplingOptions(TypedDict, total=False):
    temperature: Annotated[float, Option(
        0.8, "the temperature", Range(float, 0), "--temp --temperature", "0 is greedy")]
    top_k: Annotated[int, Option(40, "top-k", Range(int, 0), "--top-k", "0 is off")]
    top_p: Annotated[float, Option(0.95, "top-p", _FRACTION, "--top-p", "1 is off")]
    min_p: Annotated[float, Option(0.05, "min-p", _FRACTION, "--min-p", "0 is off")]
    seed: Annotated[int | None, Option(None, "the seed", Range(int, -1), "-s --seed", "-1, the default, is random")]
    repeat_penalty: Annotated[float, Option(
        1.0, "the repeat penalty", Range(float, 1 / _LARGEST, _LARGEST), "--repeat-penalty",
        "divides the logits of recent tokens")]
    presence_penalty: Annotated[float, Option(
        0.0, "the presence penalty", _PENALTY, "--presence-penalty", "is taken from them")]
    frequency_penalty: Annotated[float, Option(
        0.0, "the frequency penalty", _PENALTY, "--frequency-penalty", "is taken once for each occurrence")]
    repeat_last_n: Annotated[int, Option(
        64, "the number of tokens to penalize", Range(int, -1, 1 << 30), "--repeat-last-n",
        "how many tokens are recent; -1 is all")]
    logit_bias: Annotated[Mapping[int, float] | None, Option(
        None, "the logit bias", biases, "-l --logit-bias", "or TOKEN-BIAS, TOKEN-inf")]
    dry_multiplier: Annotated[float, Option(
        0.0, "the DRY multiplier", Range(float, 0, _LARGEST), "--dry-multiplier",
        "the penalty of a token that would repeat a passage; 0 is off")]
    dry_base: Annotated[float, Option(
        1.75, "the DRY base", Range(float, 0, _LARGEST), "--dry-base", "its factor for each further token")]
    dry_allowed_length: Annotated[int, Option(
        2, "DRY's allowed length", Range(int, 0, 1 << 30), "--dry-allowed-length", "tokens that may repeat freely")]
    dry_penalty_last_n: Annotated[int, Option(
        -1, "DRY's number of tokens", Range(int, -1, 1 << 30), "--dry-penalty-last-n", "how far back; -1 is all")]
    dry_sequence_breakers: Annotated[Sequence[str], Option(
        ("\n", ":", '"', "*"), "sequence breakers", breakers, "--dry-sequence-breaker",
        "texts that end a passage, or none")]


class GenerationOptions(SamplingOptions, total=False):
    max_tokens: Annotated[int | None, Option(
        None, "max_tokens", Range(int, 0), "-n --predict --n-predict",
        "tokens to generate; -1, the default, is to the end")]
    ignore_eos: Annotated[bool, Option(False, "ignore_eos", switch, "--ignore-eos", "never generate an end token")]
    reasoning_budget: Annotated[int | None, Option(
        None, "the reasoning budget", Range(int, -1), "--reasoning-budget",
        "tokens of reasoning, after which it is closed and the answer follows; -1, the default, is no limit")]


class AnswerOptions(GenerationOptions, total=False):
    stop: Annotated[str | Sequence[str] | None, Option(
        None, "stop", texts, "-r --reverse-prompt", "end an answer before this text")]
    schema: Annotated[Mapping[str, Any] | type | None, Option(
        None, "schema", json_schema, "-j --json-schema", "hold answers to this JSON schema")]
    grammar: Annotated[str | None, Option(None, "grammar", text, "--grammar", "or to this grammar, in GBNF")]


class DraftOptions(TypedDict, total=False):
    model_draft: Annotated[Path | None, Option(
        None, "the draft model", path, "-md --model-draft --spec-draft-model",
        "a smaller model with the same vocabulary, or an assistant, to guess ahead")]
    spec_type: Annotated[str | None, Option(
        None, "a kind of draft", OneOf(("none", "ngram", "draft-mtp")), "--spec-type",
        "draft-mtp is the model's own head, the default if it has one; ngram guesses from the text so far; or none")]
    draft_max: Annotated[int, Option(
        15, "the draft's length", Range(int, 0, 255), "--draft-max --draft --draft-n --spec-draft-n-max",
        "the most tokens to guess")]
    draft_p_min: Annotated[float, Option(
        0.5, "draft_p_min", _FRACTION, "--draft-p-min --spec-draft-p-min", "how sure a draft model must be to go on")]


class LLMOptions(PlacementOptions, ModelOptions, ContextOptions, AnswerOptions, DraftOptions, total=False):
    n_parallel: Annotated[int, Option(
        Preferred(4), "n_parallel", Range(int, 1, MAX_PARALLEL), "-np --parallel", "sequences that run side by side")]
    cache_ram: Annotated[int, Option(
        0, "cache_ram", Range(int, -1), "-cram --cache-ram",
        "MiB of host memory for sequences that lose their place in the cache; -1 is no limit")]
    prompt_cache: Annotated[Path | None, Option(
        None, "the prompt cache", path, "--prompt-cache",
        "reuse the prompt that this file holds, and save the new one")]
    prompt_cache_ro: Annotated[bool, Option(
        False, "prompt_cache_ro", switch, "--prompt-cache-ro", "reuse that file, and never write it")]
    chat_template_file: Annotated[Path | None, Option(
        None, "the chat template", path, "--chat-template-file", "a Jinja template in place of the model's")]
    chat_template_kwargs: Annotated[Mapping[str, Any] | None, Option(
        None, "chat_template_kwargs", json_object, "--chat-template-kwargs", "variables for the template, as JSON")]
    pooling: Annotated[str | None, Option(
        None, "a kind of pooling", OneOf(("mean", "cls", "last", "rank")), "--pooling",
        "how a text's hidden states become its embedding: mean, cls or last (default: the model's, or mean)")]
    embeddings: Annotated[bool, Option(
        True, "embeddings", switch, "--embeddings --embedding",
        "embed with a model that was not made for it, such as a chat model")]
# fmt: on


@cache
def table(group: Any = LLMOptions) -> dict[str, Option]:
    return {name: hint.__metadata__[0] for name, hint in get_type_hints(group, include_extras=True).items()}


def default(name: str) -> Any:
    return table()[name].default


def checked(group: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """All options of `group`, with the defaults of those that are not `given`."""
    known = table(group)
    for name in given.keys() - known.keys():
        close = difflib.get_close_matches(name, known, 1)
        raise Error(f"there is no option {name!r}; {f'did you mean {close[0]}?' if close else 'see docs/python.md'}")
    return {name: option.checked(given[name]) if name in given else option.default for name, option in known.items()}


def within(group: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in table(group)}
