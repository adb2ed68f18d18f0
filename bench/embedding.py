"""Time the embedding of 256 sentences, beside llama.cpp: `python -m bench.embedding -m MODEL -f TEXT`.

It needs the `peers` extra, which installs llama-cpp-python.
"""

import re
import statistics
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

import syclama
from syclama.cli.console import Parser, guarded
from syclama.files import read_text

_N_SENTENCES = 256
_N_ROUNDS = 5


def _llama_cpp_embedders(path: Path, n_threads: int) -> dict[str, Callable[[list[str]], Any]]:
    """Return llama.cpp's embedding function for a few settings, by a name to print."""
    from llama_cpp import Llama

    embedders = {}
    for n_batch, flash_attn in ((512, True), (128, True), (128, False)):
        llama = Llama(
            str(path),
            embedding=True,
            flash_attn=flash_attn,
            verbose=False,
            n_ctx=512,
            n_batch=n_batch,
            n_ubatch=n_batch,
            n_threads=n_threads,
            n_threads_batch=n_threads,
        )
        embedders[f"llama.cpp -ub {n_batch} -fa {'on' if flash_attn else 'off'}"] = llama.embed
    return embedders


def main() -> None:
    parser = Parser(prog="python -m bench.embedding", description=__doc__)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("-f", "--file", type=Path, required=True)
    arguments = parser.parse_args()
    sentences = re.split(r"(?<=[.!?])\s+", read_text(arguments.file).strip())
    texts = list(islice(cycle(sentences), _N_SENTENCES))
    llm = syclama.LLM(arguments.model)
    peers = _llama_cpp_embedders(llm.model.network.weights.file.path, llm.model.device.hardware.compute_units)
    embedders = {"syclama": llm.embed, **peers}

    # The embedders take turns, so that a noisy moment affects them alike. The first round warms them up.
    seconds: dict[str, list[float]] = {name: [] for name in embedders}
    vectors = {}
    for _ in range(_N_ROUNDS + 1):
        for name, embed in embedders.items():
            began = time.perf_counter()
            vectors[name] = np.array(embed(texts))
            seconds[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(samples[1:]) for name, samples in seconds.items()}

    n_tokens = sum(len(llm.model.tokenize(text)) for text in texts)
    print(f"{len(texts)} sentences of {n_tokens} tokens")
    for name, median in medians.items():
        # syclama's vectors are normalized already.
        cosines = (vectors[name] * vectors["syclama"]).sum(1) / np.linalg.norm(vectors[name], axis=1)
        ratio = median / medians["syclama"]
        print(f"{name}: {median:.3f} s, {ratio:.2f} times ours; least cosine with ours {cosines.min():.5f}")


if __name__ == "__main__":
    raise SystemExit(guarded(main))
