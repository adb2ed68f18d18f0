"""The formats by name."""

import importlib
import pkgutil

from dequant import formats
from dequant.centred import CENTRED_FORMATS
from dequant.format import Format
from sycl_backend import Error

FORMATS: dict[str, Format] = {
    module.name: importlib.import_module(f"{formats.__name__}.{module.name}").FORMAT
    for module in pkgutil.iter_modules(formats.__path__)
}
WRITABLE_FORMATS = {name: format for name, format in FORMATS.items() if format.writable}
CACHE_FORMATS = WRITABLE_FORMATS | CENTRED_FORMATS
F32, F16 = FORMATS["f32"], FORMATS["f16"]


def cache_format(name: str) -> Format:
    """The cache type called `name`, in any letter case."""
    try:
        return CACHE_FORMATS[str(name).strip().lower()]
    except KeyError:
        raise Error(f"{name!r} is not a cache type; use one of {', '.join(CACHE_FORMATS)}") from None
