"""A model's file as the user wants it read: with other metadata, and with LoRA adapters."""

from typing import Any, NamedTuple

from gguf_io import GGUFFile
from sycl_backend import Error
from syclama.files import file_errors, open_model_file
from syclama.options import FilePath, ModelOptions


class Adapter(NamedTuple):
    file: GGUFFile
    scale: float
    alpha: float  # if it is not 0, each product is also multiplied by it over the rank


class AdjustedFile(GGUFFile):
    def __init__(self, file: GGUFFile, options: ModelOptions) -> None:
        overrides = options.override_kv or {}
        super().__init__(file.path, {**file.metadata, **overrides}, file.tensors)
        architecture = self.require("general.architecture", str)
        for key in overrides:
            if key not in file.metadata and not key.startswith((f"{architecture}.", "tokenizer.", "general.")):
                raise Error(f"{file.path}: there is no key {key} to override; its keys start with '{architecture}.'")
        changed = {f"{architecture}.{key}": value for key, value in self._rope_keys(architecture, options).items()}
        self.metadata, self.overrides = {**self.metadata, **changed}, {**overrides, **changed}
        scales = [*((path, 1.0) for path in options.lora or ()), *(options.lora_scaled or ())]
        self.adapters = [_open_adapter(path, scale, architecture) for path, scale in scales]
        # For the other ranks, whose working folder may differ.
        self.keywords = {
            **vars(options),
            "lora": None,
            "lora_scaled": [(str(a.file.path.absolute()), a.scale) for a in self.adapters],
        }

    def _rope_keys(self, architecture: str, options: ModelOptions) -> dict[str, Any]:
        """As in llama.cpp, 0 stands for the file's own value."""
        keys: dict[str, Any] = {
            "rope.freq_base": options.rope_freq_base,
            "rope.scaling.type": options.rope_scaling,
            "rope.scaling.factor": options.rope_scale or (options.rope_freq_scale and 1 / options.rope_freq_scale),
            "rope.scaling.original_context_length": options.yarn_orig_ctx,
        }
        keys = {key: value for key, value in keys.items() if value}
        if (factor := keys.get("rope.scaling.factor")) and options.rope_scaling != "none":
            trained = self.require(f"{architecture}.context_length", int)
            key = "rope.scaling.original_context_length"
            keys.setdefault(key, self.get(f"{architecture}.{key}", int, trained))
            keys["context_length"] = min(max(trained, int(keys[key] * factor)), 1 << 30)
            keys["rope.scaling.yarn_attn_factor"] = 0.0  # the file's is for its own factor
            if self.get(f"{architecture}.rope.scaling.type", str, "") == "none":
                keys.setdefault("rope.scaling.type", "linear")
        return keys


def _open_adapter(path: FilePath, scale: float, architecture: str) -> Adapter:
    file = open_model_file(path)
    if (file.get("general.type", str, ""), file.get("adapter.type", str, "")) != ("adapter", "lora"):
        raise Error(f"{file.path}: this is not a LoRA adapter; `syclama convert` makes one from peft's files")
    if (theirs := file.require("general.architecture", str)) != architecture:
        raise Error(f"{file.path}: this adapter is for the architecture {theirs}, and the model's is {architecture}")
    if "adapter.alora.invocation_tokens" in file.metadata:
        raise Error(f"{file.path}: adapters that only certain tokens activate are not supported")
    return Adapter(file, scale, file.get("adapter.lora.alpha", float, 0.0))


@file_errors()
def adjusted(file: GGUFFile, options: ModelOptions) -> GGUFFile:
    """Return the file as `options` change it."""
    options = ModelOptions.part_of(options)
    return AdjustedFile(file, options) if any(vars(options).values()) else file


def adapters_of(file: GGUFFile) -> list[Adapter]:
    return file.adapters if isinstance(file, AdjustedFile) else []
