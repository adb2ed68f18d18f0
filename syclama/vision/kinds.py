"""The registry of image encoders, by the projector type that llama.cpp's files name."""

from gguf_io import GGUFFile
from sycl_backend import DeviceFacts
from syclama.files import file_errors
from syclama.vision.encoder import ImageEncoder
from syclama.vision.gemma3 import Gemma3
from syclama.vision.gemma4uv import Gemma4UV
from syclama.vision.gemma4v import Gemma4V
from syclama.vision.idefics3 import Idefics3
from syclama.vision.qwen3vl import Qwen3VLMerger
from syclama.weights import Shard, Weights

KINDS: dict[str, type[ImageEncoder]] = {
    "gemma3": Gemma3,
    "gemma4uv": Gemma4UV,
    "gemma4v": Gemma4V,
    "idefics3": Idefics3,
    "qwen3vl_merger": Qwen3VLMerger,
}
_AUDIO_PREFIXES = ("a.", "mm.a.")


@file_errors()
def declare_encoder(file: GGUFFile, facts: DeviceFacts) -> ImageEncoder:
    """Build a projector file's encoder for a device. Every tensor is checked and sized from the header alone."""
    weights = Weights(file, facts, Shard())
    architecture = file.require("general.architecture", str)
    if architecture != "clip":
        raise weights.error(f"this is a {architecture} model, and not a projector; those are named mmproj-*.gguf")
    if not file.get("clip.has_vision_encoder", bool, False):
        raise weights.error("this projector has no encoder for images")
    # A file that also has an encoder for audio names a type for each.
    kind = file.get("clip.vision.projector_type", str, "") or file.require("clip.projector_type", str)
    if kind not in KINDS:
        raise weights.error(f"the projector type {kind!r} is not supported; supported are {', '.join(KINDS)}")
    encoder = KINDS[kind](weights, kind)
    weights.ignore(*_AUDIO_PREFIXES)
    weights.check_all_used()
    return encoder
