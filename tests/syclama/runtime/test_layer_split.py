"""These test -sm layer. Several SYCL contexts on the CPU device stand in for cards."""

import json

import numpy as np
import pytest

import gguf_io
import syclama
from graphs.tuning.tuner import Tuner
from sycl_backend import Error
from syclama.context import Context
from syclama.model import open_model
from syclama.options import PlacementOptions
from syclama.placement import Placement
from syclama.runtime import pipeline
from syclama.runtime.batch import Input
from syclama.runtime.prompt import EmbeddingSpan
from syclama.runtime.settings import ContextSettings
from tests.support.drafting import EXACT, counters, with_fixed_drafts
from tests.support.families import save_family
from tests.support.heads import save_assistant, save_with_head
from tests.support.models import greedy, random_tokens, transformers_logits, worst_nmse

TOKENS = random_tokens(100)
TWO = "cpu,cpu"


def executor_for(path, **placement):
    model = open_model(path, Placement.from_options(PlacementOptions(**placement)))
    settings = ContextSettings.parse(n_ctx=128, type_k="f32", type_v="f32", n_ubatch=40)
    return model.new_executor(model.plan_memory(settings))


def layers_by_card(memory_plan):
    plans = [*memory_plan.earlier_cards, memory_plan]
    return [sum(map(plan.shard.runs_layer, plan.network.layers)) for plan in plans]


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(pipeline, "PART_ROWS", 8)


def test_three_cards_give_transformers_logits(family, tmp_path, small_parts):
    assert_transformers_logits(
        family("gemma3"), {"device": "cpu,cpu,cpu", "tensor_split": "3,2,2"}, [3, 2, 1], tmp_path
    )


@pytest.mark.parametrize(
    ("name", "placement", "layers"),
    [
        ("gemma3", {"device": TWO, "tensor_split": "2,3", "n_gpu_layers": 4}, [2, 2]),
        ("gemma3", {"device": TWO, "tensor_split": "2,3", "n_gpu_layers": 4, "op_offload_min_batch": 9}, [2, 2]),
        ("qwen3moe", {"device": TWO, "override_tensor": ["token_embd=CPU"]}, [1, 1]),
        ("gpt-oss", {"device": TWO, "cpu_moe": True}, [1, 1]),
        ("qwen35moe", {"device": TWO, "tensor_split": [1, 3]}, [1, 2]),
        ("nemotron-latent", {"device": TWO, "tensor_split": "9,1"}, [3, 2]),
    ],
)
@pytest.mark.exhaustive
def test_other_models_and_offloading_do_so_too(family, tmp_path, small_parts, name, placement, layers):
    assert_transformers_logits(family(name), placement, layers, tmp_path)


def assert_transformers_logits(model, placement, layers, tmp_path):
    """A prompt cache from the cards must also serve one device."""
    path, reference = model
    executor = executor_for(path, **placement)
    assert layers_by_card(executor.memory_plan) == layers
    assert len({runner.device.queue.sycl_context for runner in executor.runners}) == len(executor.runners)
    context = Context(executor, frozenset)
    expected = transformers_logits(reference, TOKENS)
    assert worst_nmse(context.eval(TOKENS[:37], all_logits=True), expected[:37]) <= 1e-5
    assert worst_nmse(context.eval(TOKENS[37:90]), expected[89]) <= 1e-5
    context.save(tmp_path / "cache")
    for each in (context, Context(executor_for(path, device="cpu"), frozenset)):
        each.restore(tmp_path / "cache")
        logits = np.concatenate([each.eval(piece, all_logits=True) for piece in np.split(TOKENS[90:], [8, 9])])
        assert worst_nmse(logits, expected[90:]) <= 1e-5


@pytest.mark.parametrize(("is_two_way", "n_largest_part"), [(False, 8), (True, 19)])
def test_the_parts_of_a_batch_fill_its_rows_as_one_device_does(family, small_parts, is_two_way, n_largest_part):
    path, _ = family("gemma3")
    span = EmbeddingSpan(5, np.random.default_rng(0).normal(size=(14, 256)).astype(np.float32), is_two_way)
    rows = Input(TOKENS[:35], range(35), n_logits=5, n_hidden_only=20, spans=[span])
    results = []
    for device in (TWO, "cpu"):
        executor = executor_for(path, device=device)
        logits = np.full((5, executor.memory_plan.network.n_vocab), np.nan, np.float32)
        hidden = np.full((25, 256), np.nan, np.float32)
        executor.forward([rows], logits, hidden)
        results.append((logits, hidden, executor.runners[-1].largest_batch.n_tokens))
    (logits, hidden, n_part_rows), (expected_logits, expected_hidden, n_padded_rows) = results
    assert (n_part_rows, n_padded_rows) == (n_largest_part, 36)
    assert worst_nmse(logits, expected_logits) <= 1e-5 and worst_nmse(hidden, expected_hidden) <= 1e-5


def test_a_batch_that_fails_on_the_second_card_leaves_no_trace(family, small_parts, monkeypatch):
    path, reference = family("gemma3")
    executor = executor_for(path, device=TWO)
    context = Context(executor, frozenset)
    context.eval(TOKENS[:10])
    last = executor.runners[-1]

    def fail_in_the_third_part(batch, shape, plans):
        if shape.lengths[0] > 26:
            raise Error("the card is lost")
        type(last).run_layers(last, batch, shape, plans)

    with monkeypatch.context() as patch, pytest.raises(Error, match="the card is lost"):
        patch.setattr(last, "run_layers", fail_in_the_third_part)
        context.eval(TOKENS[50:90])
    assert worst_nmse(context.eval(TOKENS[10:50]), transformers_logits(reference, TOKENS[:50])[-1]) <= 1e-5


