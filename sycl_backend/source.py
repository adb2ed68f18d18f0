"""Assembles a kernel's OpenCL C text from .cl files and constants, and reads the kernel's parameters from it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

_PACKAGES_FOLDER = Path(__file__).parents[1]
_COMMENT = re.compile(r"//.*|/\*[\s\S]*?\*/")
_NAME_OR_LINE_DIRECTIVE = re.compile(r"(#line .*|\b[A-Za-z_]\w*)")

# Except for a macro, a definition is recognized by starting in the first column. It may then span any number of lines.
# These patterns run at every start. Each begins with a plain character, which is much quicker to search for than ^.
_MACRO = re.compile(r"\n[ \t]*#[ \t]*define[ \t]+(\w+)")
_FUNCTION = re.compile(r"\n(?:INLINE|NOINLINE|TASK)\b[^(;{]*?\b(\w+)\s*\(")
_TABLE = re.compile(r"\n(?:static\s+)?constant\b[^(;{=\[]*?\b(\w+)\s*[\[=]")
_TAG = re.compile(r"\n(?:typedef\s+)?(?:struct|union|enum)\s+(\w+)\s*\{")
_ENUM_BODY = re.compile(r"\n(?:typedef\s+)?enum\b[^;{(]*\{([^}]*)\}")
_ENUMERATOR = re.compile(r"(?:^|,)\s*(\w+)\s*(?==|,|\Z)")
_TYPEDEF_START = re.compile(r"\ntypedef\b")
_TYPEDEF_TOKEN = re.compile(r"[A-Za-z_]\w*|[{}\[\]();]")
_ATTRIBUTE = re.compile(r"__attribute__\s*\(\((?:[^()]|\([^()]*\))*\)\)")
_ALIGNED = re.compile(r"ALIGNED\b(?<!\wALIGNED)")


@cache
def read_cl(beside: str, name: str) -> str:
    """Read `name`.cl from the folder of the module whose `__file__` is `beside`, and remove its comments.

    #line directives around the text make a compiler's errors name that file and line.
    """
    path = Path(beside).parent / f"{name}.cl"
    text = _COMMENT.sub(_line_breaks_of, path.read_text(encoding="utf-8"))
    shown = path.relative_to(_PACKAGES_FOLDER).as_posix() if path.is_relative_to(_PACKAGES_FOLDER) else path.name
    return f'#line 1 "{shown}"\n{text}\n#line 1 "generated code"\n'


def _line_breaks_of(comment: re.Match[str]) -> str:
    """Replace a comment by a space and its line breaks, so that line numbers and continued macros stay intact."""
    return " " + "".join(re.findall(r"\\?\n", comment[0]))


def without_layout(text: str) -> str:
    """Remove indentation, empty lines and #line directives, which are all that an edit to a comment changes."""
    lines = (" ".join(line.split()) for line in text.replace("\\\n", "").splitlines())
    return "\n".join(line for line in lines if line and not line.startswith("#line "))


def constants(values: Mapping[str, int | bool | str] = {}, **more: int | bool | str) -> str:
    """Write #define lines. They stand in for -D options, because one program holds kernels with different values."""
    pairs = {**values, **more}.items()
    return "".join(f"#define {name} {value if isinstance(value, str) else int(value)}\n" for name, value in pairs)


def xmx_code(xmx: bool) -> str:
    """Return the code of `matrix_mad`. It uses the XMX matrix unit if `xmx` on a GPU, and otherwise emulates it."""
    return constants(XMX=xmx) + read_cl(__file__, "xmx")


def _typedef_names(text: str) -> Iterator[str]:
    """Yield the name that each typedef defines, which is its last word outside all brackets."""
    for start in _TYPEDEF_START.finditer(text):
        depth = 0
        last_word = ""
        for match in _TYPEDEF_TOKEN.finditer(text, start.end()):
            token = match[0]
            if token in ("{", "[", "("):
                depth += 1
            elif token in ("}", "]", ")"):
                depth -= 1
            elif depth == 0 and token == ";":
                yield last_word
                break
            elif depth == 0:
                last_word = token


def defined_names(text: str) -> set[str]:
    """Find the macros, functions, tables, types and enumerators that `text` defines. It must have no comments."""
    text = "\n" + text
    names = set(_MACRO.findall(text))
    text = _ALIGNED.sub("", _ATTRIBUTE.sub("", text))
    for pattern in (_FUNCTION, _TABLE, _TAG):
        names.update(pattern.findall(text))
    for body in _ENUM_BODY.findall(text):
        names.update(_ENUMERATOR.findall(body))
    names.update(_typedef_names(text))
    return names


@cache
def scoped(prefix: str, text: str) -> str:
    """Put `prefix` before every name that `text` defines, so that one program can hold the text twice."""
    defined = defined_names(text)
    pieces = _NAME_OR_LINE_DIRECTIVE.split(text)
    return "".join([prefix + piece if piece in defined else piece for piece in pieces])


@dataclass(frozen=True)
class Parameter:
    """One parameter of a kernel. Its `declaration` is its C type, such as `global const float *`."""

    declaration: str
    name: str

    @property
    def is_pointer(self) -> bool:
        return "*" in self.declaration


class Kernel:
    """The source text of one kernel, with its constants filled in.

    Make each kernel once, in a cached function, because built programs are looked up by the object's identity.

    The text defines the function `name` in one of two forms:

    - `TASK void name(int task, ...)` does one of many independent tasks. A CPU's threads loop over the tasks, and a
      GPU gives each to one work-item.
    - `kernel void name(...)` is an ordinary OpenCL kernel, which is launched in work-groups of `group_size`.

    A macro whose name ends in _PARAMETERS may stand for parameters that several kernels share. With
    `large_registers`, each thread of a GPU with XMX gets 256 registers in place of 128.
    """

    def __init__(self, name: str, *parts: str, group_size: int | None = None, large_registers: bool = False) -> None:
        self.name = name
        self.text = "".join(parts)
        self.group_size = group_size
        self.large_registers = large_registers

    @cached_property
    def parameters(self) -> list[Parameter]:
        """List the parameters that a launch must supply, which leaves out a TASK's own number."""
        functions = re.finditer(rf"void\s+{self.name}\s*\(([^)]*)\)", self.text)
        entry_points = (each for each in functions if self.text[: each.start()].rstrip().endswith(("TASK", "kernel")))
        signature = next(entry_points, None)
        assert signature, f"{self.name} is not defined"
        listing = re.sub(r"\w+_PARAMETERS", lambda macro: self._expand(macro[0]), signature[1])
        declared = re.findall(r"([^,]*?)(\w+)\s*(?:,|$)", listing)
        parameters = [Parameter(" ".join(c_type.split()), name) for c_type, name in declared]
        return parameters[1:] if self.group_size is None else parameters

    def _expand(self, macro: str) -> str:
        definition = re.search(rf"#define {macro}\b(.*)", self.text.replace("\\\n", ""))
        assert definition, f"{macro} is not defined"
        return definition[1]
