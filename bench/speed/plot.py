"""Speed against depth: a panel for each model and test, and a line for each setting."""

from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

from bench.speed.contender import Test
from bench.speed.output import Row
from sycl_backend import Error

_SUFFIXES = (".png", ".svg", ".pdf")
_SETTINGS = {
    "attn": "--attn",
    "kv_exact": "--kv-exact",
    "n_ubatch": "-ub",
    "n_batch": "-b",
    "n_threads": "-t",
    "devices": "-dev",
}


def check(path: Path) -> None:
    """Fail before the measuring, not after it."""
    if path.suffix.lower() not in _SUFFIXES:
        raise Error(f"--plot writes {', '.join(_SUFFIXES)} files, not {path}")
    if not path.parent.is_dir():
        raise Error(f"--plot cannot write {path}: there is no folder {path.parent}")
    if find_spec("matplotlib") is None:
        raise Error("--plot needs matplotlib: pip install matplotlib")


def _lines(rows: list[Row]) -> dict[str, dict[int, float]]:
    varied = [name for name in _SETTINGS if len({row[name] for row in rows}) > 1]
    lines: dict[str, dict[int, float]] = defaultdict(dict)
    for row in rows:
        cache = "/".join(dict.fromkeys((row["type_k"], row["type_v"])))
        settings = "".join(f" {_SETTINGS[name]} {row[name]}" for name in varied)
        lines[f"syclama, {cache}{settings}"][row["n_depth"]] = row["avg_ts"]
        if "peer_avg_ts" in row:
            lines[f"llama.cpp, {cache}"][row["n_depth"]] = row["peer_avg_ts"]
            lines["llama.cpp, f16"][row["n_depth"]] = row["peer_f16_avg_ts"]
    return dict(sorted(lines.items(), reverse=True))


def draw(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    models = list(dict.fromkeys(row["model_filename"] for row in rows))
    tests = list(dict.fromkeys((row["n_prompt"], row["n_gen"]) for row in rows))
    figure = Figure(figsize=(5.5 * len(tests), 3.4 * len(models)), memory_plan="constrained")
    for model, panels in zip(models, figure.subplots(len(models), len(tests), squeeze=False), strict=True):
        for test, panel in zip(tests, panels, strict=True):
            own = [row for row in rows if (row["model_filename"], (row["n_prompt"], row["n_gen"])) == (model, test)]
            for label, points in _lines(own).items():
                style = "o-" if label.startswith("syclama") else "s--"
                panel.plot(*zip(*sorted(points.items()), strict=True), style, label=label)
            panel.set_title(f"{own[0]['model_type']}: {Test(*test, 0)}", parse_math=False, fontsize="medium")
            panel.set(xlabel="tokens in the cache", ylabel="tokens/s", ylim=(0, None))
            panel.grid(alpha=0.3)
            panel.legend(fontsize="small")
    figure.savefig(path, dpi=90)
