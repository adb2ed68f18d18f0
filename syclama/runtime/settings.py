"""The settings from which a context's memory is planned: the user's options, resolved to numbers and formats."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from dequant import Format, cache_format
from graphs.attention import Policy
from sycl_backend import ceil_div
from syclama.layers.block_drafter import BlockDrafter
from syclama.layers.network import Network
from syclama.notices import note
from syclama.options import (
    DEFAULT_KV_EXACT,
    DEFAULT_N_CTX,
    DEFAULT_N_UBATCH,
    LARGEST_STREAMED_N_UBATCH,
    MAX_BATCH,
    ContextOptions,
    UpTo,
)
from syclama.runtime.batch import padded_count
from syclama.runtime.encoder import EncoderPlan

# A draft head attends with a few queries at a time, so it needs only small batches and little workspace.
_HEAD_BATCH = 128
_HEAD_WORKSPACE_MIB = 16
# Beside its rows, a block may take this much of the cache: a copy of a shared page, and the rest of its own last one.
_ROOM_BESIDE_BLOCK = 128
_SHARED_PREFILL_DIVISOR = 4


@dataclass(frozen=True)
class ContextSettings:
    """The cache, the batches and the drafts of one context."""

    n_ctx: int
    type_k: Format
    type_v: Format
    n_ubatch: int
    policy: Policy  # It names the attention path, and limits its workspace.
    rotate_kv: bool
    int8_prefill: str  # This is "auto", "on" or "off". int8_rule.py says what each allows.
    # A quantized cache keeps its first 4 and its last `kv_exact` positions in FP16. These are its "exact ends".
    kv_exact: int = 0
    # This many sequences run side by side, and the cache keeps finished ones for reuse. 0 stands for a context that
    # has one sequence and keeps no other, which takes less memory than one slot.
    n_slots: int = 0
    n_draft: int = 0  # A draft has at most this many tokens.
    n_guesses: int = 0  # A draft head takes back up to this many of its own latest positions.
    head: Network | None = None  # A draft head or a block drafter runs on the same device, from hidden states.
    tapped_layers: tuple[int, ...] = ()  # A block drafter reads the inputs of these layers.
    draft: Network | None = None  # A whole smaller model may draft instead.
    image_plan: EncoderPlan | None = None  # An image encoder's memory does not depend on the other settings.
    is_drafter: bool = False  # This is the context of such a head or model.
    max_shared_prefill: int = 256  # This limits `n_shared_prefill`.
    moe_cache_mib: int | None = None  # This is the size of the card's cache of experts. None takes no memory.

    # These mark the values that the user did not ask for, which fit.py may change or drop.
    # `n_ctx` is exact if this is None. Otherwise it is cut to the model's training length, and with "memory" also to
    # what fits on the device.
    n_ctx_limit: Literal["training length", "memory"] | None = None
    # `n_ubatch` is exact if this is None. Otherwise it may grow to what memory allows, up to this. See batch_size.py.
    n_ubatch_limit: int | None = None
    min_n_ubatch: int = 0  # Fitting does not take `n_ubatch` below this, which a two-way span needs.
    may_drop_kv_exact: bool = False
    may_drop_head: bool = False
    may_drop_image_plan: bool = False
    fit_target: tuple[int, ...] = ()  # These are the MiB that each card keeps free. room.py has the default.
    fit_ctx: int = DEFAULT_N_CTX  # A context that is sized to fit is at least this long, if it can be.

    @classmethod
    def from_options(cls, options: ContextOptions, n_slots: int = 0) -> "ContextSettings":
        n_ctx_limit: Literal["training length", "memory"] | None = None
        if options.n_ctx is None:
            n_ctx = DEFAULT_N_CTX
            n_ctx_limit = "training length"
        elif isinstance(options.n_ctx, UpTo):  # It stands for as much as fits, as `-c max` does.
            n_ctx = options.n_ctx.most
            n_ctx_limit = "memory"
        else:
            n_ctx = options.n_ctx
        n_batch = options.n_batch or MAX_BATCH
        return cls(
            n_ctx=n_ctx,
            type_k=cache_format(options.type_k),
            type_v=cache_format(options.type_v),
            n_ubatch=min(options.n_ubatch or DEFAULT_N_UBATCH, n_batch, n_ctx),
            policy=Policy.parse(options.attn, options.workspace_mib),
            rotate_kv=options.rotate_kv,
            int8_prefill=options.int8_prefill,
            kv_exact=DEFAULT_KV_EXACT if options.kv_exact is None else options.kv_exact,
            n_slots=n_slots,
            n_ctx_limit=n_ctx_limit,
            n_ubatch_limit=None if options.n_ubatch else min(LARGEST_STREAMED_N_UBATCH, n_batch),
            may_drop_kv_exact=options.kv_exact is None,
            moe_cache_mib=options.moe_cache_mib,
            fit_target=options.fit_target or (),
            fit_ctx=options.fit_ctx,
        )

    @classmethod
    def parse(cls, n_slots: int = 0, **keywords: Any) -> "ContextSettings":
        """Build the settings from the keywords of `ContextOptions`."""
        return cls.from_options(ContextOptions.from_keywords(keywords), n_slots)

    @property
    def n_sequences(self) -> int:
        """The most sequences in one batch."""
        return max(self.n_slots, 1)

    @property
    def n_shared_prefill(self) -> int:
        """The rows of a batch that prefill gets while any sequence decodes. They are few, so streams stay fluent."""
        return min(ceil_div(self.n_ubatch, _SHARED_PREFILL_DIVISOR), self.max_shared_prefill)

    @property
    def is_quantized(self) -> bool:
        return self.type_k.quantized or self.type_v.quantized

    def with_n_ctx(self, n_ctx: int) -> "ContextSettings":
        """Return the settings for a context of just that size."""
        return replace(self, n_ctx=n_ctx, n_ubatch=min(self.n_ubatch, n_ctx), n_ctx_limit=None)

    def with_room_for_span(self, n_tokens: int) -> "ContextSettings":
        """Return settings whose batch holds a two-way span of `n_tokens`, beside a row for each other sequence."""
        n_rows = min(n_tokens + self.n_sequences - 1, self.n_ctx)
        if n_rows <= self.n_ubatch:
            return replace(self, min_n_ubatch=min(padded_count(n_rows), self.n_ubatch))
        n_ubatch = min(padded_count(n_rows), self.n_ctx)
        if n_ubatch > (self.n_ubatch_limit or 0):  # The user has asked for less, with -ub or -b.
            note(f"batches have {n_ubatch} tokens, not {self.n_ubatch}, since this model needs an image in one batch")
        return replace(self, n_ubatch=n_ubatch, min_n_ubatch=n_ubatch)

    def with_kv_exact(self, kv_exact: int) -> "ContextSettings":
        return replace(self, kv_exact=kv_exact, may_drop_kv_exact=False)

    def pinned(self) -> "ContextSettings":
        """Return the settings as if the user had asked for each of their values."""
        exact = replace(self, n_ctx_limit=None, n_ubatch_limit=None)
        return replace(exact, may_drop_kv_exact=False, may_drop_head=False, may_drop_image_plan=False)

    def without_optional_parts(self) -> "ContextSettings":
        """Return the settings without the draft head and the exact ends, unless the user asked for them."""
        settings = self.with_kv_exact(0) if self.may_drop_kv_exact else self
        if self.head and self.may_drop_head:
            return replace(settings, head=None, n_draft=0)
        return settings

    def for_draft(self) -> "ContextSettings":
        """Return the settings of the draft model's own context, whose slots keep its prefixes between drafts."""
        drafting = replace(self, n_draft=0, draft=None, image_plan=None, is_drafter=True, moe_cache_mib=0)
        return replace(drafting, n_slots=self.n_sequences, n_ubatch_limit=None)

    def for_head(self) -> "ContextSettings":
        """Return the settings of the draft head's own context."""
        n_ubatch = min(self.n_ubatch, max(_HEAD_BATCH, self.n_slots))
        policy = Policy.parse("auto", _HEAD_WORKSPACE_MIB)
        drafting = replace(self, n_draft=0, head=None, image_plan=None, is_drafter=True, moe_cache_mib=0)
        n_ctx = self.n_ctx
        if isinstance(self.head, BlockDrafter):  # Its cache holds all that the model's does, and the blocks.
            n_ctx += self.n_sequences * (self.head.block_size + _ROOM_BESIDE_BLOCK)
        sized = replace(drafting, n_ctx=n_ctx, n_ubatch=n_ubatch)
        return replace(sized, policy=policy, n_guesses=self.n_draft, tapped_layers=())

    def as_plain(self) -> dict[str, Any]:
        """Return the settings as JSON for another rank. It verifies drafts but makes none, and keeps rank 0's sizes."""
        final = replace(self.pinned(), head=None, draft=None, image_plan=None)
        return vars(final) | {"type_k": self.type_k.name, "type_v": self.type_v.name, "policy": vars(self.policy)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "ContextSettings":
        fields = dict(plain)
        fields["type_k"] = cache_format(plain["type_k"])
        fields["type_v"] = cache_format(plain["type_v"])
        fields["policy"] = Policy(**plain["policy"])
        fields["fit_target"] = tuple(plain["fit_target"])
        fields["tapped_layers"] = tuple(plain["tapped_layers"])
        return cls(**fields)
