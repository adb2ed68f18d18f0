"""The weights of a checkpoint, in one safetensors file or several."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gguf_io.conversion.json_config import JsonConfig
from gguf_io.errors import FileError

# A model that also sees or hears keeps its language model under one of these, and the rest is left out.
_LANGUAGE_MODEL = re.compile(r"^(?:model\.language_model\.|language_model\.model\.)")
_OTHER_SENSES = re.compile(
    r"(?:model\.)?(?:visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector)\."
)


class StoredTensor(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    type: str

    def load(self) -> np.ndarray:
        # The file is opened for each tensor because a mapping that stayed would keep the whole model resident.
        with _opened(self.path) as file:
            return file.get_tensor(self.name)


def list_tensors(folder: Path, adapter: bool = False) -> dict[str, StoredTensor]:
    """The language model's, under the names that they would have in a model for text alone."""
    tensors = {}
    for path in [folder / "adapter_model.safetensors"] if adapter else _shards(folder):
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118 (the file is not iterable)
                if not _OTHER_SENSES.match(plain := name.removeprefix("base_model.model.")):
                    stored, plain = file.get_slice(name), _LANGUAGE_MODEL.sub("model.", plain)
                    tensor = StoredTensor(path, name, tuple(stored.get_shape()), stored.get_dtype())
                    tensors[plain.removeprefix("language_model.")] = tensor
    return tensors


def _shards(folder: Path) -> list[Path]:
    single, index_path = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index_path.exists():
        raise FileError(f"{folder}: it has neither {single.name} nor {index_path.name}; only safetensors convert")
    index = JsonConfig.load(index_path)
    names = index.get("weight_map", dict, {}).values()
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise index.fault("weight_map should give each tensor the name of a file in this folder")
    return [folder / name for name in sorted(set(names))]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import ml_dtypes  # noqa: F401 (gives NumPy the bfloat16 type, which safetensors asks for by name)
    import safetensors

    if not path.is_file():
        raise FileError(f"{path}: no such file")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise FileError(f"{path}: cannot read it as safetensors: {error}") from error
