"""Defines the request fields that every generating route takes, whatever its protocol: ours, llama.cpp's and vLLM's.

In a body's class, `IGNORED_FIELDS` are accepted and not read, and `SUPPORTED_VALUES` are accepted only with the listed
values.
"""

import json
import math
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from syclama.options import SamplingOptions
from syclama.server.bodies import Body, Json, ListOf, Stop, name_set
from syclama.server.errors import HttpError
from syclama.tokenizer import Tokenizer

_MAX_BIASES = 1 << 18
_MAX_BIASED_CHARACTERS = 1 << 16
_RANDOM_SEEDS = (-1, 0xFFFFFFFF)  # llama.cpp keeps -1 in 32 bits, and its clients send that back.

# These are our samplers, in the order in which they run, with the options that turn each one off.
_SAMPLERS: dict[str, Json] = {
    "penalties": {"repeat_last_n": 0},
    "dry": {"dry_multiplier": 0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "temperature": {"temperature": 1},
}
_SAMPLER_SPELLINGS = {"e": "penalties", "d": "dry", "k": "top_k", "p": "top_p", "m": "min_p", "t": "temperature"}
_SAMPLER_SPELLINGS |= {"nucleus": "top_p", "temp": "temperature"}
# These do nothing at the only settings that we accept for them, so their place in the order does not matter.
_NO_OP_SAMPLERS = name_set("top_n_sigma s typ_p typical_p typical typ y tfs_z f xtc x adaptive_p a")

_LLAMA_CPP_IGNORED = name_set(
    "id_slot slot_id n_keep n_discard n_cache_reuse t_max_prompt_ms verbose sse_ping_interval backend_sampling "
    "penalize_nl reasoning_control speculative speculative.n_max speculative.n_min speculative.p_min speculative.type "
    # Each of these only tunes a sampler that must be off.
    "mirostat_tau mirostat_eta xtc_threshold dynatemp_exponent adaptive_decay"
)
_LLAMA_CPP_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "typical_p": (1,),
    "typ_p": (1,),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "xtc_probability": (0,),
    "dynatemp_range": (0,),
    "mirostat": (0,),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "n_indent": (0,),
    "t_max_predict_ms": (-1, 0),
    "post_sampling_probs": (False,),
    "lora": ([],),
    "image_data": ([],),
    "grammar_lazy": (False,),
    "grammar_triggers": ([],),
    "preserved_tokens": ([],),
    "generation_prompt": ("",),
    "reasoning_format": ("auto", "deepseek"),
    "reasoning_budget": (-1,),
    "reasoning_budget_tokens": (-1,),
    "thinking_budget_tokens": (-1,),
    "reasoning_budget_message": ("",),
    "parse_tool_calls": (True,),
}
_VLLM_IGNORED = name_set("priority request_id session_id stream_interval guided_decoding_backend")
_VLLM_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "use_beam_search": (False,),
    "early_stopping": (False,),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "include_stop_str_in_output": (False,),
    "include_reasoning": (True,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True, False),  # Special tokens are skipped.
    "truncate_prompt_tokens": (),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "thinking_token_budget": (-1,),
    "echo": (False,),
    "n": (1,),
}


def _parse_if_text(given: Any) -> Any:
    return json.loads(given) if isinstance(given, str) else given


SchemaOrJsonText = Annotated[Json, BeforeValidator(_parse_if_text)]
Choices = Annotated[ListOf[str], Field(min_length=1, max_length=10_000)]


class StructuredOutputs(Body):
    """vLLM's clients ask for constrained decoding with this object."""

    IGNORED_FIELDS = name_set("disable_fallback")
    SUPPORTED_VALUES = {"disable_any_whitespace": (False,), "disable_additional_properties": (False,)}
    schema_: SchemaOrJsonText | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


def _regex_of_choices(choices: list[str] | None) -> str | None:
    """Return a regular expression that matches exactly the given texts."""
    if choices is None:
        return None
    # Every dialect reads an escape by number in the same way.
    escaped = (re.sub(r"[^\w\x80-\U0010ffff]", lambda sign: f"\\x{ord(sign[0]):02x}", each) for each in choices)
    return f"({'|'.join(escaped)})"


