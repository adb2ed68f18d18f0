"""Finds a model's projector, and declares the image encoder in it. The engine and `syclama plan` both do that here.

A projector that was asked for is used, or an error says why it cannot be. One that only comes with the model's
repository gives way with a notice, since the model still takes text.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf_io
from gguf_io import GGUFFile, Progress
from sycl_backend import Error, default_backend
from syclama.files import file_errors, inspect_model_file, open_model_file
from syclama.layers.network import Network
from syclama.notices import note
from syclama.options import ImageOptions
from syclama.runtime.model_settings import require_generation
from syclama.vision import KINDS, ImageEncoder, declare_encoder

_REMEDY = "give the projector that was published with this model"


def open_projector(
    network: Network, options: ImageOptions, repository: str | None, threads: int | None, progress: Progress | None
) -> ImageEncoder | None:
    """Declare the encoder that `options` name, or else that of the model's `repository`, which may be downloaded."""

    def from_repository(name: str, model: Path) -> GGUFFile | None:
        path = gguf_io.fetch_projector(name, model, KINDS, progress)
        return gguf_io.read(path) if path else None

    return _choose(network, options, repository, threads, partial(open_model_file, progress=progress), from_repository)


def inspect_projector(
    network: Network, options: ImageOptions, repository: str | None, threads: int | None
) -> ImageEncoder | None:
    """Do the same only to plan it. Of a projector that is not here, the header is fetched."""
    from_repository = partial(gguf_io.inspect_projector, kinds=KINDS)
    return _choose(network, options, repository, threads, inspect_model_file, from_repository)


def _choose(
    network: Network,
    options: ImageOptions,
    repository: str | None,
    threads: int | None,
    open_named: Callable[..., GGUFFile],
    from_repository: Callable[[str, Path], GGUFFile | None],
) -> ImageEncoder | None:
    if options.no_mmproj:
        return None
    if options.mmproj is not None:
        require_generation(network)
        return _declare(open_named(options.mmproj), network, options, threads)
    if repository is None or not network.generates:
        return None
    try:
        with file_errors():
            file = from_repository(repository, network.weights.file.path)
        return _declare(file, network, options, threads) if file else None
    except Error as error:
        note(f"the model takes text only: {error}")
        return None


def _declare(file: GGUFFile, network: Network, options: ImageOptions, threads: int | None) -> ImageEncoder:
    facts = network.weights.facts
    if not options.mmproj_offload and facts.hardware.family == "gpu":
        facts = network.host.weights.facts if network.host else default_backend().host_facts(threads)
    encoder = declare_encoder(file, facts)
    if mismatch := _mismatch(encoder, network):
        raise Error(f"{file.path}: this projector belongs to another model: {mismatch}; {_REMEDY}")
    return encoder


def _mismatch(encoder: ImageEncoder, network: Network) -> str | None:
    """Say what shows that the encoder was not trained for this model, if anything does."""
    model = network.weights.file
    if encoder.architectures and network.architecture not in encoder.architectures:
        needed = " or ".join(encoder.architectures)
        return f"its type {encoder.kind} is for {needed}, and {model.path.name} is a {network.architecture}"
    if encoder.width != network.span_width:
        return f"its embeddings have {encoder.width} values, and {model.path.name} takes {network.span_width}"
    # A file that is opened only to be planned has no vocabulary.
    tokens = model.get("tokenizer.ggml.tokens", list, [])
    if tokens and encoder.placeholder not in tokens:
        return f"it needs the token {encoder.placeholder}, which {model.path.name} lacks"
    return None
