"""What the kind of model and the options for drafts and images add to a context's settings.

The engine and `syclama plan` both get their settings here, so that they agree.
"""

from dataclasses import replace

from gguf_io import GGUFFile
from sycl_backend import Error
from syclama.layers.block_drafter import BlockDrafter
from syclama.layers.network import Network
from syclama.models import declare_draft_head, declare_network, has_draft_head, is_block_drafter
from syclama.notices import note
from syclama.options import DEFAULT_N_PARALLEL, DraftOptions, LLMOptions
from syclama.runtime.encoder import EncoderPlan
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states import PAGE_SIZE
from syclama.vision import ImageEncoder

_DEFAULT_ENCODER_SLOTS = 64  # Most texts to embed are short, so many fit in one batch.
_DFLASH_TYPES = ("draft-dflash", "draft-dflash2")


def require_generation(network: Network) -> None:
    """Refuse an embedding model or a reranker, where text is to be generated."""
    if network.generates:
        return
    path = network.weights.file.path
    if network.n_scores:
        raise Error(f"{path}: this model reranks, and generates no text; use serve or LLM.rerank")
    raise Error(f"{path}: this model makes embeddings, and generates no text; use serve or LLM.embed")


def settings_for(
    network: Network,
    options: LLMOptions,
    draft_file: GGUFFile | None,
    image_encoder: ImageEncoder | None = None,
    is_lone_sequence: bool = False,
) -> ContextSettings:
    """Return the settings for `options`, whose `model_draft` has been opened as `draft_file`.

    A context for a lone sequence sets no memory aside for others, and keeps no finished sequence.
    """
    if is_lone_sequence:
        n_slots = 0
    elif options.n_parallel is not None:
        n_slots = options.n_parallel
    else:
        n_slots = _DEFAULT_ENCODER_SLOTS if network.is_encoder else DEFAULT_N_PARALLEL
    settings = ContextSettings.from_options(options, n_slots)
    if draft_file or options.spec_type in ("ngram", "draft-mtp"):
        require_generation(network)
    if network.is_encoder:
        return _for_encoder(network, settings)
    if image_encoder:
        image_plan = EncoderPlan(image_encoder, image_encoder.weights.facts, options.image_max_tokens)
        settings = replace(settings, image_plan=image_plan, may_drop_image_plan=options.mmproj is None)
        if image_encoder.is_two_way:
            settings = settings.with_room_for_span(image_plan.max_tile_tokens)
    return _with_drafts(network, settings, options, draft_file)


def _with_drafts(
    network: Network, settings: ContextSettings, options: DraftOptions, draft_file: GGUFFile | None
) -> ContextSettings:
    """Choose the source of drafts. The first of these rules that applies counts.

    1. There are none with `--spec-type none` or `--draft-max 0`.
    2. `--spec-type ngram` takes n-grams.
    3. A draft file is a block drafter (DFlash) if it says so.
    4. Any other is a smaller model, unless it holds only a draft head (MTP) or `--spec-type draft-mtp` is given.
    5. The draft file's head is used, or else the model's own. That is the default, and gives way if it cannot run.
    """
    spec_type = options.spec_type
    head_file = draft_file or network.weights.file
    has_head = has_draft_head(head_file, network)
    has_block_drafter = draft_file is not None and is_block_drafter(draft_file)
    if spec_type in _DFLASH_TYPES and not has_block_drafter:
        raise Error(f"--spec-type {spec_type} needs a DFlash drafter; give one with -md")
    if draft_file and spec_type not in (None, "draft-mtp", *_DFLASH_TYPES):
        raise Error(f"model_draft and spec_type {spec_type} name two sources of drafts; give one")
    if spec_type == "draft-mtp" and not has_head:
        remedy = "use --spec-type ngram, or -md with a smaller model"
        raise Error(f"{head_file.path} has no draft head for this model; {remedy}")
    was_asked_for = bool(draft_file or spec_type)
    if not options.draft_max or spec_type == "none" or not (was_asked_for or has_head):
        return settings

    drafting = replace(settings, n_draft=options.draft_max)
    if spec_type == "ngram":
        return drafting
    if has_block_drafter:
        return _with_block_drafter(drafting, declare_draft_head(head_file, network), spec_type)
    if draft_file and (not has_head or (not spec_type and _is_whole_model(draft_file, network))):
        return replace(drafting, draft=declare_network(draft_file, network.weights.facts))
    if was_asked_for:
        return replace(drafting, head=declare_draft_head(head_file, network))
    try:
        return replace(drafting, head=declare_draft_head(head_file, network), may_drop_head=True)
    except Error as error:
        note(f"the model's draft head is off: {error}")
        return settings


def _with_block_drafter(settings: ContextSettings, drafter: Network, spec_type: str | None) -> ContextSettings:
    """As in llama.cpp, `draft-dflash` takes either version."""
    assert isinstance(drafter, BlockDrafter)
    if spec_type == "draft-dflash2" and not drafter.selector:
        raise drafter.weights.error("this drafter is not DFlash2; use --spec-type draft-dflash, or leave it out")
    size = drafter.block_size
    if settings.n_ubatch < size:
        raise drafter.weights.error(f"its blocks of {size} tokens must fit in a batch; raise -ub, -b or -c to that")
    return replace(
        settings,
        head=drafter,
        tapped_layers=drafter.tapped_layers,
        n_draft=min(settings.n_draft, size - 1),
        min_n_ubatch=max(settings.min_n_ubatch, size),
    )


def _is_whole_model(draft_file: GGUFFile, network: Network) -> bool:
    """Whether a file that has a head for `network` also has layers of its own, and is not just that head."""
    is_same_architecture = draft_file.metadata["general.architecture"] == network.architecture
    return is_same_architecture and any(name.startswith("blk.0.") for name in draft_file.tensors)


def _for_encoder(network: Network, settings: ContextSettings) -> ContextSettings:
    """An encoder attends both ways, so a whole text must fit in one batch. Its cache holds only that batch."""
    if settings.is_quantized:
        raise Error("an encoder keeps no cache that could be quantized; leave -ctk and -ctv out")
    if network.weights.shard.period > 1:
        raise Error("an encoder keeps no context that could be split; use -sm tensor")
    n_ubatch = max(settings.n_ubatch, min(network.n_ctx_train, settings.n_ctx))
    # Each text may leave most of its last page unused.
    n_ctx = n_ubatch + settings.n_sequences * PAGE_SIZE
    return replace(settings, n_ubatch=n_ubatch, n_ctx=n_ctx, n_ctx_limit=None, n_ubatch_limit=None)
