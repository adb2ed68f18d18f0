"""The registry of image encoders, by the projector type that llama.cpp's files name."""

from gguf_io import GGUFFile, projector_type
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
    kind = projector_type(file, KINDS)
    weights = Weights(file, facts, Shard())
    encoder = KINDS[kind](weights, kind)
    weights.ignore(*_AUDIO_PREFIXES)
    weights.check_all_used()
    return encoder
