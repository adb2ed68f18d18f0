"""A model on its devices, and the functions that open and load one."""

import os
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, Literal

from gguf_io import Progress
from syclama.context import Context
from syclama.devices import Devices, Neighbours
from syclama.files import open_model_file, repository_of
from syclama.fitting import Together, alone
from syclama.layers.network import Network
from syclama.options import ContextOptions, LLMOptions, LoadOptions, ModelOptions
from syclama.placement import Placement
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.fit import plan_memory
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.model_settings import require_generation, settings_for
from syclama.runtime.projector import open_projector
from syclama.runtime.sampling_defaults import sampling_defaults
from syclama.runtime.settings import ContextSettings
from syclama.tokenizer import Tokenizer
from syclama.vision import ImageEncoder
from syclama.weights.adjusted import adjusted


class Model:
    """Weights on a device, which all of the model's contexts share. `syclama.load` makes one.

    The members that docs/python.md does not list serve the rest of this package, and may change.
    """

    def __init__(self, network: Network, devices: Devices, repository: str | None = None) -> None:
        """`repository` is the name by which the model was fetched, if it was."""
        self.network = network
        self.devices = devices
        self.device = devices.device
        self.neighbours = Neighbours()
        self._repository = repository
        self._image_encoders: dict[tuple[object, ...], ImageEncoder | None] = {}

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

    def open_projector(self, options: LLMOptions, progress: Progress | None = None) -> ImageEncoder | None:
        """Declare the image encoder that `options` name, or else the repository's. Engines share its weights."""
        # Weights that are loaded have left no room for an encoder that nobody asked for.
        repository = None if self.network.weights.is_loaded else self._repository
        key = (options.mmproj, options.no_mmproj, options.mmproj_offload)
        if key not in self._image_encoders:
            threads = self.devices.placement.threads
            self._image_encoders[key] = open_projector(self.network, options, repository, threads, progress)
        return self._image_encoders[key]

    def fit(self, settings: ContextSettings, together: Together = alone) -> ContextSettings:
        """Choose what stays in host memory, unless that is settled. It may replace `network`. See `Devices.fit`."""
        room = self.neighbours.room(self.devices, self.network, settings)
        self.network, settings = self.devices.fit(self.network, settings, together, room)
        return settings

    def plan_memory(self, settings: ContextSettings, progress: Progress | None = None) -> MemoryPlan:
        """Plan a context's buffers without allocating them. Kernels that are new to this device are tuned first."""
        room = self.neighbours.room(self.devices, self.network, settings)
        make_room = partial(self.neighbours.make_room, self.devices)
        return plan_memory(self.device, self.network, settings, progress, room, make_room)

    def new_executor(self, memory_plan: MemoryPlan) -> ModelExecutor:
        """Allocate a context, and load the weights if that is still to do, once both are known to fit."""
        return self.devices.load(memory_plan)

    def context(
        self,
        n_ctx: int | Literal["max"] | None = None,
        type_k: str = ContextOptions.type_k,
        type_v: str = ContextOptions.type_v,
        n_ubatch: int | None = None,
        attn: str = ContextOptions.attn,
        workspace_mib: float = ContextOptions.workspace_mib,
        rotate_kv: bool = ContextOptions.rotate_kv,
        kv_exact: int | None = None,
        int8_prefill: str = ContextOptions.int8_prefill,
        moe_cache_mib: int | None = None,
    ) -> Context:
        """Allocate a KV cache for `n_ctx` tokens, and all working memory. None leaves a size to syclama."""
        require_generation(self.network)
        options = ContextOptions(
            n_ctx=n_ctx,  # type: ignore[arg-type]  # The option's check turns "max" into a size.
            type_k=type_k,
            type_v=type_v,
            n_ubatch=n_ubatch,
            attn=attn,
            workspace_mib=workspace_mib,
            rotate_kv=rotate_kv,
            kv_exact=kv_exact,
            int8_prefill=int8_prefill,
            moe_cache_mib=moe_cache_mib,
        )
        memory_plan = self.plan_memory(ContextSettings.from_options(options))
        # The tokenizer is built only when text is generated, so a file with none can still be evaluated.
        return Context(
            self.new_executor(memory_plan),
            lambda: self.tokenizer.end_ids,
            lambda texts: self.tokenizer.sequences_containing(texts) if texts else (),
        )


def open_model(
    name: str | os.PathLike[str],
    placement: Placement,
    options: ModelOptions | None = None,
    is_repository: bool = False,
    progress: Progress | None = None,
) -> Model:
    """Open the devices and check the model's file, downloading it if need be. No weight is read yet."""
    devices = Devices(placement)
    file = open_model_file(name, is_repository, progress)
    network = devices.describe(adjusted(file, options or ModelOptions()))
    return Model(network, devices, repository_of(name, is_repository))


def load(path: str | os.PathLike[str], device: str | None = None, **keywords: Any) -> Model:
    """Load a GGUF file or a Hugging Face repository (OWNER/MODEL[:QUANT]) onto `device`, or onto the best one.

    The `keywords` are those of `LoadOptions`, such as `lora` and `n_cpu_moe`. The weights are placed before any context
    exists, so `n_ctx` and its kin describe the context that fitting must leave room for.
    """
    options = LoadOptions.from_keywords(keywords | {"device": device})
    model = open_model(path, Placement.from_options(options), options)
    placement = model.devices.placement
    if placement.is_automatic(model.device.facts) or placement.chooses_split or placement.over_all_cards():
        # An LLM's context is a little larger than a plain one, and either may follow. Neither caches experts unasked.
        expected = LLMOptions.from_keywords(vars(options) | {"moe_cache_mib": options.moe_cache_mib or 0})
        model.fit(settings_for(model.network, expected, draft_file=None))
    model.devices.upload(model.network)
    return model
