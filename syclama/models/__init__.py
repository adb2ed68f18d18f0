"""The architectures, one file each."""

from gguf_io import GGUFFile
from sycl_backend import DeviceFacts
from syclama.files import file_errors
from syclama.models.llama import Llama
from syclama.runtime.network import Network
from syclama.runtime.weights import Weights

ARCHITECTURES: dict[str, type[Network]] = {"llama": Llama}


@file_errors()
def describe(file: GGUFFile, facts: DeviceFacts) -> Network:
    """The file's network, checked and sized, with no weight read yet."""
    weights = Weights(file, facts)
    name = file.require("general.architecture", str)
    if name not in ARCHITECTURES:
        raise weights.fault(f"the architecture {name!r} is not supported; supported are {', '.join(ARCHITECTURES)}")
    network = ARCHITECTURES[name](weights)
    weights.check_all_used()
    return network
