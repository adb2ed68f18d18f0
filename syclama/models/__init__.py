"""The architectures, one file each, and the table that picks one by a file's `general.architecture`."""

from gguf_io import GGUFFile
from sycl_backend import DeviceFacts
from syclama.files import file_errors
from syclama.layers import Decoder
from syclama.layers.mtp import MtpHead, mtp_prefix
from syclama.layers.network import Network
from syclama.models.bert import Bert
from syclama.models.deepseek2 import DeepSeek2
from syclama.models.dflash import DFlash
from syclama.models.gemma2 import Gemma2
from syclama.models.gemma3 import Gemma3
from syclama.models.gemma4 import Gemma4
from syclama.models.gemma4_assistant import Gemma4Assistant
from syclama.models.glm4moe import Glm4Moe
from syclama.models.gpt_oss import GptOss
from syclama.models.llama import Llama
from syclama.models.mistral3 import Mistral3
from syclama.models.nemotron_h import NemotronH
from syclama.models.phi3 import Phi3
from syclama.models.qwen2 import Qwen2
from syclama.models.qwen3 import Qwen3
from syclama.models.qwen3next import Qwen3Next
from syclama.models.qwen3vl import Qwen3VL
from syclama.models.qwen4 import Qwen4, Qwen4Head
from syclama.models.qwen35 import Qwen35
from syclama.models.smollm3 import SmolLM3
from syclama.weights import Shard, Weights
from syclama.weights.mapped import load_mode_of

ARCHITECTURES: dict[str, type[Network]] = {
    "bert": Bert,
    "deepseek2": DeepSeek2,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "glm4moe": Glm4Moe,
    "gpt-oss": GptOss,
    "llama": Llama,
    "mistral3": Mistral3,
    "nemotron_h_moe": NemotronH,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3moe": Qwen3,
    "qwen3next": Qwen3Next,
    "qwen3vl": Qwen3VL,
    "qwen3vlmoe": Qwen3VL,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35,
    "qwen4": Qwen4,
    "qwen4exp": Qwen4,
    "qwen4moe": Qwen4,
    "smollm3": SmolLM3,
}
# This architecture is a draft head for Gemma 4, and cannot run alone.
_GEMMA4_ASSISTANT = "gemma4-assistant"
# Nor can this one, which is a block drafter for any model.
_DFLASH = "dflash"


@file_errors()
def declare_network(file: GGUFFile, facts: DeviceFacts, shard: Shard | None = None) -> Network:
    """Build the file's network for a device, or the device's `shard` of it.

    Every tensor is checked and sized from the header. `network.weights.upload` loads the data later.
    """
    weights = Weights(file, facts, shard or Shard())
    name = file.require("general.architecture", str)
    if file.get("general.type", str, "") == "adapter":
        raise weights.error("this is an adapter; give it with --lora, beside its model")
    if name == "clip":
        raise weights.error("this is a projector; give it with --mmproj, beside its model")
    if name == _GEMMA4_ASSISTANT:
        raise weights.error("this assistant only drafts; give it with -md, beside its model")
    if name == _DFLASH:
        raise weights.error("this is a DFlash drafter; give it with -md, beside its model")
    if name not in ARCHITECTURES:
        raise weights.error(f"the architecture {name!r} is not supported; supported are {', '.join(ARCHITECTURES)}")
    if "prism.hadamard.version" in file.metadata:
        raise weights.error("its weights are stored after a Hadamard rotation, which is not supported")
    network = ARCHITECTURES[name](weights)
    weights.check_all_used()
    if not any(network.states):
        raise weights.error("it has only feed-forward layers, and a model needs an attention or recurrent layer")
    if load_mode_of(file) == "mmap":
        weights.mapped.keep_all()
    return network


def is_block_drafter(file: GGUFFile) -> bool:
    return file.metadata.get("general.architecture") == _DFLASH


def has_draft_head(file: GGUFFile, target: Network) -> bool:
    """Return whether `file` has a head that drafts from the hidden states of `target`. It may be the target's file."""
    name = file.metadata.get("general.architecture")
    if name == _GEMMA4_ASSISTANT:
        return True
    supports_mtp = isinstance(target, Decoder) and target.supports_mtp and target.generates
    has_mtp_block = f"{mtp_prefix(target)}nextn.eh_proj.weight" in file.tensors
    return supports_mtp and name == target.architecture and has_mtp_block


@file_errors()
def declare_draft_head(file: GGUFFile, target: Network) -> Network:
    """Build the draft head or block drafter in `file`. It runs whole on the device with the target's output layer."""
    assert isinstance(target, Decoder)
    weights = Weights(file, target.weights.facts, Shard())
    head: Network
    if is_block_drafter(file):
        head = DFlash(weights, target)
        weights.check_all_used()
    elif file.metadata["general.architecture"] == _GEMMA4_ASSISTANT:
        head = Gemma4Assistant(weights, target)
        weights.check_all_used()
    else:
        head_class = Qwen4Head if isinstance(target, Qwen4) else MtpHead
        head = head_class(weights, target)
        weights.check_all_used(mtp_prefix(target))
    return head
