"""What a model and the options for drafts add to a context's settings. `LLM` and `syclama plan` both ask here."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gguf_io import GGUFFile
from sycl_backend import Error
from syclama import options
from syclama.layers.network import Network
from syclama.models import declare_draft_head, declare_network, has_draft_head
from syclama.notices import note
from syclama.options import Preferred
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states import PAGE_SIZE

_ENCODED_AT_ONCE = 64  # texts, of which most are short


def require_generation(network: Network) -> None:
    if not network.generates:
        what, call = ("reranks", "rerank") if network.n_scores else ("makes embeddings", "embed")
        raise Error(f"{network.weights.file.path}: this model {what}, and generates no text; use serve or LLM.{call}")


def settings_for(network: Network, asked: Mapping[str, Any], n_slots: int, draft: GGUFFile | None) -> ContextSettings:
    """`asked` are checked `LLMOptions`, and `draft` is the file of their `model_draft`."""
    settings = ContextSettings.parse(n_slots=n_slots, **options.within(options.ContextOptions, asked))
    kind, n_draft = asked["spec_type"], asked["draft_max"]
    if draft or kind in ("ngram", "draft-mtp"):
        require_generation(network)
    if network.is_encoder:
        return _for_encoder(network, settings)
    file = draft or network.weights.file
    has_head = has_draft_head(file, network)
    if draft and kind not in (None, "draft-mtp"):
        raise Error("model_draft and spec_type are two sources of drafts; give one")
    if kind == "draft-mtp" and not has_head:
        raise Error(f"{file.path} has no draft head for this model; use --spec-type ngram, or -md with a smaller model")
    if not n_draft or kind == "none" or not (draft or kind or has_head):
        return settings
    # A whole model may have a head too, and drafts as a model unless its head is asked for.
    if not has_head or kind == "ngram" or (draft and not kind and _is_whole(draft, network)):
        return replace(
            settings, n_draft=n_draft, draft=declare_network(draft, network.weights.facts) if draft else None
        )
    if draft or kind:
        return replace(settings, n_draft=int(n_draft), head=declare_draft_head(file, network))
    try:
        return replace(settings, n_draft=Preferred(n_draft), head=declare_draft_head(file, network))
    except Error as error:
        note(f"the model's draft head is off: {error}")
        return settings


def _is_whole(draft: GGUFFile, network: Network) -> bool:
    return draft.metadata["general.architecture"] == network.architecture and "blk.0.attn_norm.weight" in draft.tensors


def _for_encoder(network: Network, settings: ContextSettings) -> ContextSettings:
    if settings.type_k.quantized or settings.type_v.quantized:
        raise Error("an encoder keeps no cache that could be quantized; leave -ctk and -ctv out")
    if network.weights.shard.period > 1:
        raise Error("an encoder keeps no context that could be split; use -sm tensor")
    n_slots = _ENCODED_AT_ONCE if isinstance(settings.n_slots, Preferred) else settings.n_slots
    n_ubatch = max(settings.n_ubatch, min(network.n_ctx_train, settings.n_ctx))
    return replace(settings, n_slots=n_slots, n_ubatch=n_ubatch, n_ctx=n_ubatch + max(n_slots, 1) * PAGE_SIZE)
