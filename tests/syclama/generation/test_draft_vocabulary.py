"""A drafter guesses from the slices of the vocabulary that a text uses, and the text stays the same."""

from types import SimpleNamespace

import numpy as np
import pytest

import syclama
from bench.speed import synthetic
from graphs.vocabulary import VARIANT, slice_size
from sycl_backend.generations import CARDS
from syclama.generation import Prompt, Sequence
from syclama.generation.drafters.vocabulary import DraftVocabulary
from syclama.models import declare_network
from syclama.runtime.first_run.comparison import Mismatch
from syclama.runtime.first_run.fallback import without_variants
from syclama.runtime.first_run.pair import Pair
from syclama.runtime.first_run.vocabulary import check_vocabulary_subsets
from syclama.runtime.memory_plan import MemoryPlan
from syclama.sampling import Sampler
from tests.support.drafting import EXACT, counters, watch_guesses, with_fixed_drafts
from tests.support.heads import save_assistant, save_with_head
from tests.support.models import worst_nmse
from tests.support.planting import planted_fault
from tests.support.traffic import counting_traffic

# The small models have five slices of 256 tokens, and this prompt uses three.
PROMPT = [*range(10, 60), *range(600, 650), *range(800, 850)]
IS_INCLUDED = np.repeat([True, False, True, True, False], 256)


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    return save_with_head(tmp_path_factory.mktemp("head"), "qwen35", good=True)[0]


def use_subsets(monkeypatch):
    monkeypatch.setattr("syclama.runtime.memory_plan._MIN_VOCABULARY_FOR_SUBSETS", 0)
    monkeypatch.setattr("syclama.generation.drafters.vocabulary._PRIOR_TOKENS", 1)


def vocabulary_of(drafter, target):
    networks = [declare_network(synthetic.describe(f"synthetic:{name}"), CARDS["b70"]) for name in (drafter, target)]
    return DraftVocabulary(SimpleNamespace(memory_plan=SimpleNamespace(network=networks[0])), networks[1])


def sequence_of(*parts):
    return Sequence(Prompt(np.concatenate(parts).tolist()), Sampler())


def test_the_subset_follows_the_text():
    vocabulary = vocabulary_of("qwen3.5-9b", "qwen3.5-9b")
    size = slice_size(248320)
    rng = np.random.default_rng(0)
    english = rng.integers(0, 4 * size, 2000)
    chinese = rng.integers(13 * size, 16 * size, 2000)

    def slices(*sequences):
        return sorted(vocabulary.subset_for(sequences).slices)

    assert slices(sequence_of(english)) == [0, 1, 2, 3]
    assert slices(sequence_of(english, chinese[:10])) == [0, 1, 2, 3, 13, 14, 15]
    assert slices(sequence_of(english, chinese)) == [0, 1, 13, 14, 15]
    assert slices(sequence_of(english), sequence_of(chinese)) == [0, 1, 2, 3, 13, 14, 15]
    # One rare token is not worth its slice for long.
    assert slices(sequence_of([240000], english[:500])) == [0, 1, 2, 3]
    assert vocabulary.subset_for([sequence_of(np.tile(np.arange(0, 248320, 1000), 4))]) is None


def test_a_small_output_layer_is_cut_less_than_a_large_one():
    def n_slices(target):
        vocabulary = vocabulary_of("smollm2-135m", target)
        subset = vocabulary.subset_for([sequence_of(np.arange(50))])
        return len(subset.slices) if subset else 32

    assert n_slices("smollm2-135m") < n_slices("llama-3.1-8b")


