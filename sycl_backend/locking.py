"""A decorator that lets threads share an object."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def synchronized(method: Function) -> Function:
    """Make `method` hold its object's `_lock` while it runs."""

    @wraps(method)
    def locked(self: Any, *arguments: Any, **options: Any) -> Any:
        with self._lock:
            return method(self, *arguments, **options)

    return cast(Function, locked)
