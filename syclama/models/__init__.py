"""The architectures, one file each."""

from gguf_io import GGUFFile
from sycl_backend import DeviceFacts
from syclama.files import file_errors
from syclama.layers.network import Network
from syclama.models.gemma2 import Gemma2
from syclama.models.gemma3 import Gemma3
from syclama.models.gemma4 import Gemma4
from syclama.models.gpt_oss import GptOss
from syclama.models.llama import Llama
from syclama.models.qwen2 import Qwen2
from syclama.models.qwen3 import Qwen3
from syclama.models.qwen35 import Qwen35
from syclama.weights import Share, Weights

ARCHITECTURES: dict[str, type[Network]] = {
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gpt-oss": GptOss,
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3moe": Qwen3,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35,
}


@file_errors()
def describe(file: GGUFFile, facts: DeviceFacts, share: Share | None = None) -> Network:
    """The file's network, or a device's `share` of it, checked and sized, with no weight read yet."""
    weights = Weights(file, facts, share or Share())
    name = file.require("general.architecture", str)
    if name not in ARCHITECTURES:
        raise weights.fault(f"the architecture {name!r} is not supported; supported are {', '.join(ARCHITECTURES)}")
    if "prism.hadamard.version" in file.metadata:
        raise weights.fault("its weights are stored after a Hadamard rotation, which is not supported")
    network = ARCHITECTURES[name](weights)
    weights.check_all_used()
    return network
