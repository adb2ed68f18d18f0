"""The groups of options. Each field is a keyword in Python and a flag of the commands, mostly llama.cpp's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dequant import CACHE_FORMATS
from graphs.attention import MODES
from syclama.options import checks
from syclama.options.base import Options, option
from syclama.options.checks import LARGEST_FACTOR, FilePath, OneOf, Range, UpTo
from syclama.options.tensor_overrides import tensor_overrides

MAX_BATCH = 1 << 15
MAX_PARALLEL = 256
MAX_RANKS = 64
DEFAULT_N_CTX = 4096
DEFAULT_N_UBATCH = 512
LARGEST_DEFAULT_N_UBATCH = 4096
LARGEST_STREAMED_N_UBATCH = 8192  # The default goes up to this if streaming the weights is what takes the time.
DEFAULT_KV_EXACT = 128
DEFAULT_N_PARALLEL = 4

_FRACTION = Range(float, 0, 1)
_PENALTY = Range(float, -LARGEST_FACTOR, LARGEST_FACTOR)
_CACHE_TYPE = OneOf(CACHE_FORMATS)
INT8_PREFILL_MODES = ("auto", "on", "off")
_CACHE_TYPES = ", ".join(CACHE_FORMATS)


@dataclass(frozen=True, kw_only=True)
class PlacementOptions(Options):
    """Which devices run the model, and how it is divided among them."""

    # It is a name, a list of names with commas between them, or an open `Device`.
    device: Any = option(
        None,
        label="the device",
        check=checks.anything,
        flags="-dev --device",
        help="SYCL0, SYCL1, ..., cpu or gpu, or several with commas between them (default: the best)",
    )
    threads: int | None = option(
        None,
        label="the number of threads",
        check=Range(int, -1),
        flags="-t --threads",
        help="threads of the CPU device's kernels (default: its cores)",
    )
    fit: bool = option(
        True,
        label="fit",
        check=checks.on_or_off,
        flags="-fit --fit",
        help="keep in host memory what the card has no room for, unless other flags place the model",
    )
    n_gpu_layers: int | None = option(
        None,
        label="the number of layers",
        check=checks.gpu_layers,
        flags="-ngl --gpu-layers --n-gpu-layers",
        help="the last N layers run on the device, and the others on the CPU; or all or auto (default: auto)",
    )
    cpu_moe: bool = option(
        False,
        label="cpu_moe",
        check=checks.switch,
        flags="-cmoe --cpu-moe",
        help="keep the experts on the CPU",
    )
    n_cpu_moe: int = option(
        0,
        label="the number of layers",
        check=Range(int, 0),
        flags="-ncmoe --n-cpu-moe",
        help="keep the experts of the first N layers on the CPU",
    )
    n_cpu_ffn: int = option(
        0,
        label="the number of layers",
        check=Range(int, 0),
        flags="-ncffn --n-cpu-ffn",
        help="keep the dense feed-forward weights of the first N layers on the CPU",
    )
    override_tensor: Any = option(
        None,
        label="override_tensor",
        check=tensor_overrides,
        flags="-ot --override-tensor",
        help="keep the tensors whose names match a regular expression on the CPU, or with =SYCL0 on the card",
    )
    op_offload: bool = option(
        True,
        label="op_offload",
        check=checks.switch,
        flags="--no-op-offload",
        help="let the CPU multiply the weights in host memory in large batches too, and never stream them to the card",
    )
    op_offload_min_batch: int | None = option(
        None,
        label="the smallest streamed batch",
        check=Range(int, 1),
        flags="--op-offload-min-batch",
        help="stream weights in host memory to the card for batches of at least N tokens (default: where the "
        "measured link is faster than the CPU)",
    )
    split_mode: str | None = option(
        None,
        label="a split mode",
        check=OneOf(("none", "layer", "tensor", "context")),
        flags="-sm --split-mode",
        help="how devices divide the model: layer gives each some layers, tensor splits heads and feed-forward "
        "columns, context splits the cache's positions, and none uses one device",
    )
    tensor_split: Sequence[float] | str | None = option(
        None,
        label="the tensor split",
        check=checks.shares,
        flags="-ts --tensor-split",
        help="each device's share of the layers, such as 3,1 (default: by free memory)",
    )
    main_gpu: int = option(
        0,
        label="the main GPU",
        check=Range(int, 0),
        flags="-mg --main-gpu",
        help="with -sm none, the index of the card to use",
    )
    ranks: int | None = option(
        None,
        label="the number of ranks",
        check=Range(int, 1, MAX_RANKS),
        flags="--ranks",
        help="start this many ranks on one device",
    )


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """How the model's file is read: with other RoPE settings or metadata, with LoRA adapters, and mapped or not."""

    rope_scaling: str | None = option(
        None,
        label="a RoPE scaling",
        check=OneOf(("none", "linear", "yarn")),
        flags="--rope-scaling",
        help="none, linear or yarn (default: the model's, or linear)",
    )
    rope_scale: float | None = option(
        None,
        label="the RoPE scale",
        check=Range(float, 0, LARGEST_FACTOR),
        flags="--rope-scale",
        help="stretch the context by this factor",
    )
    rope_freq_scale: float | None = option(
        None,
        label="the RoPE frequency scale",
        check=Range(float, 0, LARGEST_FACTOR),
        flags="--rope-freq-scale",
        help="stretch the context by the inverse of this factor",
    )
    rope_freq_base: float | None = option(
        None,
        label="the RoPE base",
        check=Range(float, 0, 1e30),
        flags="--rope-freq-base",
        help="RoPE's base (default: the model's)",
    )
    yarn_orig_ctx: int | None = option(
        None,
        label="YaRN's original context",
        check=Range(int, 0, 1 << 30),
        flags="--yarn-orig-ctx",
        help="the length that YaRN stretches (default: the model's)",
    )
    override_kv: Mapping[str, Any] | None = option(
        None,
        label="override_kv",
        check=checks.metadata_overrides,
        flags="--override-kv",
        help="replace metadata; TYPE is int, float, bool or str",
    )
    lora: tuple[FilePath, ...] | None = option(
        None,
        label="an adapter",
        check=checks.paths,
        flags="--lora",
        help="apply a LoRA adapter",
    )
    lora_scaled: tuple[tuple[FilePath, float], ...] | None = option(
        None,
        label="lora_scaled",
        check=checks.scaled_paths,
        flags="--lora-scaled",
        help="apply a LoRA adapter with a scale",
    )
    load_mode: str | None = option(
        None,
        label="a load mode",
        check=OneOf(("auto", "mmap", "none")),
        flags="-lm --load-mode",
        help="the CPU's weights stay mapped from the file: mmap, none, or auto for those that do not fit in memory "
        "(default: auto)",
    )


