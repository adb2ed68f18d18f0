"""The options of one answer: sampling, its limits and its format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from syclama.options import checks
from syclama.options.base import Options, option
from syclama.options.checks import LARGEST_FACTOR, Range

_FRACTION = Range(float, 0, 1)
_PENALTY = Range(float, -LARGEST_FACTOR, LARGEST_FACTOR)


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    """How a token is chosen from the logits. The samplers are llama.cpp's."""

    temperature: float = option(
        0.8,
        label="the temperature",
        check=Range(float, 0),
        flags="--temp --temperature",
        help="the temperature; 0 is greedy",
    )
    top_k: int = option(
        40,
        label="top-k",
        check=Range(int, 0),
        flags="--top-k",
        help="keep this many of the likeliest tokens; 0 is off",
    )
    top_p: float = option(
        0.95,
        label="top-p",
        check=_FRACTION,
        flags="--top-p",
        help="keep the likeliest tokens up to this probability; 1 is off",
    )
    min_p: float = option(
        0.05,
        label="min-p",
        check=_FRACTION,
        flags="--min-p",
        help="keep tokens at least this likely, relative to the best; 0 is off",
    )
    seed: int | None = option(
        None,
        label="the seed",
        check=Range(int, -1),
        flags="-s --seed",
        help="the random seed; -1, the default, is a random one",
    )
    repeat_penalty: float = option(
        1.0,
        label="the repeat penalty",
        check=Range(float, 1 / LARGEST_FACTOR, LARGEST_FACTOR),
        flags="--repeat-penalty",
        help="divides the logits of recent tokens",
    )
    presence_penalty: float = option(
        0.0,
        label="the presence penalty",
        check=_PENALTY,
        flags="--presence-penalty",
        help="subtracted from the logits of recent tokens",
    )
    frequency_penalty: float = option(
        0.0,
        label="the frequency penalty",
        check=_PENALTY,
        flags="--frequency-penalty",
        help="subtracted once for each recent occurrence of a token",
    )
    repeat_last_n: int = option(
        64,
        label="the number of tokens to penalize",
        check=Range(int, -1, 1 << 30),
        flags="--repeat-last-n",
        help="how many tokens are recent; -1 is all",
    )
    logit_bias: Mapping[int, float] | None = option(
        None,
        label="the logit bias",
        check=checks.logit_biases,
        flags="-l --logit-bias",
        help="add to a token's logit; TOKEN-BIAS subtracts, and TOKEN-inf bans it",
    )
    dry_multiplier: float = option(
        0.0,
        label="the DRY multiplier",
        check=Range(float, 0, LARGEST_FACTOR),
        flags="--dry-multiplier",
        help="the penalty of a token that would repeat a passage; 0 is off",
    )
    dry_base: float = option(
        1.75,
        label="the DRY base",
        check=Range(float, 0, LARGEST_FACTOR),
        flags="--dry-base",
        help="the penalty grows by this factor for each further repeated token",
    )
    dry_allowed_length: int = option(
        2,
        label="DRY's allowed length",
        check=Range(int, 0, 1 << 30),
        flags="--dry-allowed-length",
        help="tokens that may repeat freely",
    )
    dry_penalty_last_n: int = option(
        -1,
        label="DRY's number of tokens",
        check=Range(int, -1, 1 << 30),
        flags="--dry-penalty-last-n",
        help="how many tokens DRY looks back; -1 is all",
    )
    dry_sequence_breakers: tuple[str, ...] = option(
        ("\n", ":", '"', "*"),
        label="sequence breakers",
        check=checks.sequence_breakers,
        flags="--dry-sequence-breaker",
        help="texts that end a passage, or none",
    )


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(SamplingOptions):
    """The sampling options, and the limits on an answer's length. Each request may set its own."""

    max_tokens: int | None = option(
        None,
        label="max_tokens",
        check=Range(int, 0),
        flags="-n --predict --n-predict",
        help="tokens to generate; -1, the default, is to the end",
    )
    ignore_eos: bool = option(
        False,
        label="ignore_eos",
        check=checks.switch,
        flags="--ignore-eos",
        help="never generate an end token",
    )
    reasoning_budget: int | None = option(
        None,
        label="the reasoning budget",
        check=Range(int, -1),
        flags="--reasoning-budget",
        help="tokens of reasoning, after which it is closed and the answer follows; -1, the default, is no limit",
    )


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(GenerationOptions):
    """The generation options, and what an answer's text must keep to."""

    stop: tuple[str, ...] | None = option(
        None,
        label="stop",
        check=checks.texts,
        flags="-r --reverse-prompt",
        help="end an answer before this text",
    )
    schema: Mapping[str, Any] | None = option(
        None,
        label="schema",
        check=checks.json_schema,
        flags="-j --json-schema",
        help="hold answers to this JSON schema",
    )
    grammar: str | None = option(
        None,
        label="grammar",
        check=checks.text,
        flags="--grammar",
        help="hold answers to this grammar, in GBNF",
    )
