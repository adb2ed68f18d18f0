"""The architectures, one file each."""

from gguf_io import GGUFFile
from sycl_backend import DeviceFacts
from syclama.files import file_errors
from syclama.layers import Decoder
from syclama.layers.mtp import MtpHead, head_prefix
from syclama.layers.network import Network
from syclama.models.bert import Bert
from syclama.models.deepseek2 import DeepSeek2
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
from syclama.models.qwen35 import Qwen35
from syclama.weights import Shard, Weights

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
    "qwen35": Qwen35,
    "qwen35moe": Qwen35,
}
_ASSISTANT = "gemma4-assistant"


@file_errors()
def declare_network(file: GGUFFile, facts: DeviceFacts, shard: Shard | None = None) -> Network:
    """The file's network, or a device's `shard` of it, checked and sized, with no weight read yet."""
    weights = Weights(file, facts, shard or Shard())
    name = file.require("general.architecture", str)
    if file.get("general.type", str, "") == "adapter":
        raise weights.fault("this is an adapter; give it with --lora, beside its model")
    if name == _ASSISTANT:
        raise weights.fault("this assistant only drafts; give it with -md, beside its model")
    if name not in ARCHITECTURES:
        raise weights.fault(f"the architecture {name!r} is not supported; supported are {', '.join(ARCHITECTURES)}")
    if "prism.hadamard.version" in file.metadata:
        raise weights.fault("its weights are stored after a Hadamard rotation, which is not supported")
    network = ARCHITECTURES[name](weights)
    weights.check_all_used()
    if not any(network.states):
        raise weights.fault("it has no layer in which tokens meet")
    return network


def has_draft_head(file: GGUFFile, target: Network) -> bool:
    """Whether `file`, which may be that of `target`, has a head that drafts from that model's hidden states."""
    name = file.metadata.get("general.architecture")
    takes_one = (
        isinstance(target, Decoder) and target.may_have_head and target.generates and name == target.architecture
    )
    return name == _ASSISTANT or (takes_one and f"{head_prefix(target)}nextn.eh_proj.weight" in file.tensors)


@file_errors()
def declare_draft_head(file: GGUFFile, target: Network) -> Network:
    """It runs whole on the device that has the output layer."""
    assert isinstance(target, Decoder)
    weights, is_assistant = (
        Weights(file, target.weights.facts, Shard()),
        file.metadata["general.architecture"] == _ASSISTANT,
    )
    head = Gemma4Assistant(weights, target) if is_assistant else MtpHead(weights, target)
    weights.check_all_used("" if is_assistant else head_prefix(target))
    return head
