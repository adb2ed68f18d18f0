"""Reads how an embedding model pools its tokens, from the files that `sentence-transformers` saves beside it."""

from pathlib import Path

from gguf_io.conversion.json_config import JsonConfig

# The numbers are llama.cpp's `llama_pooling_type`.
_POOLING_TYPES = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}


def pooling_metadata(folder: Path, architecture: str) -> dict[str, int]:
    """Return the key `pooling_type`, or nothing if the checkpoint is not an embedding model."""
    config = JsonConfig.load(folder / "1_Pooling" / "config.json", optional=True)
    modes = _pooling_modes(config)
    if not modes:
        return {}
    has_dense_layer = (folder / "2_Dense").exists()
    if len(modes) > 1 or modes[0] not in _POOLING_TYPES or has_dense_layer:
        raise config.error("only models that pool by the mean, the first or the last token, and end there, convert")
    return {f"{architecture}.pooling_type": _POOLING_TYPES[modes[0]]}


def _pooling_modes(config: JsonConfig) -> list[str]:
    """Return the modes that are on. A file either names its mode, or has a flag for each."""
    if mode := config.values.get("pooling_mode"):
        return [str(mode)]
    prefix = "pooling_mode_"
    return [key.removeprefix(prefix) for key, is_on in config.values.items() if key.startswith(prefix) and is_on]