class SamplingBody(Body):
    """The base of each body that asks for generated text."""

    IGNORED_FIELDS = _LLAMA_CPP_IGNORED | _VLLM_IGNORED
    IGNORED_FIELDS |= name_set("model user metadata store service_tier safety_identifier stream_options cache_control")
    IGNORED_FIELDS |= name_set("prompt_cache_key prompt_cache_retention prompt_cache_options keep_alive")
    SUPPORTED_VALUES = _LLAMA_CPP_SUPPORTED_VALUES | _VLLM_SUPPORTED_VALUES

    stream: bool = False
    return_progress: bool = False
    timings_per_token: bool = False
    cache_prompt: bool = True
    n_predict: int | None = Field(None, ge=-2)
    ignore_eos: bool | None = None
    logit_bias: Json | list[Any] = {}
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 64)
    temperature: float | None = None
    top_k: int | None = Field(None, ge=-1, lt=1 << 31)
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: ListOf[Stop] | None = None
    samplers: Stop | Annotated[ListOf[Stop], Field(max_length=32)] | None = None
    grammar: str | None = None
    json_schema: Json | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: SchemaOrJsonText | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    chat_template_kwargs: Json = {}

    def _logit_biases(self, tokenizer: Tokenizer) -> dict[int, float]:
        """OpenAI maps tokens to numbers. llama.cpp also takes pairs, a text for all its tokens, and false for never."""
        if len(self.logit_bias) > _MAX_BIASES:
            raise HttpError(400, f"logit_bias has more than {_MAX_BIASES} entries", "logit_bias")
        pairs = self.logit_bias
        if isinstance(pairs, dict):
            pairs = [(int(key) if re.fullmatch(r"-?[0-9]{1,18}", key) else key, bias) for key, bias in pairs.items()]
        biases: dict[int, float] = {}
        n_characters = 0
        for pair in pairs:
            match pair:
                case [int() | str() as target, int() | float() as bias] if bias is not True and abs(bias) <= 100:
                    pass
                case _:
                    raise HttpError(400, "logit_bias should give tokens or texts a bias from -100 to 100", "logit_bias")
            if isinstance(target, str):
                n_characters += max(len(target), 1)
            if n_characters > _MAX_BIASED_CHARACTERS:
                raise HttpError(400, f"logit_bias has more than {_MAX_BIASED_CHARACTERS} characters", "logit_bias")
            tokens = tokenizer.encode(target, bos=False) if isinstance(target, str) else [target]
            for token in tokens:
                biases[token] = biases.get(token, 0) + (-math.inf if bias is False else bias)
        return biases

    def _no_op_samplers(self) -> frozenset[str]:
        return _NO_OP_SAMPLERS

    def _samplers_turned_off(self) -> Json:
        """Return the options that turn off each sampler that llama.cpp's field `samplers` does not list."""
        if self.samplers is None:
            return {}
        # In a string such as "kpt", each letter names a sampler.
        spelled = (name.replace("-", "_") for name in self.samplers)
        listed = [_SAMPLER_SPELLINGS.get(name, name) for name in spelled if name not in self._no_op_samplers()]
        if listed != [name for name in _SAMPLERS if name in listed]:
            raise HttpError(400, f"samplers can only be some of {', '.join(_SAMPLERS)}, in that order", "samplers")
        options: Json = {}
        for name, turning_off in _SAMPLERS.items():
            if name not in listed:
                options |= turning_off
        return options

    def _generation_options(self, tokenizer: Tokenizer, max_tokens: int | None) -> Json:
        """Return the `GenerationOptions` that the request sets."""
        generation = self.model_dump(include={*SamplingOptions.declarations(), "ignore_eos"}, exclude_none=True)
        generation["logit_bias"] = self._logit_biases(tokenizer)
        if self.top_k == -1:
            generation["top_k"] = 0
        if self.seed is not None:
            generation["seed"] = -1 if self.seed in _RANDOM_SEEDS else self.seed % (1 << 64)
        if self.repetition_penalty is not None and self.repeat_penalty is None:
            generation["repeat_penalty"] = self.repetition_penalty
            if self.repetition_penalty != 1:
                generation.setdefault("repeat_last_n", -1)  # vLLM's penalty sees the whole text.
        limit = self.n_predict if max_tokens is None else max_tokens
        if limit is not None:
            generation["max_tokens"] = None if limit < 0 else limit
        return generation | self._samplers_turned_off()

    def _constraint(self, schema: Json | None) -> Json:
        """Return the request's schema, grammar or regex as a dict of one item, or an empty one if it has none."""
        structured = self.structured_outputs
        # This maps each place where a constraint may be given to its kind and its value.
        offers: dict[str, tuple[str, Any]] = {
            "the response format": ("schema", schema),
            "json_schema": ("schema", self.json_schema),
            "guided_json": ("schema", self.guided_json),
            "structured_outputs.json": ("schema", structured.schema_),
            "structured_outputs.json_object": ("schema", {"type": "object"} if structured.json_object else None),
            "grammar": ("grammar", self.grammar or None),
            "guided_grammar": ("grammar", self.guided_grammar or None),
            "structured_outputs.grammar": ("grammar", structured.grammar or None),
            "guided_regex": ("regex", self.guided_regex),
            "structured_outputs.regex": ("regex", structured.regex),
            "guided_choice": ("regex", _regex_of_choices(self.guided_choice)),
            "structured_outputs.choice": ("regex", _regex_of_choices(structured.choice)),
        }
        given = {name: (kind, value) for name, (kind, value) in offers.items() if value is not None}
        constraints = list(given.values())
        if any(constraint != constraints[0] for constraint in constraints):
            raise HttpError(400, f"an answer can keep to only one of {' and '.join(given)}", list(given)[-1])
        return dict(constraints)

    def request_fields(
        self, tokenizer: Tokenizer, max_tokens: int | None, stop: Any, schema: Json | None = None
    ) -> Json:
        """Return the keywords of the library's `Request`. The arguments come from the protocol's own fields."""
        fields = {"generation": self._generation_options(tokenizer, max_tokens), "stop": stop}
        return fields | {"cache_prompt": self.cache_prompt} | self._constraint(schema)
