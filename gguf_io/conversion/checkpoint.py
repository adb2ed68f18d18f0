"""Reads the weights of a Hugging Face checkpoint, which are in one safetensors file or several."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gguf_io.conversion.json_config import JsonConfig
from gguf_io.errors import FileError

FP8_DTYPE = "F8_E4M3"
PEFT_PREFIX = "base_model.model."
# A multimodal model keeps its language model under one of these prefixes, and its encoders under one of the next.
_LANGUAGE_MODEL_PREFIX = re.compile(r"^(?:model\.language_model\.|model\.text_model\.|language_model\.model\.)")
_ENCODER_PREFIX = re.compile(
    r"(?:model\.)?(?:visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector|connector)\."
)


class SourceTensor(NamedTuple):
    """A tensor in a safetensors file. Its values are not read until `load` is called."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    """This is spelled as in safetensors, such as "BF16"."""

    def load(self) -> np.ndarray:
        # The file is opened for each tensor because a mapping that stayed would keep the whole model resident.
        with _open_safetensors(self.path) as file:
            return file.get_tensor(self.name)

    def read_rows(self, rows_per_chunk: int) -> Iterator[np.ndarray]:
        """Yield a floating-point matrix in chunks of rows. The library would map all of it, and cannot give FP8."""
        import ml_dtypes

        dtypes = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, FP8_DTYPE: ml_dtypes.float8_e4m3fn}
        n_rows, row_length = self.shape
        try:
            with self.path.open("rb") as file:
                # The file starts with the length of a JSON header, from whose end each tensor's offsets count.
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                file.seek(file.tell() + header[self.name]["data_offsets"][0])
                for first in range(0, n_rows, rows_per_chunk):
                    rows = np.empty((min(rows_per_chunk, n_rows - first), row_length), dtypes[self.dtype])
                    if file.readinto(rows.view(np.uint8).data) < rows.nbytes:
                        raise FileError(f"{self.path}: the file has been cut short since it was opened")
                    yield rows
        except (OSError, ValueError, KeyError) as error:
            raise FileError(f"{self.path}: cannot read it as safetensors: {error}") from error


def list_tensors(paths: list[Path]) -> dict[str, SourceTensor]:
    """Return the language model's tensors, under the names that they would have in a text-only model."""
    return _list_renamed(paths, _text_model_name)


def list_encoder_tensors(paths: list[Path]) -> dict[str, SourceTensor]:
    """Return the tensors of the image and audio encoders, under their names without a leading `model.`."""
    return _list_renamed(paths, _encoder_name)


def _list_renamed(paths: list[Path], rename: Callable[[str], str | None]) -> dict[str, SourceTensor]:
    tensors = {}
    for path in paths:
        with _open_safetensors(path) as file:
            for name in file.keys():  # noqa: SIM118 (The file is not iterable.)
                if new_name := rename(name):
                    header = file.get_slice(name)
                    tensors[new_name] = SourceTensor(path, name, tuple(header.get_shape()), header.get_dtype())
    return tensors


def weight_files(folder: Path) -> list[Path]:
    """Return the checkpoint's one safetensors file, or all the shards that its index names."""
    single_file = folder / "model.safetensors"
    if single_file.exists():
        return [single_file]
    index_path = folder / "model.safetensors.index.json"
    if not index_path.exists():
        raise FileError(f"{folder}: it has neither {single_file.name} nor {index_path.name}; only safetensors convert")
    index = JsonConfig.load(index_path)
    names = index.get("weight_map", dict, {}).values()
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise index.error("weight_map should give each tensor the name of a file in this folder")
    return [folder / name for name in sorted(set(names))]


def encoder_weight_files(folder: Path) -> list[Path]:
    """Return those of `weight_files` that hold an encoder's tensors. Only the index of the shards need be there."""
    index = JsonConfig.load(folder / "model.safetensors.index.json", optional=True)
    if not index.values or (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    shards = [shard for name, shard in index.get("weight_map", dict, {}).items() if _encoder_name(name)]
    return [path for path in weight_files(folder) if path.name in shards]


def _text_model_name(name: str) -> str | None:
    """Return a tensor's name without the prefixes of `peft` and of multimodal models, or None for an encoder's."""
    name = name.removeprefix(PEFT_PREFIX)
    if _ENCODER_PREFIX.match(name):
        return None
    return _LANGUAGE_MODEL_PREFIX.sub("model.", name).removeprefix("language_model.")


def _encoder_name(name: str) -> str | None:
    name = name.removeprefix(PEFT_PREFIX)
    return name.removeprefix("model.") if _ENCODER_PREFIX.match(name) else None


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    import ml_dtypes  # noqa: F401 (This gives NumPy the bfloat16 type, which safetensors asks for by name.)
    import safetensors

    if not path.is_file():
        raise FileError(f"{path}: no such file")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise FileError(f"{path}: cannot read it as safetensors: {error}") from error
