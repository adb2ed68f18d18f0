"""llama-bench's output formats. A model's name is someone else's text, and stays text in each of them."""

import csv
import json
import re
from collections.abc import Callable, Collection
from typing import Any, TextIO

from bench.speed.contender import Test
from sycl_backend import format_bytes

Row = dict[str, Any]
_SQL_TYPES = {str: "TEXT", bool: "INTEGER", int: "INTEGER", float: "REAL"}
_FORMULA_STARTS = ("=", "+", "-", "@")


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


def _scalars(row: Row) -> Row:
    """Flags become 0 and 1, and the lists of samples are left out."""
    simple = {
        name: int(value) if isinstance(value, bool) else value
        for name, value in row.items()
        if not isinstance(value, list)
    }
    return {name: _printable(value) if isinstance(value, str) else value for name, value in simple.items()}


class Printer:
    """Writes each row as it comes, so that a long run that is stopped keeps what it measured."""

    def __init__(self, file: TextIO, varied: Collection[str]) -> None:
        self.file, self.varied, self._started = file, varied, False

    def add(self, row: Row) -> None:
        self.write(row, first=not self._started)
        self._started = True
        self.file.flush()

    def write(self, row: Row, first: bool) -> None:
        print(json.dumps(row), file=self.file)

    def close(self) -> None:
        """Most formats have no ending."""


class Json(Printer):
    def write(self, row: Row, first: bool) -> None:
        self.file.write(("[\n" if first else ",\n") + json.dumps(row, indent=2))

    def close(self) -> None:
        self.file.write("\n]\n" if self._started else "")


class Csv(Printer):
    def write(self, row: Row, first: bool) -> None:
        values = _scalars(row)
        if first:
            print(",".join(values), file=self.file)
        # A spreadsheet would run a cell that starts like a formula.
        cells = (
            f"'{v}" if isinstance(v, str) and v.lstrip().startswith(_FORMULA_STARTS) else v for v in values.values()
        )
        csv.writer(self.file, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow(cells)


class Sql(Printer):
    def write(self, row: Row, first: bool) -> None:
        values = _scalars(row)
        if first:
            columns = ",\n".join(f"  {name} {_SQL_TYPES[type(value)]}" for name, value in values.items())
            print(f"CREATE TABLE IF NOT EXISTS llama_bench (\n{columns}\n);\n", file=self.file)
        literals = ("'" + str(value).replace("'", "''") + "'" for value in values.values())
        print(f"INSERT INTO llama_bench ({', '.join(values)}) VALUES ({', '.join(literals)});", file=self.file)


def _escaped(text: str) -> str:
    """An underscore inside a word, as in Q8_0, marks nothing."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _printable(text))


def _peer_cells(row: Row, role: str, title: str) -> dict[str, str]:
    if f"{role}_ratio" not in row:
        return {}
    speed = f"{row[f'{role}_avg_ts']:.2f} (fa {'on' if row[f'{role}_flash_attn'] else 'off'})"
    return {f"{title} t/s": speed, f"vs {title}": f"{row[f'{role}_ratio']:.2f} ± {row[f'{role}_ratio_stddev']:.2f}"}


class Markdown(Printer):
    _TITLES = (
        ("n_threads", "threads"),
        ("n_batch", "n_batch"),
        ("n_ubatch", "n_ubatch"),
        ("type_k", "type_k"),
        ("type_v", "type_v"),
        ("kv_exact", "kv_exact"),
        ("devices", "dev"),
        ("attn", "attn"),
    )
    _WIDTHS = (("model", 30), ("size", 10), ("params", 9), ("test", 15), ("t/s", 17), ("path", 13), ("of limit", 15))

    def write(self, row: Row, first: bool) -> None:
        count = row["model_n_params"]
        cells = {
            "model": _escaped(row["model_type"]),
            "size": format_bytes(row["model_size"]),
            "params": f"{count / 1e6:.2f} M" if count < 1e9 else f"{count / 1e9:.2f} B",
            "backend": row["backends"],
            **{title: str(row[name]) for name, title in self._TITLES if name in self.varied or name == "n_threads"},
            "test": str(Test(row["n_prompt"], row["n_gen"], row["n_depth"])),
            "t/s": f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}",
            "path": row["attn_path"],
            "workspace": format_bytes(row["workspace_bytes"]),
            "of limit": f"{row['limit_share']:.0%} of {row['limit_kind']}" if row["limit_kind"] else "",
            **_peer_cells(row, "peer", "llama.cpp"),
            **_peer_cells(row, "peer_f16", "llama.cpp f16"),
        }
        widths = [dict(self._WIDTHS).get(title, max(len(title), 16 * title.endswith("t/s"))) for title in cells]
        lines = [list(cells), ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]] if first else []
        for texts in [*lines, list(cells.values())]:
            padded = [texts[0].ljust(widths[0]), *map(str.rjust, texts[1:], widths[1:])]
            print(f"| {' | '.join(padded)} |", file=self.file)


FORMATS: dict[str, Callable[[TextIO, Collection[str]], Printer]] = {
    "md": Markdown,
    "csv": Csv,
    "json": Json,
    "jsonl": Printer,
    "sql": Sql,
}
