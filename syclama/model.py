"""A model on its devices, and the one way to get it there."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, Unpack

from gguf_io import Progress
from syclama.context import Context
from syclama.files import open_model_file
from syclama.layers.network import Network
from syclama.options import ModelOptions, checked, default
from syclama.placement import Devices, Placement
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.fit import plan_memory
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.model_settings import require_generation
from syclama.runtime.sampling_defaults import sampling_defaults
from syclama.runtime.settings import ContextSettings
from syclama.tokenizer import Tokenizer
from syclama.weights.adjusted import adjusted


class Model:
    """Weights on a device, which all of its contexts share. `syclama.load` makes one."""

    def __init__(self, network: Network, devices: Devices) -> None:
        self.network, self.devices, self.device = network, devices, devices.device

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.network.weights.file)

    @property
    def n_vocab(self) -> int:
        return self.network.n_vocab

    @property
    def n_ctx_train(self) -> int:
        """The context length that the model was trained for."""
        return self.network.n_ctx_train

    @cached_property
    def _sampling_defaults(self) -> dict[str, Any]:
        return sampling_defaults(self.network.weights.file)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The sampling options that the model's file recommends."""
        return dict(self._sampling_defaults)

    def tokenize(self, text: str, special: bool = False, bos: bool | None = None) -> list[int]:
        """With `special`, the text of a control token becomes that token. `bos=None` adds BOS if the file says so."""
        return self.tokenizer.encode(text, special, bos)

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens)

    def plan_memory(self, settings: ContextSettings, progress: Progress | None = None) -> MemoryPlan:
        return plan_memory(self.device, self.network, settings, progress)

    def new_executor(self, memory_plan: MemoryPlan) -> ModelExecutor:
        """Allocate a context, and load the weights if that is still to do, once both are known to fit."""
        return self.devices.load(memory_plan)

    def context(
        self,
        n_ctx: int | Literal["max"] = default("n_ctx"),
        type_k: str = default("type_k"),
        type_v: str = default("type_v"),
        n_ubatch: int = default("n_ubatch"),
        attn: str = default("attn"),
        workspace_mib: float = default("workspace_mib"),
        rotate_kv: bool = default("rotate_kv"),
        kv_exact: int = default("kv_exact"),
    ) -> Context:
        """Allocate a cache for `n_ctx` tokens, and all working memory."""
        require_generation(self.network)
        settings = ContextSettings.parse(
            n_ctx=n_ctx,
            type_k=type_k,
            type_v=type_v,
            n_ubatch=n_ubatch,
            attn=attn,
            workspace_mib=workspace_mib,
            rotate_kv=rotate_kv,
            kv_exact=kv_exact,
        )
        executor = self.new_executor(self.plan_memory(settings))
        return Context(
            executor,
            lambda: self.tokenizer.end_ids,
            lambda texts: self.tokenizer.sequences_containing(texts) if texts else (),
        )


def open_model(
    name: str | os.PathLike[str],
    placement: Placement,
    repository: bool = False,
    progress: Progress | None = None,
    **given: Any,
) -> Model:
    """Checked and sized, with no weight read yet. Of what is `given`, it heeds the `ModelOptions`."""
    devices = Devices(placement)
    return Model(devices.describe(adjusted(open_model_file(name, repository, progress), given)), devices)


def load(path: str | os.PathLike[str], device: str | None = None, **given: Unpack[ModelOptions]) -> Model:
    """Load a GGUF file or a Hugging Face repository (OWNER/MODEL[:QUANT]) onto `device`, or onto the best one."""
    model = open_model(path, Placement.of({"device": device}), **checked(ModelOptions, given))
    model.devices.upload(model.network)
    return model
