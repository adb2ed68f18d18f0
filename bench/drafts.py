"""Time speculative decoding with a draft head: `python -m bench.drafts [-m synthetic:NAME] [-d DEPTH]`.

By default it times a decode step, a draft and its verification, and computes the speed-up of a good head from those.
With --random-head, it times whole generations with and without a head that is never right.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import syclama
from bench.speed import synthetic
from bench.speed.shapes import SHAPES
from syclama.cli.console import Parser, bounded, guarded
from syclama.generation import Prompt, Sequence
from syclama.generation.drafters import MtpDrafter
from syclama.llm.engine import Engine
from syclama.options import LLMOptions
from syclama.runtime.batch import Input
from syclama.runtime.states import PAGE_SIZE
from syclama.sampling import Sampler

_N_DRAFT = 3
_N_REJECTED = 2
_ACCEPTANCE = 0.8  # The computed speed-up assumes this chance that a draft token is right.
# On real text, a draft vocabulary has about this share of the output layer's rows, and this share of the next tokens.
_SHARE_OF_ROWS = 0.5
_COVERAGE = 0.96
_N_ROUNDS = 30
_N_GENERATED = 256
_SEQ_ID = "deep"


def _new_engine(model: syclama.Model, **options: Any) -> Engine:
    return Engine(model, LLMOptions.from_keywords(options))


def _median_seconds(n_rounds: int, *actions: Callable[[], object]) -> list[float]:
    """Time the actions in turns, so that a noisy moment affects them alike. An extra first round warms them up."""
    samples: list[list[float]] = [[] for _ in actions]
    for _ in range(n_rounds + 1):
        for action, seconds in zip(actions, samples, strict=True):
            began = time.perf_counter()
            action()
            seconds.append(time.perf_counter() - began)
    return [statistics.median(seconds[1:]) for seconds in samples]


def _fill_caches(engine: Engine, head: MtpDrafter, depth: int) -> None:
    """Bring the model's and the head's KV caches to `depth`, by evaluating one page and copying it."""
    page = range(PAGE_SIZE)
    hidden = np.ones((PAGE_SIZE, engine.memory_plan.network.residual_width), np.float32)
    engine.executor.forward([Input(page, page, 0, _SEQ_ID)])
    head.executor.forward([Input(page, page, 0, _SEQ_ID, target_hidden=list(hidden))])
    for cache in (engine.cache, head.executor.cache):
        cache.repeat_end(PAGE_SIZE, depth // PAGE_SIZE - 1, _SEQ_ID)
    engine.executor.forward([Input([1], [depth], 0, _SEQ_ID)])


def _time_steps(engine: Engine, depth: int) -> None:
    head = engine.loop.core.drafter
    assert isinstance(head, MtpDrafter)
    _fill_caches(engine, head, depth)
    logits = np.empty((_N_DRAFT + 1, engine.model.n_vocab), np.float32)
    sequence = Sequence(Prompt([1]), Sampler())
    sequence.seq_id = _SEQ_ID
    rng = np.random.default_rng(0)

    def step(n_tokens: int, n_rejected: int = 0) -> None:
        start = engine.cache.length(_SEQ_ID)
        end = start + n_tokens
        engine.executor.forward([Input(range(n_tokens), range(start, end), n_tokens, _SEQ_ID)], logits[:n_tokens])
        engine.cache.truncate(end - n_rejected, _SEQ_ID)
        engine.executor.device.wait()
        assert engine.cache.length(_SEQ_ID) == end - n_rejected

    def draft(share_of_rows: float) -> None:
        # The head takes the part of the vocabulary that the text has used.
        length = engine.cache.length(_SEQ_ID)
        sequence.tokens = rng.integers(int(share_of_rows * engine.model.n_vocab), size=length + 1).tolist()
        head.resume_at(_SEQ_ID, length)
        head.propose({sequence: _N_DRAFT})
        engine.executor.device.wait()

    def output_layers() -> None:
        for _ in range(_N_DRAFT):
            head.executor.runners[-1].run_output_layer(0, 1)
        engine.executor.device.wait()

    n_verified = _N_DRAFT + 1
    decode, verify, whole_draft, cheap_draft, cheap_output = _median_seconds(
        _N_ROUNDS,
        lambda: step(1),
        lambda: step(n_verified, _N_REJECTED),
        lambda: draft(1),
        lambda: draft(_SHARE_OF_ROWS),
        output_layers,
    )

    def speed_up(acceptance: float, drafting: float) -> str:
        tokens_per_step = sum(acceptance**n_accepted for n_accepted in range(n_verified))
        return f"{tokens_per_step * decode / (verify + drafting):.2f}"

    print(f"at depth {depth}: one token {1e3 * decode:.1f} ms")
    print(
        f"verifying {n_verified} and rejecting {_N_REJECTED}: {1e3 * verify:.1f} ms, {verify / decode:.2f} times that"
    )
    print(
        f"{_N_DRAFT} guesses: {1e3 * cheap_draft:.1f} ms with {_SHARE_OF_ROWS:.0%} of the vocabulary, "
        f"and {1e3 * whole_draft:.1f} ms with all"
    )
    acceptance = _ACCEPTANCE * _COVERAGE
    print(f"computed speed-up if {_ACCEPTANCE:.0%} of guesses are right, and that part has {_COVERAGE:.0%} of those:")
    print(f"  {speed_up(acceptance, cheap_draft)}, or {speed_up(_ACCEPTANCE, whole_draft)} with all of the vocabulary")
    share = _share_of_layers(engine.model)
    if share < 1:
        # The model's layers and its vocabulary were cut down alike, but the head's own layer is whole.
        saved = (1 - share) * (cheap_draft - cheap_output)
        print(
            f"  {speed_up(acceptance, cheap_draft - saved)}, or {speed_up(_ACCEPTANCE, whole_draft - saved)}, "
            f"for the real model, which is {1 / share:g} times as deep and has the same head"
        )


def _share_of_layers(model: syclama.Model) -> float:
    """Return how much of its real model's depth a synthetic model has. Any other model has all."""
    name = model.network.weights.file.get("general.name", str, "")
    shape = SHAPES.get(name.removeprefix(synthetic.PREFIX).partition(":")[0])
    return len(model.network.layers) / shape.n_layers if shape and name.startswith(synthetic.PREFIX) else 1


