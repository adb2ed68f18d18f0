"""A loaded model."""

import os
from collections.abc import Sequence
from functools import cached_property

from sycl_backend import Device, open_device
from syclama.context import Context
from syclama.files import open_model_file
from syclama.models import describe
from syclama.runtime.engine import Engine
from syclama.runtime.fit import layout_for
from syclama.runtime.layout import Settings
from syclama.runtime.network import Network
from syclama.tokenizer import Tokenizer


class Model:
    """Weights on a device, which all of its contexts share. `syclama.load` makes one."""

    def __init__(self, network: Network, device: Device) -> None:
        network.weights.upload(device)
        self._network, self._device = network, device

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._network.weights.file)

    @property
    def n_vocab(self) -> int:
        return self._network.n_vocab

    @property
    def n_ctx_train(self) -> int:
        """The context length that the model was trained for."""
        return self._network.n_ctx_train

    def tokenize(self, text: str, special: bool = False, bos: bool | None = None) -> list[int]:
        """With `special`, the text of a control token becomes that token. `bos=None` adds BOS if the file says so."""
        return self._tokenizer.encode(text, special, bos)

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)

    def context(
        self,
        n_ctx: int = 4096,
        type_k: str = "f16",
        type_v: str = "f16",
        n_ubatch: int = 512,
        attn: str = "auto",
        workspace_mib: float = 256,
        rotate_kv: bool = True,
    ) -> Context:
        """Allocate a cache for `n_ctx` tokens, and all working memory."""
        settings = Settings.parse(n_ctx, type_k, type_v, n_ubatch, attn, workspace_mib, rotate_kv)
        return Context(
            Engine(self._device, layout_for(self._device, self._network, settings)), lambda: self._tokenizer.end_ids
        )


def load(path: str | os.PathLike[str], device: str | None = None) -> Model:
    """Load a GGUF file or a Hugging Face repository (OWNER/MODEL[:QUANT]) onto `device`, or onto the best one."""
    opened = open_device(device)
    return Model(describe(open_model_file(path), opened.facts), opened)
