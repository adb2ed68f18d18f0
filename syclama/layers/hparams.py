"""Reads a model's hyperparameters from its GGUF metadata, and checks their ranges."""

from syclama.weights import Weights

_INT32_END = 1 << 31
_FLOAT32_END = 3e38


class Hyperparameters:
    """The metadata of one architecture. Keys are given without its name: "block_count" reads `llama.block_count`.

    A getter with no default raises an error if the key is missing.
    """

    def __init__(self, weights: Weights, architecture: str) -> None:
        self._file = weights.file
        self._error = weights.error
        self._prefix = f"{architecture}."

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._file.metadata

    def size(self, key: str, default: int | None = None) -> int:
        """Return a positive integer."""
        key = self._prefix + key
        value = self._file.require(key, int) if default is None else self._file.get(key, int, default)
        if not 0 < value < _INT32_END:
            raise self._error(f"{key} is {value}, and must be a positive 32-bit number")
        return value

    def size_or_zero(self, key: str) -> int:
        """Return a positive integer, or 0 if the key is missing or is 0."""
        if self._file.get(self._prefix + key, int, 0) == 0:
            return 0
        return self.size(key)

    def number(self, key: str, default: float | None = None) -> float:
        """Return a float that is finite and not negative."""
        key = self._prefix + key
        value = self._file.require(key, float) if default is None else self._file.get(key, float, default)
        if not 0 <= value < _FLOAT32_END:
            raise self._error(f"{key} is {value}, and must be finite and not negative")
        return value

    def flag(self, key: str, default: bool) -> bool:
        return self._file.get(self._prefix + key, bool, default)

    def text(self, key: str, default: str) -> str:
        return self._file.get(self._prefix + key, str, default)

    def per_layer(self, key: str, n_layers: int) -> list[int] | None:
        """Return an integer or a flag for each layer, or None if the key is missing or holds a single value."""
        key = self._prefix + key
        if isinstance(self._file.metadata.get(key, 0), int | float | str):
            return None
        values = self._file.require(key, list)
        if len(values) < n_layers or not all(isinstance(value, int) and 0 <= value < _INT32_END for value in values):
            raise self._error(f"{key} should hold a whole number for each of the {n_layers} layers")
        return values[:n_layers]
