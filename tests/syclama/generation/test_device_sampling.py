"""With the GPU kernels, steps that sample on the device, run ahead or chain a draft give what plain steps give."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import syclama
from syclama.generation import Prompt, Sequence
from syclama.generation.core import EngineCore
from syclama.generation.drafters import ModelDrafter
from syclama.logits import whole_row
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.fit import plan_memory
from syclama.runtime.settings import ContextSettings
from syclama.sampling import Sampler
from tests.support.heads import save_with_head
from tests.support.interrupts import assert_pool_is_empty
from tests.support.models import random_tokens, worst_nmse
from tests.support.traffic import counting_traffic

F32 = {"type_k": "f32", "type_v": "f32"}


@pytest.fixture(autouse=True)
def gpu_kernels(monkeypatch):
    monkeypatch.setenv("SYCLAMA_KERNELS", "gpu-no-xmx")


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    """This model has a KV cache, recurrent states, and a head that is often right."""
    return save_with_head(tmp_path_factory.mktemp("head"), "qwen35", good=True)[0]


@pytest.fixture(scope="module")
def load(family):
    return functools.cache(lambda name: syclama.load(family(name)[0]))


@pytest.fixture
def both_ways(monkeypatch):
    """`both_ways(action)` returns the result of `action()` on the device, and then its result from whole logits."""

    def run(action):
        on_device = action()
        with monkeypatch.context() as patched:
            patched.setattr(ModelExecutor, "samples_on_device", False)
            return on_device, action()

    return run


def new_executor(model, n_slots, **options):
    settings = replace(ContextSettings.parse(**F32 | {"n_ctx": 512, "n_ubatch": 48} | options), n_slots=n_slots)
    return ModelExecutor(model.device, plan_memory(model.device, model.network, settings))


def run_all(core, sequences):
    for sequence in sequences:
        core.add(sequence)
    while core.busy:
        core.step()
    return [(sequence.tokens, sequence.finish_reason, sequence.n_cached) for sequence in sequences]


@pytest.mark.parametrize("name", ["qwen35", "gemma4", "kv4"])
@pytest.mark.exhaustive(unless={"name": ["qwen35"]})  # Windows and exact ends go back as they do after a draft.
def test_an_unwanted_step_leaves_the_cache_as_if_it_had_not_run(load, both_ways, monkeypatch, name):
    """The sequences end in each way, and the penalty makes the device's predictions wrong."""
    monkeypatch.setattr(Sampler, "is_predictable", True)
    options = {"type_k": "kv4", "type_v": "kv4"} if name == "kv4" else {}
    n_prompt = 2 if name == "qwen35" else 62  # After 62, the steps that are taken back fill a page and start one.
    taken_back = []
    take_back = EngineCore._take_back

    def note_and_take_back(core, sequence):
        if core._ahead and sequence in core._ahead.entries:
            taken_back.append(sequence.tokens[0])
        take_back(core, sequence)

    monkeypatch.setattr(EngineCore, "_take_back", note_and_take_back)

    def generate():
        core = EngineCore(new_executor(load("qwen3" if options else name), 8, **options))
        samplers = Sampler(seed=1), Sampler(temperature=0), Sampler(seed=2), Sampler(seed=3, repeat_penalty=0.1)
        prompts = [Prompt([index, *random_tokens(n_prompt - 1, index)]) for index in range(4)]
        sequences = [Sequence(prompt, sampler, 5) for prompt, sampler in zip(prompts, samplers, strict=True)]
        stopped, ended, cancelled, _ = sequences
        stopped.on_token = lambda token, logits: stopped.n_generated == 2
        end_ids = ended._end_ids = set()
        ended.on_token = lambda token, logits: end_ids.update(range(1280) if ended.n_generated == 2 else ())

        def cancel_later(token, logits):
            cancelled.requested_finish = "cancelled" if cancelled.n_generated == 4 else None

        cancelled.on_token = cancel_later
        results = run_all(core, sequences[:3]) + run_all(core, sequences[3:])
        next_turns = [Sequence(Prompt([*sequence.tokens, 5]), Sampler(), 1) for sequence in sequences]
        rows = []
        for sequence in next_turns:
            sequence.on_token = lambda token, logits: rows.append(whole_row(logits).copy())
        n_cached = [n_cached for _, _, n_cached in run_all(core, next_turns)]
        while core.cache.prefixes.on_device:
            core.cache.prefixes.evict_oldest()
        assert_pool_is_empty(core.executor)
        return results, n_cached, np.stack(rows)

    (*found, rows), (*expected, expected_rows) = both_ways(generate)
    assert found == expected and worst_nmse(rows, expected_rows) < 1e-7
    assert [reason for _, reason, _ in found[0]] == ["stop", "stop", "cancelled", "length"]
    assert found[1][:2] == [n_prompt + 1, n_prompt + 2] and set(taken_back) == {0, 1, 2, 3}