def _time_random_head(model: syclama.Model) -> None:
    def decode_seconds(spec_type: str) -> float:
        # Each run has a new engine, which has yet to learn that its head is useless.
        with _new_engine(model, spec_type=spec_type, n_ctx=1024) as engine:
            sampler = Sampler(temperature=1, top_k=0, top_p=1, min_p=0, seed=0)
            sequence = Sequence(Prompt(range(32)), sampler, _N_GENERATED)
            engine.loop.core.run_to_end(sequence)
        return sequence.times["ended"] - sequence.times["prefilled"]

    _warm_up, *ratios = (decode_seconds("draft-mtp") / decode_seconds("none") for _ in range(6))
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"{_N_GENERATED} tokens with a random head take {statistics.median(ratios):.3f} times as long ({spread})")


def main() -> None:
    parser = Parser(prog="python -m bench.drafts", description=__doc__)
    parser.add_argument(
        "-m", "--model", default="synthetic:qwen3.5-9b", help=f"a file with a head, or {synthetic.USAGE}"
    )
    parser.add_argument("-d", "--depth", type=bounded(int, PAGE_SIZE), default=8192)
    parser.add_argument("-ct", "--cache-type", default="q8_0")
    parser.add_argument("--random-head", action="store_true", help="time whole texts with and without it")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="syclama-bench-", ignore_cleanup_errors=True) as folder:
        is_synthetic = arguments.model.lower().startswith(synthetic.PREFIX)
        path = synthetic.build(arguments.model, Path(folder), with_head=True) if is_synthetic else arguments.model
        model = syclama.load(path)
        if arguments.random_head:
            _time_random_head(model)
            return
        cache_types = {"type_k": arguments.cache_type, "type_v": arguments.cache_type}
        with _new_engine(model, spec_type="draft-mtp", n_ctx=arguments.depth + 1024, **cache_types) as engine:
            _time_steps(engine, arguments.depth)


if __name__ == "__main__":
    raise SystemExit(guarded(main))
