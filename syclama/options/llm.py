"""The options of an engine, which add drafts, images and serving to all other groups."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from syclama.options import checks
from syclama.options.base import Options, option
from syclama.options.checks import FilePath, OneOf, Range, UpTo
from syclama.options.context import MAX_BATCH, ContextOptions
from syclama.options.generation import AnswerOptions
from syclama.options.model import ModelOptions
from syclama.options.placement import PlacementOptions

MAX_PARALLEL = 256
DEFAULT_N_PARALLEL = 4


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
        check=Range(float, 0, 1),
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
