"""What the bodies of all protocols share. A null counts as missing."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from syclama import options
from syclama.server.errors import Refusal

MAX_CHOICES = 16
_MOST_FIELDS, _MOST_BIASES = 256, 1 << 18
# Parsing holds Python's lock, so what would take long is refused by counting.
_MOST_CONTAINERS, _MOST_ITEMS = 300_000, 1_200_000
Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]
Token = Annotated[int, Field(ge=0, lt=1 << 31)]
Stop = Annotated[str, Field(max_length=256)]
Stops = Stop | Annotated[Many[Stop], Field(max_length=32)]
Name = Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
Json = dict[str, Any]
# Settings of llama.cpp's that we lack, at the values with which they do nothing.
_NEUTRAL = dict.fromkeys(("typical_p", "tfs_z", "top_n_sigma", "dynatemp_exponent", "repetition_penalty"), (1, -1))


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")
    # Fields that we do not read, and that would not change the answer.
    HARMLESS: ClassVar[str] = "cache_control"

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if isinstance(given, dict) and len(given) > _MOST_FIELDS:
            raise ValueError(f"it has more than {_MOST_FIELDS} fields")
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    def unheeded(self) -> Iterator[str]:
        """The fields, here or deeper, that ask for something which we do not do."""
        for name, value in (self.model_extra or {}).items():
            if value and name not in self.HARMLESS.split() and value not in _NEUTRAL.get(name, ()):
                yield name
        for name, value in vars(self).items():
            parts = value if isinstance(value, list) and value and isinstance(value[0], Body) else [value]
            yield from (f"{name}.{inner}" for part in parts if isinstance(part, Body) for inner in part.unheeded())


class Sampling(Body):
    """Every generating route takes these, whatever its protocol says."""

    HARMLESS = "model user metadata store service_tier prompt_cache_key prompt_cache_retention safety_identifier "
    HARMLESS += "cache_control client_metadata include prediction cache_prompt id_slot n_keep stream_options"
    stream: bool = False
    return_progress: bool = False
    timings_per_token: bool = False
    n_predict: int | None = Field(None, ge=-2)
    ignore_eos: bool = False
    logit_bias: Json | list[Any] = {}
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 64)
    temperature: float | None = None
    top_k: int | None = Field(None, ge=-1, lt=1 << 31)
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: Many[Stop] | None = None
    grammar: str | None = None
    json_schema: Json | None = None
    chat_template_kwargs: Json = {}

    def _biases(self) -> dict[int, float]:
        """OpenAI maps tokens to numbers. llama.cpp also takes pairs, and false for never."""
        if len(self.logit_bias) > _MOST_BIASES:
            raise Refusal(400, f"logit_bias has more than {_MOST_BIASES} entries", "logit_bias")
        biases = {}
        for pair in self.logit_bias.items() if isinstance(self.logit_bias, dict) else self.logit_bias:
            match pair:
                case [int() | str() as token, int() | float() as bias] if (
                    str(token).isdecimal() and len(str(token)) < 10 and abs(bias) <= 100
                ):
                    biases[int(token)] = float("-inf") if bias is False else bias
                case _:
                    raise Refusal(400, "logit_bias should give tokens a bias from -100 to 100", "logit_bias")
        return biases

    def common(self, max_tokens: int | None, stop: Any, schema: Json | None = None) -> Json:
        """The fields of any request."""
        generation = self.model_dump(include=set(options.table(options.SamplingOptions)), exclude_none=True)
        generation["logit_bias"] = self._biases()
        generation |= {"top_k": 0} if self.top_k == -1 else {}
        generation |= {"seed": self.seed % (1 << 64)} if self.seed is not None and self.seed != -1 else {}
        generation |= {"ignore_eos": True} if self.ignore_eos else {}
        if (limit := self.n_predict if max_tokens is None else max_tokens) is not None:
            generation["max_tokens"] = None if limit < 0 else limit
        schema = self.json_schema if schema is None else schema
        return {"generation": generation, "stop": stop, "schema": schema, "grammar": self.grammar}


Kind = TypeVar("Kind", bound=Body)


def parse(kind: type[Kind], body: bytes) -> Kind:
    if body.count(b"[") + body.count(b"{") > _MOST_CONTAINERS or body.count(b",") > _MOST_ITEMS:
        raise Refusal(400, f"the body has more than {_MOST_CONTAINERS:,} brackets or {_MOST_ITEMS:,} commas")
    try:
        return kind.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        # Where a field has several forms, the one that matched furthest says most.
        fault = max(error.errors(include_url=False, include_input=False)[:8], key=lambda each: len(each["loc"]))
        place = ".".join(str(step) for step in fault["loc"] if "[" not in str(step))[:200]
        raise Refusal(400, f"{place or 'the body'}: {fault['msg']}", place or None) from None