@pytest.mark.exhaustive
def test_layers_that_share_a_cache_stay_with_the_assistant_that_reads_it(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 3
    reference = save_family(tmp_path / "model", "gemma4", num_hidden_layers=6, layer_types=kinds)
    gguf_io.convert(tmp_path / "model", tmp_path / "model.gguf", "f32")
    draft, _ = save_assistant(tmp_path / "assistant")
    llm = syclama.LLM(tmp_path / "model.gguf", **EXACT, device=TWO, tensor_split="9,1", model_draft=draft, draft_max=2)
    assert layers_by_card(llm._engine.executor.memory_plan) == [2, 4]
    assert with_fixed_drafts(llm).complete(TOKENS[:20], max_tokens=6).tokens == greedy(reference, TOKENS[:20], 6)
    assert counters(llm)["drafted_tokens"]


def test_several_sequences_with_a_draft_head_and_a_cache_in_host_memory(tmp_path, small_parts):
    path, reference, _ = save_with_head(tmp_path, "qwen35", good=True)
    keywords = EXACT | {"n_ctx": 512, "n_parallel": 2, "cache_ram": 64, "draft_max": 3}
    llm = with_fixed_drafts(syclama.LLM(path, **keywords, device=TWO))
    prompts = [random_tokens(200, seed) for seed in range(3)]
    answers = llm.complete(prompts, max_tokens=6)
    assert [answer.tokens for answer in answers] == [greedy(reference, prompt, 6) for prompt in prompts]
    assert counters(llm)["accepted_tokens"] and llm._engine.cache.host_bytes_used
    longer = prompts[0] + answers[0].tokens + TOKENS[:20]
    assert llm.complete(longer, max_tokens=2).tokens == greedy(reference, longer, 2)
    assert counters(llm)["cached_tokens"] >= 150


def test_embeddings_are_those_of_one_device(family, small_parts):
    path, _ = family("gemma3")
    on_two, on_one = (syclama.LLM(path, **EXACT, device=device).embed("It was a " * 9) for device in (TWO, "cpu"))
    assert worst_nmse(on_two, on_one) <= 1e-5


@pytest.mark.exhaustive
def test_each_card_streams_and_caches_the_experts_of_its_own_layers(family):
    path, reference = family("qwen3moe")
    model = syclama.load(path, TWO, cpu_moe=True, op_offload_min_batch=33)
    context = model.context(128, "f32", "f32", n_ubatch=40, moe_cache_mib=14)
    executor = context._executor
    logits = [context.eval(piece, all_logits=True) for piece in np.split(TOKENS[:64], [40, *range(44, 64)])]
    assert worst_nmse(np.concatenate(logits), transformers_logits(reference, TOKENS[:64])) <= 1e-5
    assert executor.n_streamed_batches == 1
    for card in executor.runners[1:]:
        assert card.memory_plan.expert_cache.totals["hits"] and card.memory_plan.expert_cache.totals["misses"]


@pytest.mark.exhaustive
def test_each_card_has_its_own_first_run_check(family, cli, monkeypatch):
    monkeypatch.setenv("SYCLAMA_KERNELS", "gpu-plain")
    flags = "run", "-m", family("qwen2")[0], "-p", "It was", "-n", 8, "--temp", 0, "-c", 64, "-ub", 8
    expected = cli(*flags).out
    monkeypatch.setenv("SYCLAMA_TUNE", "on")
    monkeypatch.setattr(Tuner, "tune", lambda tuner, *arguments: tuner.tuning_results())
    status, out, err = cli(*flags, "-dev", TWO, "--explain")
    assert (status, out) == (0, expected)
    assert err.count("kernels agree with the CPU's") == 2 and "for layer 0:" in err and "for layer 1:" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-dev cpu,cpu,cpu", "among at most 2 of the 3 devices"),
        ("-dev cpu,cpu -ngl 1", "or raise -ngl"),
        ("-dev cpu,cpu -ts 1,1,1", "-ts has 3 shares, and there are 2 devices"),
        ("-dev cpu -ts 3,1", "there is one device"),
        ("-dev cpu,cpu -ts 1,-1", "numbers of 0 or more"),
        ("-dev cpu,cpu -ts nan,1", "numbers of 0 or more"),
        ("-dev cpu,cpu -ts half", "numbers of 0 or more"),
        ("-dev cpu,cpu -sm tensor -ts 3,1", "equal shares"),
        ("-dev cpu,cpu -sm none -mg 2", "past the end of -dev"),
        ("-dev cpu,SYCL9", "there is no device"),
    ],
)
def test_a_division_that_cannot_be_is_refused(cli, family, flags, message):
    status, _, err = cli("plan", "-m", family("qwen2")[0], *flags.split())
    assert status and message in err and err.count("\n") == 1


@pytest.mark.parametrize(
    "flags", ["-sm layer", "-ts 1", "-ts 0,0", "-dev cpu,cpu -ts 0,1", "-dev cpu,cpu -sm none -mg 1"]
)
def test_these_leave_one_device(cli, family, flags):
    status, out, err = cli("plan", "-m", family("qwen2")[0], "--json", *flags.split())
    assert (status, err, len(json.loads(out)["parts"])) == (0, "", 1)