@pytest.mark.parametrize("source", ["head", "offloaded head", "offloaded output", "assistant"])
def test_a_heads_logits_are_those_of_its_whole_output_layer(
    with_head, family, tmp_path, monkeypatch, pytestconfig, source
):
    path = with_head
    options = {"device": "cpu", "n_gpu_layers": 1} if source == "offloaded head" else {}
    if source == "offloaded output":
        options = {"override_tensor": "token_embd|^output=CPU"}
    if source == "assistant":
        if not pytestconfig.getoption("exhaustive"):
            pytest.skip("it needs --exhaustive")
        path = family("gemma4")[0]
        options = {"model_draft": save_assistant(tmp_path)[0]}

    def generate():
        llm = with_fixed_drafts(syclama.LLM(path, **EXACT, **options, draft_max=2))
        drafts = watch_guesses(llm)
        return llm.complete(PROMPT, max_tokens=12).tokens, drafts[0][1][0]

    expected, whole = generate()
    use_subsets(monkeypatch)
    found, logits = generate()
    assert found == expected and np.array_equal(np.isfinite(logits), IS_INCLUDED)
    assert worst_nmse(logits[IS_INCLUDED], whole[IS_INCLUDED]) < 1e-10


def test_a_draft_model_misses_only_tokens_outside_its_subset_and_sampling_is_unchanged(family, monkeypatch):
    path = family("qwen3moe")[0]
    use_subsets(monkeypatch)
    plain = syclama.LLM(path, **EXACT)
    llm = with_fixed_drafts(syclama.LLM(path, **EXACT, model_draft=path, draft_max=3))
    assert llm.complete(PROMPT, max_tokens=60).tokens == plain.complete(PROMPT, max_tokens=60).tokens
    # With its whole vocabulary, a model that drafts for itself is always right.
    assert 0.5 < counters(llm)["accepted_tokens"] / counters(llm)["drafted_tokens"] < 1
    sampled = {"max_tokens": 30, "temperature": 1, "seed": 3}
    assert llm.complete(PROMPT, **sampled).tokens == plain.complete(PROMPT, **sampled).tokens


def test_on_the_gpu_kernels_a_step_waits_once_even_as_its_subset_changes(with_head, monkeypatch):
    monkeypatch.setenv("SYCLAMA_KERNELS", "gpu-no-xmx")
    use_subsets(monkeypatch)
    llm = with_fixed_drafts(syclama.LLM(with_head, **EXACT, n_ubatch=48, n_parallel=2, draft_max=2))
    core = llm._engine.loop.core
    runner = core.drafter.executor.runners[-1]
    sequence = Sequence(Prompt([1, 600]), Sampler(temperature=0), 10)
    core.add(sequence)
    core.step()
    allocated_bytes = llm.model.device.allocated_bytes
    subsets = []
    while core.busy:
        with counting_traffic(llm.model.device) as counts:
            core.step()
        assert counts["waits"] == 1
        subsets.append(runner.vocabulary_subset)
    assert len(set(subsets)) > 1 and subsets[0] and llm.model.device.allocated_bytes == allocated_bytes
    plain = syclama.LLM(llm.model, **EXACT, n_ubatch=48, n_parallel=2, spec_type="none")
    assert sequence.tokens[2:] == plain.complete([1, 600], max_tokens=10).tokens


def test_the_first_run_check_finds_a_fault_in_a_subsets_kernels(with_head, monkeypatch):
    monkeypatch.setenv("SYCLAMA_KERNELS", "gpu-no-xmx")
    use_subsets(monkeypatch)
    llm = syclama.LLM(with_head, **EXACT, n_ubatch=48, n_parallel=2, draft_max=2)
    plan = llm._engine.memory_plan.head
    pair = Pair(llm.model.device, plan.network, plan.facts, plan.settings, seed=0)
    check_vocabulary_subsets(pair)
    assert pair.comparison.n_comparisons > 1
    with planted_fault(lambda kernel: kernel.name == "suppress_slices"), pytest.raises(Mismatch):
        check_vocabulary_subsets(pair)
    # A range that starts at the wrong row gives finite logits, which only the comparison can tell from the right ones.
    with monkeypatch.context() as patched, pytest.raises(Mismatch):
        patched.setattr("graphs.matmul.matrix._BufferPart.at", lambda part, offset: part._start.buffer.at(offset))
        check_vocabulary_subsets(pair)
    assert not MemoryPlan(plan.network, without_variants(plan.facts, [VARIANT]), plan.settings).uses_vocabulary_subsets
