"""Putting a kernel's text together from .cl files and constants."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# Definitions start in the first column: macros, functions, types and tables.
_DEFINITION = re.compile(
    r"^(?:#define (\w+)|(?:INLINE|NOINLINE|TASK) [^(\n]*?(\w+)\("
    r"|typedef (?:struct \{.*\} |[^{\n]*[ *])(\w+);|\} (\w+);|constant \w+ (\w+)\[)",
    re.M,
)
_NAME = re.compile(r"\b[A-Za-z_]\w*")
_COMMENT = re.compile(r"//.*")


@cache
def read_cl(beside: str, name: str) -> str:
    """The text of `name`.cl, in the folder of the module whose `__file__` is `beside`."""
    return _COMMENT.sub("", (Path(beside).parent / f"{name}.cl").read_text(encoding="utf-8"))


def constants(values: Mapping[str, int | bool | str] = {}, **more: int | bool | str) -> str:
    """The -D options of a kernel, as text, because one program holds several kernels with different values."""
    pairs = {**values, **more}.items()
    return "".join(f"#define {name} {value if isinstance(value, str) else int(value)}\n" for name, value in pairs)


def xmx_code(xmx: bool) -> str:
    """`matrix_mad`: on XMX if `xmx` and the device is a GPU, and otherwise its plain twin."""
    return constants(XMX=xmx) + read_cl(__file__, "xmx")


def scoped(prefix: str, text: str) -> str:
    """`text` with `prefix` before every name that it defines, so that it can stand twice in one program."""
    defined = {name for groups in _DEFINITION.findall(text) for name in groups if name}
    return _NAME.sub(lambda match: prefix + match[0] if match[0] in defined else match[0], text)


@dataclass(frozen=True)
class Parameter:
    declaration: str  # the C type
    name: str

    @property
    def is_pointer(self) -> bool:
        return "*" in self.declaration


class Kernel:
    """One variant of a kernel. Make each once, in a cached function: programs are looked up by its identity.

    `TASK void name(int task, ...)` does one of many independent tasks, and runs in both families: on a CPU's tape, or
    as one work-item a task. `kernel void name(...)` is launched as it is, in work-groups of `group_size`.
    A macro whose name ends in _PARAMETERS may stand for parameters that kernels share.
    """

    def __init__(self, name: str, *parts: str, group_size: int | None = None, large_registers: bool = False) -> None:
        self.name, self.text, self.group_size = name, "".join(parts), group_size
        self.large_registers = large_registers  # 256 for each thread in place of 128, on a GPU with XMX
        signature = re.search(rf"^(?:TASK|kernel) void {name}\(([^)]*)\)", self.text, re.M)
        assert signature, f"{name} is not defined"
        listing = re.sub(r"\w+_PARAMETERS", lambda macro: self._expand(macro[0]), signature[1])
        declared = re.findall(r"\s*([^,]*?)(\w+)\s*(?:,|$)", listing)
        self.parameters = [Parameter(kind.strip(), label) for kind, label in declared[group_size is None :]]

    def _expand(self, macro: str) -> str:
        definition = re.search(rf"^#define {macro} (.*)", self.text.replace("\\\n", ""), re.M)
        assert definition, f"{macro} is not defined"
        return definition[1]
