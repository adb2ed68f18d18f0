"""Without `-ub`, a GPU, and a CPU that prefills in int8, take the largest batch that memory allows."""

from dataclasses import replace

import pytest

from bench.speed import synthetic
from sycl_backend.generations import CARDS
from syclama.files import open_model_file
from syclama.models import declare_network
from syclama.runtime.fit import affordable_plan
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.settings import ContextSettings
from tests.support.devices import CPU
from tests.support.models import edited_copy

MARGIN = 512 << 20
PLENTY = 8 << 30
B70 = CARDS["b70"]


@pytest.fixture
def network(tiny, tmp_path):
    path = edited_copy(tiny.path, tmp_path / "long.gguf", {"llama.context_length": 1 << 24})
    return declare_network(open_model_file(path), B70)


def chosen(network, room, facts=B70, draft=None, **options):
    settings = replace(ContextSettings.parse(**{"n_ctx": 8192} | options), draft=draft)
    return affordable_plan(network, facts, settings, lambda plan: room).settings


def bytes_with(network, n_ubatch, **options):
    plan = MemoryPlan(network, B70, ContextSettings.parse(**{"n_ctx": 8192, "n_ubatch": n_ubatch} | options))
    return plan.kv_bytes + plan.workspace_bytes


@pytest.mark.parametrize("n_ubatch", [4096, 2048, 1024])
def test_the_batch_is_the_largest_that_leaves_a_margin(network, n_ubatch):
    room = bytes_with(network, n_ubatch) + MARGIN
    assert chosen(network, room).n_ubatch == n_ubatch
    assert chosen(network, room - 1).n_ubatch == n_ubatch // 2


@pytest.mark.parametrize(
    ("options", "n_ubatch"),
    [({}, 4096), ({"n_ubatch": 512}, 512), ({"n_batch": 1500}, 1500), ({"n_batch": 100}, 100), ({"n_ctx": 700}, 700)],
)
def test_what_the_user_set_limits_the_batch(network, options, n_ubatch):
    assert chosen(network, PLENTY, **options).n_ubatch == n_ubatch


@pytest.mark.parametrize(
    ("isa", "int8_prefill", "room", "n_ubatch"),
    [
        ("avx-vnni", "auto", PLENTY, 2048),
        ("avx-vnni", "auto", MARGIN, 512),
        ("avx-vnni", "off", PLENTY, 512),
        ("avx2", "auto", PLENTY, 512),
        ("avx2", "on", PLENTY, 2048),
    ],
)
def test_a_cpu_takes_a_larger_batch_only_for_int8(tmp_path, isa, int8_prefill, room, n_ubatch):
    facts = CPU.with_hardware(isa=isa)
    path = synthetic.build("synthetic:smollm2-135m:q4_0:1", tmp_path)
    settings = chosen(declare_network(open_model_file(path), facts), room, facts, int8_prefill=int8_prefill)
    assert settings.n_ubatch == n_ubatch
    assert settings.n_shared_prefill == 128


def test_a_draft_model_is_counted(network):
    assert chosen(network, bytes_with(network, 4096) + MARGIN, draft=network).n_ubatch < 4096


def test_a_large_batch_never_costs_the_exact_ends(network):
    settings = chosen(network, PLENTY, n_ctx=4096, type_k="q8_0", type_v="q8_0")
    assert (settings.n_ubatch, settings.kv_exact) == (4096, 128)


def test_the_batch_shrinks_only_if_nothing_else_fits_and_says_so(network, caplog):
    assert chosen(network, bytes_with(network, 512)).n_ubatch == 512
    assert not caplog.text
    room = bytes_with(network, 128)
    assert chosen(network, room, n_ubatch=512).n_ubatch == 512
    assert chosen(network, room).n_ubatch == 128
    assert "batches have 128 tokens" in caplog.text


def test_the_longest_context_leaves_room_for_a_cheap_batch(network):
    small_batches = chosen(network, 2 * MARGIN, n_ctx="max", n_ubatch=512)
    settings = chosen(network, 2 * MARGIN, n_ctx="max")
    assert settings.n_ubatch > 512
    assert 0.9 * small_batches.n_ctx <= settings.n_ctx < small_batches.n_ctx


@pytest.mark.parametrize(
    ("options", "n_tokens", "n_ubatch", "is_noted"),
    [
        ({"n_ubatch": 64}, 256, 288, True),
        ({"n_batch": 64}, 256, 288, True),
        ({"n_ubatch": 259}, 256, 259, False),
        ({}, 1120, 1152, False),
        ({"n_ctx": 1000}, 1120, 1000, False),
    ],
)
def test_a_batch_holds_a_two_way_span_beside_the_other_slots(caplog, options, n_tokens, n_ubatch, is_noted):
    assert ContextSettings.parse(4, **options).with_room_for_span(n_tokens).n_ubatch == n_ubatch
    assert (f"batches have {n_ubatch} tokens" in caplog.text) == is_noted


def test_the_batch_never_shrinks_below_a_two_way_span(network):
    settings = ContextSettings.parse(n_ctx=8192).with_room_for_span(280)
    assert affordable_plan(network, B70, settings, lambda plan: bytes_with(network, 288)).settings.n_ubatch == 288
    assert affordable_plan(network, B70, settings, lambda plan: bytes_with(network, 128)).settings.n_ubatch >= 288
