"""llama-bench's output formats.

A model's name comes from its file and is not trusted, so each format escapes it.
"""

import csv
import json
import re
from collections.abc import Callable, Collection
from typing import Any, TextIO

from bench.speed.contexts import SpeedTest
from sycl_backend import format_bytes

Row = dict[str, Any]
"""One measurement, by the names of its output fields."""

_SQL_TYPES = {str: "TEXT", bool: "INTEGER", int: "INTEGER", float: "REAL"}
_FORMULA_STARTS = ("=", "+", "-", "@")
# A Markdown table shows these fields only if their flags were changed. The values are the columns' titles.
_OPTIONAL_COLUMNS = {
    "n_batch": "n_batch",
    "n_ubatch": "n_ubatch",
    "type_k": "type_k",
    "type_v": "type_v",
    "kv_exact": "kv_exact",
    "devices": "dev",
    "tensor_buft_overrides": "ot",
    "attn": "attn",
    "int8_prefill": "int8",
}
_COLUMN_WIDTHS = {
    "model": 30,
    "size": 10,
    "params": 9,
    "test": 15,
    "t/s": 17,
    "path": 13,
    "of limit": 15,
    "OpenVINO t/s": 26,
}
_PEER_SPEED_WIDTH = 17
# These are the prefixes of the peers' fields, with the titles of their columns.
_PEER_TITLES = {"peer": "llama.cpp", "peer_f16": "llama.cpp f16", "peer_openvino": "OpenVINO"}


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


def _flat_values(row: Row) -> Row:
    """Return a row for CSV or SQL. Booleans become 0 and 1, control characters become spaces, and lists are dropped."""
    values: Row = {}
    for name, value in row.items():
        if isinstance(value, bool):
            values[name] = int(value)
        elif isinstance(value, str):
            values[name] = _printable(value)
        elif not isinstance(value, list):
            values[name] = value
    return values


class Printer:
    """Writes each row as soon as it is measured, so that stopping a long run loses nothing.

    This base class writes JSON Lines. `changed` lists the fields whose flags are not at their defaults.
    """

    def __init__(self, file: TextIO, changed: Collection[str]) -> None:
        self.file = file
        self.changed = changed
        self._started = False

    def add(self, row: Row) -> None:
        self.write(row, first=not self._started)
        self._started = True
        self.file.flush()

    def write(self, row: Row, first: bool) -> None:
        """Write one row. If it is the `first`, write the format's header before it."""
        print(json.dumps(row), file=self.file)

    def close(self) -> None:
        """Write the format's ending, if it has one."""


class Json(Printer):
    """Writes one JSON array."""

    def write(self, row: Row, first: bool) -> None:
        self.file.write("[\n" if first else ",\n")
        self.file.write(json.dumps(row, indent=2))

    def close(self) -> None:
        if self._started:
            self.file.write("\n]\n")


def _csv_cell(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value


class Csv(Printer):
    """Writes a header line, and then rows in which every cell is quoted."""

    def write(self, row: Row, first: bool) -> None:
        values = _flat_values(row)
        if first:
            print(",".join(values), file=self.file)
        csv.writer(self.file, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow(map(_csv_cell, values.values()))


class Sql(Printer):
    """Writes SQLite statements that create and fill the table `llama_bench`."""

    def write(self, row: Row, first: bool) -> None:
        values = _flat_values(row)
        if first:
            columns = ",\n".join(f"  {name} {_SQL_TYPES[type(value)]}" for name, value in values.items())
            print(f"CREATE TABLE IF NOT EXISTS llama_bench (\n{columns}\n);\n", file=self.file)
        literals = ("'" + str(value).replace("'", "''") + "'" for value in values.values())
        print(f"INSERT INTO llama_bench ({', '.join(values)}) VALUES ({', '.join(literals)});", file=self.file)


def _escape_markdown(text: str) -> str:
    """Escape Markdown's special characters. An underscore inside a word, as in Q8_0, is not special."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _printable(text))


def _peer_cells(row: Row) -> dict[str, str]:
    """Return the speed of each peer that the row has, with its fastest setting, and the ratio to it."""
    cells = {}
    for prefix, title in _PEER_TITLES.items():
        if f"{prefix}_ratio" in row:
            cells[f"{title} t/s"] = f"{row[f'{prefix}_avg_ts']:.2f} ({_escape_markdown(row[f'{prefix}_setting'])})"
            cells[f"vs {title}"] = f"{row[f'{prefix}_ratio']:.2f} ± {row[f'{prefix}_ratio_stddev']:.2f}"
    return cells


def _column_width(title: str) -> int:
    if title in _COLUMN_WIDTHS:
        return _COLUMN_WIDTHS[title]
    if title.endswith("t/s"):
        return max(len(title), _PEER_SPEED_WIDTH)
    return len(title)


class Markdown(Printer):
    """Writes a table. Its columns have fixed widths, because later rows are not known when the first is written."""

    def write(self, row: Row, first: bool) -> None:
        cells = self._cells(row)
        widths = [_column_width(title) for title in cells]
        if first:
            self._write_line(list(cells), widths)
            self._write_line(["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])], widths)
        self._write_line(list(cells.values()), widths)

    def _cells(self, row: Row) -> dict[str, str]:
        n_params = row["model_n_params"]
        return {
            "model": _escape_markdown(row["model_type"]),
            "size": format_bytes(row["model_size"]),
            "params": f"{n_params / 1e6:.2f} M" if n_params < 1e9 else f"{n_params / 1e9:.2f} B",
            "backend": row["backends"],
            "threads": str(row["n_threads"]),
            **{
                title: _escape_markdown(str(row[name]))
                for name, title in _OPTIONAL_COLUMNS.items()
                if name in self.changed
            },
            "test": str(SpeedTest(row["n_prompt"], row["n_gen"], row["n_depth"])),
            "t/s": f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}",
            "path": row["attn_path"],
            "workspace": format_bytes(row["workspace_bytes"]),
            # The limit is the device's measured arithmetic speed for prefill, and its memory bandwidth for decode.
            "of limit": f"{row['limit_share']:.0%} of {row['limit_kind']}" if row["limit_kind"] else "",
            **_peer_cells(row),
        }

    def _write_line(self, texts: list[str], widths: list[int]) -> None:
        padded = [texts[0].ljust(widths[0]), *map(str.rjust, texts[1:], widths[1:])]
        print(f"| {' | '.join(padded)} |", file=self.file)


FORMATS: dict[str, Callable[[TextIO, Collection[str]], Printer]] = {
    "md": Markdown,
    "csv": Csv,
    "json": Json,
    "jsonl": Printer,
    "sql": Sql,
}
