"""What a context is asked to be."""

from dataclasses import dataclass, replace
from typing import Any

from dequant import Format, cache_format
from graphs.attention import Policy
from syclama import options
from syclama.layers.network import Network

_HEAD_BATCH, _HEAD_WORKSPACE_MIB = 128, 16


@dataclass(frozen=True)
class ContextSettings:
    n_ctx: int
    type_k: Format
    type_v: Format
    n_ubatch: int
    policy: Policy
    rotate_kv: bool
    kv_exact: int = 0
    n_slots: int = 0  # sequences that run side by side, with finished ones kept for reuse; 0 for a lone sequence
    n_draft: int = 0  # the most tokens of a draft
    head: Network | None = None  # that drafts them, on the same device
    draft: Network | None = None  # or a whole model that does

    @classmethod
    def parse(cls, *, n_slots: int = 0, **given: Any) -> "ContextSettings":
        """`given` are `ContextOptions`."""
        asked = options.checked(options.ContextOptions, given)
        types = cache_format(asked["type_k"]), cache_format(asked["type_v"])
        n_ubatch = min(asked["n_ubatch"], asked["n_batch"] or options.MAX_BATCH, int(asked["n_ctx"]))
        policy = Policy.parse(asked["attn"], asked["workspace_mib"])
        return cls(asked["n_ctx"], *types, n_ubatch, policy, asked["rotate_kv"], asked["kv_exact"], n_slots)

    @property
    def n_sequences(self) -> int:
        """In one batch, at the most."""
        return max(self.n_slots, 1)

    def with_n_ctx(self, n_ctx: int) -> "ContextSettings":
        return replace(self, n_ctx=int(n_ctx), n_ubatch=min(self.n_ubatch, int(n_ctx)))

    def for_draft(self) -> "ContextSettings":
        return replace(self, n_slots=self.n_sequences, n_draft=0, draft=None)

    def for_head(self) -> "ContextSettings":
        """A head attends with a few queries at a time."""
        n_ubatch, policy = min(self.n_ubatch, max(_HEAD_BATCH, self.n_slots)), Policy.parse("auto", _HEAD_WORKSPACE_MIB)
        return replace(self, n_ubatch=n_ubatch, policy=policy, n_draft=0, head=None)

    def as_plain(self) -> dict[str, Any]:
        """For another process."""
        types = {"type_k": self.type_k.name, "type_v": self.type_v.name}
        return vars(self) | types | {"policy": vars(self.policy), "head": None, "draft": None}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "ContextSettings":
        types: dict[str, Any] = {side: cache_format(plain[side]) for side in ("type_k", "type_v")}
        return replace(cls(**plain | types), policy=Policy(**plain["policy"]))
