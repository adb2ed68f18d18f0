"""The first-run check, with the CPU device standing in for a card: it runs the GPU kernels, and faults are planted."""

import functools
import warnings
from collections import defaultdict

import numpy as np
import pytest

import gguf_io
import syclama
from graphs.int8 import Int8Prefill
from graphs.tuning import Tuner, tuner_of
from sycl_backend import Device, Error, default_backend
from sycl_backend.discovery import with_kernels
from sycl_backend.generations import CARDS
from syclama.files import open_model_file
from syclama.model import open_model
from syclama.models import declare_network
from syclama.options import LLMOptions
from syclama.placement import Placement
from syclama.runtime.first_run import explain_check, fallback
from syclama.runtime.first_run.batches import covering_batches, graphs_of
from syclama.runtime.first_run.layers import one_layer_of_each_kind
from syclama.runtime.first_run.pair import watched_plan
from syclama.runtime.first_run.trial import Failed, Passed, run_trial
from syclama.runtime.int8_rule import Int8Rule
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.model_settings import settings_for
from tests.support.dflash import save_drafter
from tests.support.families import FAMILIES, save_family
from tests.support.heads import save_assistant, save_with_head
from tests.support.models import edited_copy, random_tokens, worst_nmse
from tests.support.planting import kernels_of, planted_fault

