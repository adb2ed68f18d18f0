"""The JSON files of a checkpoint, with typed access."""

import json
import reprlib
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gguf_io.errors import FileError

Kind = TypeVar("Kind")
Default = TypeVar("Default")

_KIND_NAMES = {int: "an integer", str: "a string", bool: "true or false", list: "a list", dict: "an object"}
_MAX_SIZE = 2**31 - 1


class JsonConfig:
    """A JSON object and the file that it came from. A null counts as missing, as it does in `transformers`."""

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path = path
        self.values = values

    @classmethod
    def load(cls, path: Path, optional: bool = False) -> "JsonConfig":
        if optional and not path.exists():
            return cls(path, {})
        try:
            values = json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise FileError(f"{path}: not valid JSON: {error}") from error
        if not isinstance(values, dict):
            raise FileError(f"{path}: it should hold a JSON object")
        return cls(path, values)

    def fault(self, fault: str) -> FileError:
        return FileError(f"{self.path}: {fault}")

    def get(self, key: str, kind: type[Kind], default: Default) -> Kind | Default:
        value = self.values.get(key)
        if value is None:
            return default
        if type(value) is not kind:
            raise self._wrong(key, _KIND_NAMES[kind])
        return value

    def section(self, key: str) -> "JsonConfig":
        return JsonConfig(self.path, self.get(key, dict, {}))

    def size(self, key: str, default: int | None = None) -> int:
        """A positive integer, which is required unless it has a default."""
        value = self.get(key, int, default)
        if value is None:
            raise self.fault(f"{key} is missing")
        if not 0 < value <= _MAX_SIZE:
            raise self._wrong(key, f"between 1 and {_MAX_SIZE}")
        return value

    def positive_number(self, key: str, default: float) -> float:
        value = self.values.get(key)
        if value is None:
            return default
        if type(value) not in (int, float) or not 0 < value <= float(np.finfo(np.float32).max):
            raise self._wrong(key, "a positive number")
        return float(value)

    def float32(self, key: str) -> np.float32:
        value = self.values[key]
        if type(value) not in (int, float) or not abs(value) <= float(np.finfo(np.float32).max):
            raise self._wrong(key, "a number")
        return np.float32(value)

    def int32(self, key: str) -> np.int32:
        value = self.values[key]
        if type(value) not in (int, float) or not abs(value) <= _MAX_SIZE or value != int(value):
            raise self._wrong(key, "an integer of 32 bits")
        return np.int32(value)

    def _wrong(self, key: str, expected: str) -> FileError:
        return self.fault(f"{key} is {reprlib.repr(self.values.get(key))}, and should be {expected}")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FileError(f"{path}: not UTF-8 text (byte {error.start})") from error