@dataclass(frozen=True, kw_only=True)
class ContextOptions(Options):
    """The size and the types of the KV cache, the batch size, the attention path, and the precision of prefill."""

    # None stands for `DEFAULT_N_CTX`, or for the training length if that is less.
    n_ctx: int | UpTo | None = option(
        None,
        label="the context size",
        check=checks.context_size,
        flags="-c --ctx-size",
        help="tokens; 0 is the training length, and max as much of that as fits",
    )
    type_k: str = option(
        "f16",
        label="a cache type",
        check=_CACHE_TYPE,
        flags="-ctk --cache-type-k",
        help=f"K's cache type: {_CACHE_TYPES}",
    )
    type_v: str = option(
        "f16",
        label="a cache type",
        check=_CACHE_TYPE,
        flags="-ctv --cache-type-v",
        help=f"V's cache type: {_CACHE_TYPES}",
    )
    # None stands for `DEFAULT_N_UBATCH`, or where more is faster for what fits, up to `LARGEST_DEFAULT_N_UBATCH`.
    n_ubatch: int | None = option(
        None,
        label="the batch size",
        check=Range(int, 1, MAX_BATCH),
        flags="-ub --ubatch-size",
        help="the most tokens in one forward pass (default: what fits, up to 4096 on a GPU, 8192 if it streams "
        "much, and 2048 on a CPU)",
    )
    attn: str = option(
        "auto",
        label="an attention path",
        check=OneOf(MODES),
        flags="--attn",
        help=f"the attention path: {', '.join(MODES)}",
    )
    workspace_mib: float = option(
        256,
        label="the attention workspace",
        check=Range(float, 0),
        flags="--attn-workspace",
        help="the most MiB that attention may use",
    )
    rotate_kv: bool = option(
        True,
        label="rotate_kv",
        check=checks.switch,
        flags="--no-kv-rotate",
        help="quantize K and V without the Hadamard rotation",
    )
    # These positions are the cache's "exact ends". None stands for `DEFAULT_KV_EXACT`, if that costs little memory.
    kv_exact: int | None = option(
        None,
        label="the number of exact positions",
        check=Range(int, 0, 1 << 30),
        flags="--kv-exact",
        help="a quantized cache keeps its first 4 and last N or more positions in FP16; 0 is off",
    )
    n_batch: int | None = option(
        None,
        label="the batch size",
        check=Range(int, 1),
        flags="-b --batch-size",
        help="an upper limit for -ub",
    )
    int8_prefill: str = option(
        "auto",
        label="an int8 prefill mode",
        check=OneOf(INT8_PREFILL_MODES),
        flags="--int8-prefill",
        help="prefill in 8-bit integers: on, off, or auto for where it is faster and costs little accuracy",
    )
    moe_cache_mib: int | None = option(
        None,
        label="the size of the expert cache",
        check=Range(int, 0, 1 << 30),
        flags="--moe-cache-mib",
        help="MiB on the card for recently used experts that live on the CPU; 0 is off (default: what is left)",
    )
    fit_target: tuple[int, ...] | None = option(
        None,
        label="the margin in MiB",
        check=checks.margins,
        flags="-fitt --fit-target",
        help="MiB to leave free, or a list with one for each card (default: 512, or 5%% of what the weights leave)",
    )
    fit_ctx: int = option(
        DEFAULT_N_CTX,
        label="the shortest context",
        check=Range(int, 1, checks.LONGEST_CONTEXT),
        flags="-fitc --fit-ctx",
        help="a context that is sized to fit has at least this many tokens, even if weights must leave the card",
    )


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