Q8_0 = {"type_k": "q8_0", "type_v": "q8_0"}
CENTRED = {"type_k": "kv4", "type_v": "kv2"}
# This model has a recurrent layer, attention and experts. It is narrow, since emulated kernels are slow.
HYBRID = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
HYBRID |= {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
HYBRID |= {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
SMALL = {"n_ctx": 1024, "n_ubatch": 64, "kv_exact": 4, **CENTRED}
DRAFTING = {"n_parallel": 2, "spec_type": "ngram", "draft_max": 3}


class ZeroedDevice(Device):
    """Its memory starts as zeros, so an index that a faulty kernel has failed to write is still in range."""

    peak_bytes = 0

    def allocate(self, buffers, purpose=""):
        super().allocate(buffers, purpose)
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
        for buffer in buffers:
            self.write(buffer, np.zeros(buffer.nbytes, np.uint8))


def new_card(kernels="gpu-16"):
    found = default_backend().select("cpu")
    return default_backend().create_device(found.handle, with_kernels(found.facts, kernels), ZeroedDevice)


def plan_for(network, **keywords):
    options = LLMOptions.from_keywords(keywords)
    draft_file = open_model_file(options.model_draft) if options.model_draft else None
    return MemoryPlan(network, network.weights.facts, settings_for(network, options, draft_file))


def loaded_plan(card, path, **keywords):
    options = LLMOptions.from_keywords(keywords | {"device": card})
    model = open_model(path, Placement.from_options(options), options)
    plan = plan_for(model.network, **keywords)
    for weights in plan.weights:
        weights.upload(card)
    return plan


def trial_of(card, plan):
    return run_trial(card, plan, plan.facts, seed=0)


@pytest.fixture(scope="module")
def quantized(family):
    """`quantized(name)` returns the file of a family's model in q8_0."""

    @functools.cache
    def convert(name):
        path, _ = family(name)
        target = path.with_suffix(".q8_0.gguf")
        gguf_io.convert(path.with_name(name.replace("phi3", "phi")), target, "q8_0")
        return target

    return convert


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save_family(folder, "qwen35moe", **HYBRID)
    gguf_io.convert(folder, folder / "model.gguf", "q8_0")
    return folder / "model.gguf"


@pytest.fixture
def checks_on(monkeypatch):
    """Turn the check on as a card has it, but leave out the tuner's own trials, which would find the faults first."""
    monkeypatch.setenv("SYCLAMA_TUNE", "on")
    monkeypatch.setattr(Tuner, "tune", lambda tuner, *arguments: tuner.tuning_results())


@pytest.fixture
def trials(monkeypatch):
    """This list gets the outcome of each trial."""
    outcomes = []

    def run_and_record(*arguments):
        outcomes.append(run_trial(*arguments))
        return outcomes[-1]

    monkeypatch.setattr(fallback, "run_trial", run_and_record)
    return outcomes


def assert_each_fault_is_caught(card, path, by_name=False, **keywords):
    """A kernel is built for each format and shape. With `by_name`, all builds of one kernel go wrong together."""
    plan = loaded_plan(card, path, **keywords)
    builds = defaultdict(set)
    kernels = kernels_of(plan)
    for kernel in kernels:
        builds[kernel.name if by_name else kernel].add(kernel)
    assert isinstance(trial_of(card, plan), Passed)
    missed = []
    for faulty in builds.values():
        with planted_fault(faulty.__contains__):
            outcome = trial_of(card, plan)
        if not isinstance(outcome, Failed) or faulty.isdisjoint(outcome.launched + outcome.suspects):
            missed.append(faulty.pop().name)
    assert len(builds) > 10
    assert missed == []
    return {kernel.name for kernel in kernels}


def test_a_fault_in_any_kernel_of_a_model_is_caught(hybrid, pytestconfig):
    by_name = not pytestconfig.getoption("exhaustive")
    # Batches of 64 tokens then run in int8, and smaller ones launch the kernels that those would have.
    names = assert_each_fault_is_caught(new_card(), hybrid, by_name, **SMALL, **DRAFTING, int8_prefill="on")
    assert {"rotate_inputs_gpu", "requantize_gpu", "matmul_int8_xmx", "matmul_split_k"} <= names


@pytest.mark.parametrize(
    ("name", "kernels", "cache"),
    [
        ("llama3", "gpu-16", Q8_0),
        ("llama3", "gpu-8", CENTRED),
        ("gpt-oss", "gpu-16", Q8_0),
        ("gemma4", "gpu-16", Q8_0),
        ("deepseek2", "gpu-16", Q8_0),
        ("nemotron_h_moe", "gpu-8", Q8_0),
    ],
)
@pytest.mark.exhaustive
def test_a_fault_in_any_kernel_of_other_models_is_caught(quantized, name, kernels, cache):
    assert_each_fault_is_caught(new_card(kernels), quantized(name), n_ctx=1024, n_ubatch=128, **cache, **DRAFTING)


@pytest.mark.exhaustive
def test_a_fault_in_any_kernel_of_a_draft_head_is_caught(quantized, tmp_path):
    with_head, _, _ = save_with_head(tmp_path / "head", "qwen35")
    assert_each_fault_is_caught(new_card(), with_head, **SMALL)
    assistant, _ = save_assistant(tmp_path / "assistant")
    assert_each_fault_is_caught(new_card(), quantized("gemma4"), **SMALL | Q8_0, model_draft=assistant)


@pytest.mark.exhaustive
def test_a_fault_in_a_kernel_of_a_block_drafter_is_caught(family, tmp_path):
    path, _ = family("qwen2")
    drafter = save_drafter(tmp_path, path.with_suffix(""), version=2, target_layer_ids=[0])
    card = new_card("gpu-no-xmx")
    plan = loaded_plan(card, path, n_ctx=128, n_ubatch=8, n_parallel=1, model_draft=drafter.path)
    assert isinstance(trial_of(card, plan), Passed)
    for name in ("convolve_block", "list_candidates", "score_candidates", "walk_candidates"):
        with planted_fault(lambda kernel, name=name: kernel.name == name):
            outcome = trial_of(card, plan)
        assert isinstance(outcome, Failed) and name in [getattr(each, "name", "") for each in outcome.launched]


@pytest.mark.exhaustive
def test_a_fault_in_any_kernel_of_ngram_embeddings_is_caught(tmp_path):
    save_family(tmp_path, "qwen4exp", **HYBRID, ple_layer_ids=[1])
    gguf_io.convert(tmp_path, tmp_path / "model.gguf", "q8_0")
    card = new_card()
    plan = loaded_plan(card, tmp_path / "model.gguf", n_ctx=32, n_ubatch=8, spec_type="ngram", draft_max=3, **Q8_0)
    assert isinstance(trial_of(card, plan), Passed)
    names = {
        "ngram_hash",
        "ngram_save_tokens",
        "dequantize_fetched",
        "stream_gate",
        "ngram_convolve",
        "ngram_save_inputs",
    }
    for name in names:
        with planted_fault(lambda kernel, name=name: kernel.name == name):
            outcome = trial_of(card, plan)
        assert isinstance(outcome, Failed), name
        assert outcome.name in ("ngram_embeddings", "stream_gate", "ngram_convolution")


@pytest.mark.exhaustive
def test_a_card_that_ignores_two_way_spans_is_caught(quantized, monkeypatch):
    card = new_card()
    plan = loaded_plan(card, quantized("gemma3"), n_ctx=128, n_ubatch=8, **Q8_0)
    assert isinstance(trial_of(card, plan), Passed)
    monkeypatch.setattr("syclama.runtime.executor.two_way_positions", lambda batch, starts: {})
    assert trial_of(card, plan).name == "attention"


@pytest.mark.parametrize("name", ["qwen3moe", "gpt-oss", "gemma4", "deepseek2"])
@pytest.mark.exhaustive(unless={"name": ["qwen3moe"]})
def test_the_batches_launch_all_that_a_card_ever_does(quantized, name):
    """Graphs are only built here, so the card can be a real one, with its largest batch and a long context."""
    network = declare_network(open_model_file(quantized(name)), CARDS["b70"])
    plan = plan_for(network, n_ctx=32768, n_ubatch=4096, **Q8_0, n_parallel=3)
    few_layers = watched_plan(one_layer_of_each_kind(plan), plan.facts, plan.settings)
    graphs = [graph for batch in covering_batches(few_layers) for graph in graphs_of(few_layers, batch)]
    reached = {kernel for graph in graphs for kernel in graph.kernels}
    # These run before or after a batch, and the tests above plant faults in them.
    others = {"dequantize_rows", "column_maxima", "top_k", "take_tokens"}
    assert [kernel.name for kernel in kernels_of(plan) if kernel not in reached and kernel.name not in others] == []


def test_layers_whose_weights_differ_in_format_are_of_two_kinds(family, quantized, tmp_path):
    name = "blk.5.ffn_down.weight"
    in_f32 = gguf_io.read(family("smollm3")[0]).tensors[name]
    path = edited_copy(
        quantized("smollm3"), tmp_path / "mixed.gguf", tensors={name: ("f32", in_f32.shape, in_f32.data)}
    )
    plan = plan_for(declare_network(open_model_file(path), CARDS["b70"]))
    assert one_layer_of_each_kind(plan).layers == [0, 3, 5]  # Layer 3 has no RoPE.


@pytest.mark.parametrize(
    "pattern", ["token_embd|exps|shexp|ssm_out|attn_q|^output", pytest.param("ffn_", marks=pytest.mark.exhaustive)]
)
def test_the_check_covers_a_cards_part_of_a_round_trip(hybrid, pattern):
    card = new_card()
    plan = loaded_plan(card, hybrid, **SMALL, override_tensor=f"{pattern}=CPU")
    outcome = trial_of(card, plan)
    assert isinstance(outcome, Passed) and "round trip" in outcome.launched
    if pattern == "ffn_":
        with planted_fault(lambda kernel: kernel.name == "norm_gate_add"):
            assert isinstance(trial_of(card, plan), Failed)


def test_a_fault_in_loading_weights_is_caught(hybrid):
    card = new_card()
    with planted_fault(lambda kernel: kernel.name == "repack"):
        plan = loaded_plan(card, hybrid, **SMALL)
    assert isinstance(trial_of(card, plan), Failed)


def test_one_wrong_value_in_a_launch_is_caught(hybrid):
    def negate_largest(words):
        values = words.view(np.float32)
        values[np.abs(values).argmax()] *= -1
        return words

    card = new_card()
    plan = loaded_plan(card, hybrid, **SMALL)
    for name in ("matmul_decode", "combine"):
        with planted_fault(lambda kernel, name=name: kernel.name == name, negate_largest):
            assert isinstance(trial_of(card, plan), Failed)


def test_a_wrong_kernel_gives_way_with_one_warning_and_is_remembered(hybrid, checks_on, trials):
    path = hybrid
    tokens = random_tokens(5)
    with planted_fault(lambda kernel: kernel.name == "delta_gpu"):
        card = new_card()
        model = syclama.load(path, card)
        weights_bytes = card.allocated_bytes
        card.peak_bytes = 0
        with pytest.warns(UserWarning, match="delta rule with .* is passed over: .* differed from the CPU's") as caught:
            context = model.context(**SMALL)
        assert len(caught) == 1
        assert card.peak_bytes == card.allocated_bytes > weights_bytes
        found = context.eval(tokens, all_logits=True)
        assert len(tuner_of(card).tuning_results().faults) == 1

        n_trials = len(trials)
        with warnings.catch_warnings(action="error"):
            next_process = syclama.load(path, new_card())
            plan = next_process.plan_memory(context._memory_plan.settings)
            next_process.new_executor(plan)
        assert len(trials) == n_trials
        assert "agree with the CPU's" in explain_check(next_process.device, plan)[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SYCLAMA_TUNE", "off")
        expected = syclama.load(path, new_card()).context(**SMALL).eval(tokens, all_logits=True)
    assert worst_nmse(found, expected) < 1e-3


def test_a_wrong_kernel_that_has_no_substitute_is_an_error(hybrid, checks_on, monkeypatch):
    card = new_card()
    model = syclama.load(hybrid, card)
    with planted_fault(lambda kernel: kernel.name == "select_top_k"):
        with pytest.raises(Error, match=r"the kernel select_top_k gives other results .*; use -dev cpu"):
            model.context(**SMALL)
        assert not tuner_of(card).tuning_results().faults
        monkeypatch.setenv("SYCLAMA_TUNE", "off")
        model.context(**SMALL)


@pytest.mark.exhaustive
def test_a_wrong_int8_kernel_leaves_fp16_unless_int8_was_demanded(hybrid, checks_on, monkeypatch):
    with planted_fault(lambda kernel: kernel.name == "requantize_gpu"):
        with pytest.raises(Error, match=r"requantize_gpu.* gives other results .*; use --int8-prefill auto"):
            syclama.load(hybrid, new_card()).context(**SMALL, int8_prefill="on")
        monkeypatch.setattr(Int8Rule, "for_matrix", lambda *arguments: Int8Prefill.IF_FASTER)
        monkeypatch.setattr("graphs.matmul.multiply.UNTUNED_MIN_TOKENS", 256)
        with pytest.warns(UserWarning, match="int8 xmx .* passed over"):
            context = syclama.load(hybrid, new_card()).context(**SMALL | {"n_ubatch": 256})
    names = {kernel.name for kernel in context._memory_plan.kernels}
    assert "matmul_xmx" in names and "requantize_gpu" not in names


@pytest.mark.parametrize("kernels", ["gpu-16", "gpu-8"])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.exhaustive
def test_right_kernels_stay_far_within_the_limits(quantized, name, kernels):
    card = new_card(kernels)
    outcome = trial_of(card, loaded_plan(card, quantized(name), n_ctx=1024, n_ubatch=128, **Q8_0))
    assert isinstance(outcome, Passed)
    assert outcome.worst_excess < 0.5
