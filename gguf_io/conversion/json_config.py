"""Reads a checkpoint's JSON files, such as config.json, and checks the type of each value that is asked for."""

import json
import reprlib
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gguf_io.errors import FileError

Value = TypeVar("Value")
Default = TypeVar("Default")

_TYPE_NAMES = {int: "an integer", str: "a string", bool: "true or false", list: "a list", dict: "an object"}
_INT32_MAX = 2**31 - 1
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class JsonConfig:
    """A JSON object and the file that it came from. A null counts as missing, as it does in `transformers`."""

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path = path
        self.values = values

    @classmethod
    def load(cls, path: Path, optional: bool = False) -> "JsonConfig":
        """Read a file. An `optional` file that does not exist gives an empty object."""
        if optional and not path.exists():
            return cls(path, {})
        try:
            values = json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise FileError(f"{path}: not valid JSON: {error}") from error
        if not isinstance(values, dict):
            raise FileError(f"{path}: it should hold a JSON object")
        return cls(path, values)

    def error(self, message: str) -> FileError:
        """Return an error that names this file, for the caller to raise."""
        return FileError(f"{self.path}: {message}")

    def with_overrides(self, overrides: dict[str, Any]) -> "JsonConfig":
        return JsonConfig(self.path, self.values | overrides)

    def get(self, key: str, value_type: type[Value], default: Default) -> Value | Default:
        value = self.values.get(key)
        if value is None:
            return default
        if type(value) is not value_type:
            raise self._bad_value(key, _TYPE_NAMES[value_type])
        return value

    def section(self, key: str) -> "JsonConfig":
        """Return a nested object, which is empty if the key is missing."""
        return JsonConfig(self.path, self.get(key, dict, {}))

    def positive_int(self, key: str, default: int | None = None) -> int:
        """Return a positive integer. The key is required unless there is a default."""
        value = self.get(key, int, default)
        if value is None:
            raise self.error(f"{key} is missing")
        if not 0 < value <= _INT32_MAX:
            raise self._bad_value(key, f"between 1 and {_INT32_MAX}")
        return value

    def non_negative_int(self, key: str, default: int = 0) -> int:
        if self.get(key, int, default) == 0:
            return 0
        return self.positive_int(key, default)

    def positive_number(self, key: str, default: float) -> float:
        value = self.values.get(key)
        if value is None:
            return default
        if type(value) not in (int, float) or not 0 < value <= _FLOAT32_MAX:
            raise self._bad_value(key, "a positive number")
        return float(value)

    def float32(self, key: str) -> np.float32:
        """Return the value of a key that is present, in the type that GGUF stores."""
        value = self.values[key]
        if type(value) not in (int, float) or not abs(value) <= _FLOAT32_MAX:
            raise self._bad_value(key, "a number")
        return np.float32(value)

    def int32(self, key: str) -> np.int32:
        """Return the value of a key that is present, in the type that GGUF stores. A float such as 40.0 will do."""
        value = self.values[key]
        if type(value) not in (int, float) or not abs(value) <= _INT32_MAX or value != int(value):
            raise self._bad_value(key, "an integer of 32 bits")
        return np.int32(value)

    def _bad_value(self, key: str, expected: str) -> FileError:
        return self.error(f"{key} is {reprlib.repr(self.values.get(key))}, and should be {expected}")


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FileError(f"{path}: not UTF-8 text (byte {error.start})") from error


def valid_unicode(text: str) -> str:
    """Replace lone surrogates, which JSON strings and file names can hold and UTF-8 cannot."""
    return text.encode(errors="replace").decode()