def test_a_context_that_runs_ahead_can_be_left_at_any_token(load, both_ways, tmp_path):
    def use():
        context = load("qwen35").context(512, **F32, n_ubatch=48)
        stream = context.generate([1, 2, 3], seed=0)
        next(stream), next(stream)
        context.save(tmp_path / "saved")
        next(stream), next(stream)
        logits = context.eval([7])
        list(context.generate([], 4, seed=1, repeat_penalty=0.1))
        next(stream)
        context.truncate(len(context.tokens) - 1)
        next(stream)
        return context.tokens, (tmp_path / "saved").read_bytes(), logits.tolist()

    found, expected = both_ways(use)
    assert found == expected


def test_default_sampling_runs_ahead_and_wrong_predictions_stop_that(load):
    def count_steps_ahead(sampler):
        core = EngineCore(new_executor(load("qwen35"), 1))
        core.add(Sequence(Prompt([1, 2, 3]), sampler, 6))
        n_ahead = 0
        while core.busy:
            core.step()
            n_ahead += 1 if core._ahead else 0
        return n_ahead

    assert count_steps_ahead(Sampler(seed=0)) == 4
    assert count_steps_ahead(Sampler(seed=0, logit_bias={9: 100})) == 0


def test_rows_are_read_from_a_batch_with_more_logits_than_their_buffer(load, both_ways, monkeypatch):
    monkeypatch.setattr("syclama.runtime.batch_buffers._MAX_LOGIT_ROWS", 2)

    def generate():
        sequences = [Sequence(Prompt([seed]), Sampler(seed=seed, top_k=0), 2) for seed in range(3)]
        return run_all(EngineCore(new_executor(load("qwen35"), 4)), sequences)

    found, expected = both_ways(generate)
    assert found == expected


def drafted_steps(core, sequences):
    """Run `sequences`. Return their texts, how many guesses were right, and the waits of each drafted step."""
    core.draft_length = None
    for sequence in sequences:
        core.add(sequence)
    waits = []
    while core.busy:
        n_drafted = core.counters["drafted_tokens"]
        with counting_traffic(core.executor.device) as counts:
            core.step()
        if core.counters["drafted_tokens"] > n_drafted:
            waits.append(counts["waits"])
    return [sequence.tokens for sequence in sequences], core.counters["accepted_tokens"], waits


def test_a_heads_guesses_are_chained_on_the_device(with_head, monkeypatch):
    def generate():
        llm = syclama.LLM(with_head, **F32, n_ctx=512, n_ubatch=48, n_parallel=2, draft_max=2)
        sequences = [Sequence(Prompt([1, seed]), Sampler(seed=seed, top_k=2), 5 + 2 * seed) for seed in range(2)]
        return llm._engine.loop.core.drafter, *drafted_steps(llm._engine.loop.core, sequences)

    head, *found, waits = generate()
    assert found[1] and set(waits) == {1}
    # Finished sequences give up their hidden states when the pool runs short.
    assert head.reserve_hidden_states(head._pool.n_free - head._n_spare_states + 1)

    # This pool is too small for the model's batches, which then give whole logits and hidden states to the host.
    monkeypatch.setattr("syclama.runtime.hidden_pool._ROWS_FOR_PREFIXES", 0)
    monkeypatch.setattr("syclama.runtime.hidden_pool._ROWS_PER_SEQUENCE", 2)
    _, *through_the_host, waits = generate()
    assert found == through_the_host and min(waits) > 1


def test_a_draft_models_guesses_are_chained_on_the_device(load, both_ways):
    def generate(min_probability=0):
        model = load("qwen35")
        drafter = ModelDrafter(new_executor(model, 1), model.network, 3, min_probability)
        return drafted_steps(EngineCore(new_executor(model, 0), drafter), [Sequence(Prompt([1]), greedy, 9)])

    greedy = Sampler(temperature=0)
    (*found, waits), (*expected, _) = both_ways(generate)
    assert found == expected and waits == [1, 1]
    # After a draft of which the model was unsure, each has one guess.
    assert generate(min_probability=1) == (found[0], 5, [1, 1, 1])