@dataclass(frozen=True, kw_only=True)
class DraftOptions(Options):
    """Speculative decoding: where draft tokens come from, and how many."""

    model_draft: FilePath | None = option(
        None,
        label="the draft model",
        check=checks.path,
        flags="-md --model-draft --spec-draft-model",
        help="a smaller model with the same vocabulary, an assistant or a DFlash drafter, to guess ahead",
    )
    spec_type: str | None = option(
        None,
        label="a kind of draft",
        check=OneOf(("none", "ngram", "draft-mtp", "draft-dflash", "draft-dflash2")),
        flags="--spec-type",
        help="draft-mtp is the model's own head, the default if it has one; ngram guesses from the text so "
        "far; draft-dflash is the drafter of -md, as it is by default; or none",
    )
    draft_max: int = option(
        15,
        label="the draft's length",
        check=Range(int, 0, 255),
        flags="--draft-max --draft --draft-n --spec-draft-n-max",
        help="the most tokens to guess",
    )
    draft_p_min: float = option(
        0.0,
        label="draft_p_min",
        check=_FRACTION,
        flags="--draft-p-min --spec-draft-p-min",
        help="how sure a draft model must be of each guess; drafts also end where they stop paying",
    )


@dataclass(frozen=True, kw_only=True)
class ImageOptions(Options):
    """The projector, which is the file of the model's image encoder, and the size of images."""

    mmproj: FilePath | None = option(
        None,
        label="the projector",
        check=checks.path,
        flags="-mm --mmproj",
        help="the model's projector, which lets it take images (default: that of the model's repository)",
    )
    no_mmproj: bool = option(
        False,
        label="no_mmproj",
        check=checks.switch,
        flags="--no-mmproj --no-mmproj-auto",
        help="take text only: neither fetch nor load a projector",
    )
    mmproj_offload: bool = option(
        True,
        label="mmproj_offload",
        check=checks.switch,
        flags="--no-mmproj-offload",
        help="encode images on the CPU, and leave the card's memory to the model",
    )
    image_max_tokens: int | None = option(
        None,
        label="the most tokens of an image",
        check=Range(int, 1, MAX_BATCH),
        flags="--image-max-tokens",
        help="scale an image down to at most this many tokens (default: the model's)",
    )


@dataclass(frozen=True, kw_only=True)
class LoadOptions(PlacementOptions, ModelOptions, ContextOptions):
    """All keywords of `syclama.load`. Those of a context only say what to leave room for."""


@dataclass(frozen=True, kw_only=True)
class LLMOptions(LoadOptions, AnswerOptions, DraftOptions, ImageOptions):
    """All keywords of `syclama.LLM`."""

    # None stands for `DEFAULT_N_PARALLEL`, or for more with an encoder, whose texts are short.
    n_parallel: int | None = option(
        None,
        label="n_parallel",
        check=Range(int, 1, MAX_PARALLEL),
        flags="-np --parallel",
        help="sequences that run side by side",
    )
    cache_ram: int | UpTo = option(
        0,
        label="cache_ram",
        check=checks.host_memory_size,
        flags="-cram --cache-ram",
        help="MiB of host memory for sequences that lose their place in the cache; -1 is no limit",
    )
    prompt_cache: FilePath | None = option(
        None,
        label="the prompt cache",
        check=checks.path,
        flags="--prompt-cache",
        help="keep prompts for later runs: many in a folder, which exists or ends in a slash, or else one in a file",
    )
    prompt_cache_size: int = option(
        16384,
        label="the size of the prompt cache",
        check=Range(int, 1),
        flags="--prompt-cache-size",
        help="MiB that a prompt cache folder may take; the least recently used prompts make room",
    )
    prompt_cache_ro: bool = option(
        False,
        label="prompt_cache_ro",
        check=checks.switch,
        flags="--prompt-cache-ro",
        help="reuse the prompt cache, and never write it",
    )
    chat_template_file: FilePath | None = option(
        None,
        label="the chat template",
        check=checks.path,
        flags="--chat-template-file",
        help="a Jinja template in place of the model's",
    )
    chat_template_kwargs: Mapping[str, Any] | None = option(
        None,
        label="chat_template_kwargs",
        check=checks.json_object,
        flags="--chat-template-kwargs",
        help="variables for the template, as JSON",
    )
    pooling: str | None = option(
        None,
        label="a kind of pooling",
        check=OneOf(("mean", "cls", "last", "rank")),
        flags="--pooling",
        help="how a text's hidden states become its embedding: mean, cls or last (default: the model's, or mean)",
    )
    embeddings: bool = option(
        True,
        label="embeddings",
        check=checks.switch,
        flags="--embeddings --embedding",
        help="embed with a model that was not made for it, such as a chat model",
    )
