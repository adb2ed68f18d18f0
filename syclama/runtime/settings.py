"""What a context is asked to be."""

from dataclasses import dataclass, replace
from typing import Any

from dequant import Format, cache_format
from graphs.attention import Policy
from syclama import options


@dataclass(frozen=True)
class Settings:
    n_ctx: int
    type_k: Format
    type_v: Format
    n_ubatch: int
    policy: Policy
    rotate_kv: bool
    kv_exact: int = 0
    n_slots: int = 0  # sequences that run side by side, with finished ones kept for reuse; 0 for a lone sequence

    @classmethod
    def parse(cls, *leading: Any, n_slots: int = 0, **given: Any) -> "Settings":
        """From `ContextOptions`, by position or by name."""
        asked = options.checked(options.ContextOptions, given, leading)
        types = cache_format(asked["type_k"]), cache_format(asked["type_v"])
        n_ubatch = min(asked["n_ubatch"], asked["n_batch"] or options.MAX_BATCH, asked["n_ctx"])
        policy = Policy.parse(asked["attn"], asked["workspace_mib"])
        return cls(asked["n_ctx"], *types, n_ubatch, policy, asked["rotate_kv"], asked["kv_exact"], n_slots)

    @property
    def n_sequences(self) -> int:
        """In one batch, at the most."""
        return max(self.n_slots, 1)

    def as_plain(self) -> dict[str, Any]:
        """For another process."""
        return vars(self) | {"type_k": self.type_k.name, "type_v": self.type_v.name, "policy": vars(self.policy)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Settings":
        types: dict[str, Any] = {side: cache_format(plain[side]) for side in ("type_k", "type_v")}
        return replace(cls(**plain | types), policy=Policy(**plain["policy"]))
