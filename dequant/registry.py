"""The formats by name. Every module in dequant/formats is found here, so there is no list to edit."""

import importlib
import pkgutil

from dequant import formats
from dequant.centred import CENTRED_FORMATS
from dequant.format import Format
from sycl_backend import Error

# Weights can have any of these formats.
FORMATS: dict[str, Format] = {
    module.name: importlib.import_module(f"{formats.__name__}.{module.name}").FORMAT
    for module in pkgutil.iter_modules(formats.__path__)
}
# The device can quantize to these.
WRITABLE_FORMATS = {name: format for name, format in FORMATS.items() if format.writable}
# The KV cache can also have a centred format: kv4, kv3 or kv2, which store a row's difference from a mean of rows.
CACHE_FORMATS = WRITABLE_FORMATS | CENTRED_FORMATS

F32 = FORMATS["f32"]
F16 = FORMATS["f16"]


def cache_format(name: str) -> Format:
    """Return the KV cache format called `name`, in any letter case."""
    try:
        return CACHE_FORMATS[str(name).strip().lower()]
    except KeyError:
        raise Error(f"{name!r} is not a cache type; use one of {', '.join(CACHE_FORMATS)}") from None
