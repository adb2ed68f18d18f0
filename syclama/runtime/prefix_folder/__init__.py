"""The storage of `--prompt-cache FOLDER`. It knows nothing of models or devices, and keeps bytes under hashed keys."""

from syclama.runtime.prefix_folder.entry import KEY_BYTES
from syclama.runtime.prefix_folder.folder import PrefixFolder

__all__ = ["KEY_BYTES", "PrefixFolder"]
