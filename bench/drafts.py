"""What a draft costs a model with a head: python -m bench.drafts [-m synthetic:NAME] [-d DEPTH]"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import syclama
from bench.speed import synthetic
from syclama.cli.console import Parser, bounded, guarded
from syclama.generation import Prompt, Sequence
from syclama.generation.drafters import MtpDrafter
from syclama.runtime.batch import Input
from syclama.runtime.states import PAGE_SIZE
from syclama.sampling import Sampler

_DRAFT, _REJECTED, _GENERATED, _CHANCE = 3, 2, 256, 0.8


def _medians(rounds: int, *actions: Callable[[], object]) -> list[float]:
    """They take turns, so that a noisy spell hits them alike. The first round is not counted."""
    samples: list[list[float]] = [[] for _ in actions]
    for _ in range(rounds + 1):
        for action, own in zip(actions, samples, strict=True):
            began = time.perf_counter()
            action()
            own.append(time.perf_counter() - began)
    return [statistics.median(own[1:]) for own in samples]


def _steps(llm: syclama.LLM, depth: int) -> None:
    executor, head = llm._engine.executor, llm._engine.loop.core.drafter
    assert isinstance(head, MtpDrafter)
    logits = np.empty((_DRAFT + 1, llm.model.n_vocab), np.float32)
    executor.forward([Input(range(PAGE_SIZE), range(PAGE_SIZE), 0, "deep")])
    head.executor.forward(
        [
            Input(
                range(PAGE_SIZE),
                range(PAGE_SIZE),
                0,
                "deep",
                target_hidden=np.ones((PAGE_SIZE, executor.memory_plan.network.n_embd), np.float32),
            )
        ]
    )
    for cache in (executor.cache, head.executor.cache):
        cache.repeat_end(PAGE_SIZE, depth // PAGE_SIZE - 1, "deep")
    executor.forward([Input([1], [depth], 0, "deep")])

    def step(count: int, rejected: int = 0) -> None:
        start = executor.cache.length("deep")
        executor.forward([Input(range(count), range(start, start + count), count, "deep")], logits[:count])
        executor.cache.truncate(start + count - rejected, "deep")
        executor.device.wait()
        assert executor.cache.length("deep") == start + count - rejected

    deep = Sequence(Prompt([1]), Sampler())
    deep.seq_id = "deep"

    def guess() -> None:
        length = executor.cache.length("deep")
        deep.tokens = [1] * (length + 1)
        head.resume_at("deep", length)
        head.propose({deep: _DRAFT})

    decode, verify, drafting = _medians(60, lambda: step(1), lambda: step(_DRAFT + 1, _REJECTED), guess)
    tokens = sum(_CHANCE**count for count in range(_DRAFT + 1))
    print(f"at depth {depth}: one token {1e3 * decode:.1f} ms; {_DRAFT} guesses {1e3 * drafting:.1f} ms")
    print(f"verifying {_DRAFT + 1} and rejecting {_REJECTED}: {1e3 * verify:.1f} ms, {verify / decode:.2f} times that")
    print(f"computed speed-up if {_CHANCE:.0%} of guesses are right: {tokens * decode / (verify + drafting):.2f}")
    executor.cache.free("deep")


def _random_head(model: syclama.Model) -> None:
    """Each text is from a new `LLM`, which has yet to find out that its head is of no use."""

    def speed(spec_type: str) -> float:
        core = syclama.LLM(model, spec_type=spec_type, n_ctx=1024)._engine.loop.core
        sampler = Sampler(temperature=1, top_k=0, top_p=1, min_p=0, seed=0)
        sequence = Sequence(Prompt(range(32)), sampler, _GENERATED)
        core.run_to_end(sequence)
        return sequence.times["ended"] - sequence.times["prefilled"]

    ratios = [speed("draft-mtp") / speed("none") for _ in range(6)][1:]
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"{_GENERATED} tokens with a random head take {statistics.median(ratios):.3f} times as long ({spread})")


def main() -> None:
    parser = Parser(prog="python -m bench.drafts", description=__doc__)
    parser.add_argument("-m", "--model", default="synthetic:qwen3.5-9b", help=synthetic.USAGE)
    parser.add_argument("-d", "--depth", type=bounded(int, PAGE_SIZE), default=8192)
    parser.add_argument("-ct", "--cache-type", default="q8_0")
    parser.add_argument("--random-head", action="store_true", help="time whole texts with and without it")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="syclama-bench-", ignore_cleanup_errors=True) as folder:
        model, cache = (
            syclama.load(synthetic.build(arguments.model, Path(folder), with_head=True)),
            arguments.cache_type,
        )
        if arguments.random_head:
            return _random_head(model)
        _steps(
            syclama.LLM(model, spec_type="draft-mtp", n_ctx=arguments.depth + 1024, type_k=cache, type_v=cache),
            arguments.depth,
        )


if __name__ == "__main__":
    raise SystemExit(guarded(main))
