"""Compiles a chat template in Jinja's sandbox, with the settings and helpers that `transformers` gives it."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

from sycl_backend import Error

# In `transformers`, {% generation %} ... {% endgeneration %} marks the text to train on. It renders its body as it is.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def compile_template(source: str) -> Any:
    """Return a `jinja2.Template`."""
    # Jinja is slow to import, and a run with no template starts without it.
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Sandbox(ImmutableSandboxedEnvironment):
        def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
            # Some templates build lists of their own. The messages that they could reach that way are copies.
            builds_list = type(obj) is list and attr in ("append", "pop")
            return builds_list or super().is_safe_attribute(obj, attr, value)

    environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = _strftime_now
    try:
        return environment.from_string(_GENERATION_TAG.sub(_generation_tag_as_if, source))
    except (TemplateError, RecursionError) as error:
        raise Error(f"the chat template is not valid Jinja: {error}") from None


def _generation_tag_as_if(tag: re.Match[str]) -> str:
    opening, is_end, closing = tag.groups()
    return opening + ("endif" if is_end else "if true") + closing


def _to_json(value: Any, **options: Any) -> str:
    """Replace Jinja's own filter, which escapes characters for HTML."""
    options.setdefault("ensure_ascii", False)
    options.setdefault("default", list)
    return json.dumps(value, **options)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
