"""A view of a model's file with the user's changes: `--override-kv`, the RoPE flags, and LoRA adapters.

The file on disk is not changed. The rest of the code reads the view like any other `GGUFFile`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from gguf_io import GGUFFile
from sycl_backend import Error
from syclama.files import file_errors, open_model_file
from syclama.options import FilePath, ModelOptions

_MAX_CONTEXT_LENGTH = 1 << 30
OpenFile = Callable[[FilePath], GGUFFile]


class Adapter(NamedTuple):
    """A LoRA adapter. Its update is multiplied by `scale`, and also by alpha / rank unless `alpha` is 0."""

    file: GGUFFile
    scale: float
    alpha: float


class AdjustedFile(GGUFFile):
    """The same tensors as `file`, with the metadata that `options` ask for and with their adapters opened."""

    def __init__(self, file: GGUFFile, options: ModelOptions, open_file: OpenFile) -> None:
        overrides = options.override_kv or {}
        super().__init__(file.path, {**file.metadata, **overrides}, file.tensors)
        architecture = self.require("general.architecture", str)
        for key in overrides:
            if key not in file.metadata and not key.startswith((f"{architecture}.", "tokenizer.", "general.")):
                raise Error(f"{file.path}: there is no key {key} to override; its keys start with '{architecture}.'")

        rope_keys = {f"{architecture}.{key}": value for key, value in self._rope_keys(architecture, options).items()}
        self.metadata = {**self.metadata, **rope_keys}
        # This holds every key that the user has set, by any flag.
        self.overrides = {**overrides, **rope_keys}

        self.adapters = [_open_adapter(open_file(path), 1.0, architecture) for path in options.lora or ()]
        self.adapters += [
            _open_adapter(open_file(path), scale, architecture) for path, scale in options.lora_scaled or ()
        ]

        # The other ranks build the same view from these options. Their working folder may differ from ours.
        absolute_adapters = [(str(adapter.file.path.absolute()), adapter.scale) for adapter in self.adapters]
        self.keywords = {**vars(options), "lora": None, "lora_scaled": absolute_adapters}

    def _rope_keys(self, architecture: str, options: ModelOptions) -> dict[str, Any]:
        """Return the metadata that the RoPE flags stand for, without the architecture's prefix."""
        factor = options.rope_scale
        if not factor and options.rope_freq_scale:
            factor = 1 / options.rope_freq_scale
        requested: dict[str, Any] = {
            "rope.freq_base": options.rope_freq_base,
            "rope.scaling.type": options.rope_scaling,
            "rope.scaling.factor": factor,
            "rope.scaling.original_context_length": options.yarn_orig_ctx,
        }
        # As in llama.cpp, 0 leaves the file's value in place.
        keys = {key: value for key, value in requested.items() if value}
        if not factor or options.rope_scaling == "none":
            return keys

        # A scaling factor also extends the context that the model is taken to support.
        n_ctx_train = self.require(f"{architecture}.context_length", int)
        original_key = "rope.scaling.original_context_length"
        keys.setdefault(original_key, self.get(f"{architecture}.{original_key}", int, n_ctx_train))
        keys["context_length"] = min(max(n_ctx_train, int(keys[original_key] * factor)), _MAX_CONTEXT_LENGTH)
        # The file's value is for the file's factor. With 0, it is computed from the new one.
        keys["rope.scaling.yarn_attn_factor"] = 0.0
        if self.get(f"{architecture}.rope.scaling.type", str, "") == "none":
            keys.setdefault("rope.scaling.type", "linear")
        return keys


@file_errors()
def adjusted(file: GGUFFile, options: ModelOptions, open_file: OpenFile = open_model_file) -> GGUFFile:
    """Return the file as `options` change it, or the file itself if they change nothing. `open_file` opens adapters."""
    options = ModelOptions.part_of(options)
    return AdjustedFile(file, options, open_file) if any(vars(options).values()) else file


def adapters_of(file: GGUFFile) -> list[Adapter]:
    return file.adapters if isinstance(file, AdjustedFile) else []


def _open_adapter(file: GGUFFile, scale: float, model_architecture: str) -> Adapter:
    if file.get("general.type", str, "") != "adapter" or file.get("adapter.type", str, "") != "lora":
        raise Error(f"{file.path}: this is not a LoRA adapter; `syclama convert` makes one from peft's files")
    architecture = file.require("general.architecture", str)
    if architecture != model_architecture:
        raise Error(
            f"{file.path}: this adapter is for the architecture {architecture}, and the model's is {model_architecture}"
        )
    if "adapter.alora.invocation_tokens" in file.metadata:
        raise Error(f"{file.path}: adapters that only certain tokens activate (aLoRA) are not supported")
    return Adapter(file, scale, file.get("adapter.lora.alpha", float, 0.0))
