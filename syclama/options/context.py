"""The options of a context: its length, its cache and its batches."""

from dataclasses import dataclass

from dequant import CACHE_FORMATS
from graphs.attention import MODES
from syclama.options import checks
from syclama.options.base import Options, option
from syclama.options.checks import OneOf, Range, UpTo

MAX_BATCH = 1 << 15
DEFAULT_N_CTX = 4096
DEFAULT_N_UBATCH = 512
LARGEST_DEFAULT_N_UBATCH = 4096
LARGEST_STREAMED_N_UBATCH = 8192  # The default goes up to this if streaming the weights is what takes the time.
DEFAULT_KV_EXACT = 128
_CACHE_TYPE = OneOf(CACHE_FORMATS)
INT8_PREFILL_MODES = ("auto", "on", "off")
_CACHE_TYPES = ", ".join(CACHE_FORMATS)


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
