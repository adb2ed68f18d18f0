"""A batch of sentences beside llama.cpp, which needs the `peers` extra: python -m bench.embedding -m MODEL -f TEXT"""

import re
import statistics
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np

import syclama
from syclama.cli.console import Parser, guarded
from syclama.files import read_text

_SENTENCES, _ROUNDS = 256, 5


def main() -> None:
    from llama_cpp import Llama

    parser = Parser(prog="python -m bench.embedding", description=__doc__)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("-f", "--file", type=Path, required=True)
    arguments = parser.parse_args()
    texts = list(islice(cycle(re.split(r"(?<=[.!?])\s+", read_text(arguments.file).strip())), _SENTENCES))
    llm = syclama.LLM(arguments.model)
    path, threads = str(llm.model.network.weights.file.path), llm.model.device.hardware.compute_units
    contenders = {"syclama": llm.embed}
    for batch, flash in ((512, True), (128, True), (128, False)):
        sizes = {"n_ctx": 512, "n_batch": batch, "n_ubatch": batch, "n_threads": threads, "n_threads_batch": threads}
        peer = Llama(path, embedding=True, flash_attn=flash, verbose=False, **sizes)
        contenders[f"llama.cpp -ub {batch} -fa {'on' if flash else 'off'}"] = peer.embed
    seconds, results = {name: list[float]() for name in contenders}, {}
    for _ in range(_ROUNDS + 1):
        for name, embed in contenders.items():
            began, results[name] = time.perf_counter(), np.array(embed(texts))
            seconds[name].append(time.perf_counter() - began)
    ours = statistics.median(seconds["syclama"][1:])
    print(f"{len(texts)} sentences of {sum(len(llm.model.tokenize(text)) for text in texts)} tokens")
    for name, own in seconds.items():
        cosine = ((results[name] * results["syclama"]).sum(1) / np.linalg.norm(results[name], axis=1)).min()
        median = statistics.median(own[1:])
        print(f"{name}: {median:.3f} s, {median / ours:.2f} times ours; least cosine with ours {cosine:.5f}")


if __name__ == "__main__":
    raise SystemExit(guarded(main))
