"""The plan, the runner and the first-run check of image encoders, for every kind of projector."""

import warnings

import numpy as np
import pytest

import gguf_io
from graphs.attention import Policy
from graphs.tuning import Tuner, tuner_of
from sycl_backend import Error, open_device
from sycl_backend.generations import CARDS
from syclama.runtime.encoder import EncoderPlan, EncoderRunner
from syclama.runtime.first_run import checked_encoder, image_encoder
from syclama.vision import KINDS, Tile, declare_encoder
from tests.support.devices import CPU, fresh_device
from tests.support.planting import planted_fault
from tests.support.vision_kinds import family_of


def plan_of(path, facts, max_tokens=None, policy=None):
    return EncoderPlan(declare_encoder(gguf_io.read(path), facts), facts, max_tokens, policy)


def random_tile(plan, grid):
    shape = (*(plan.encoder.token_size * np.array(grid)), 3)
    return Tile(np.random.default_rng(0).integers(0, 256, shape, np.uint8), grid, b"")


def nmse(found, expected):
    return np.square(found - expected).sum() / np.square(expected).sum()


@pytest.fixture(scope="module")
def f16_projector(vision_model, tmp_path_factory):
    target = tmp_path_factory.mktemp("f16") / "model.gguf"
    return gguf_io.convert(vision_model("idefics3").folder, target, "f16")[1]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("facts", [CPU, CARDS["a770"], CARDS["b70"]], ids=["cpu", "a770", "b70"])
def test_tiles_of_all_sizes_fit_the_plan_and_share_few_graphs(vision_model, kind, facts):
    plan = plan_of(vision_model(family_of(kind)).projector, facts, max_tokens=300)
    smallest = plan.encoder.max_tile_tokens(1)
    sizes = {plan.padded(n_tokens) for n_tokens in range(smallest, plan.max_tile_tokens + 1)}
    assert len(sizes) < 90
    for n_tokens in sorted(sizes)[::-3]:
        for slot, nbytes in plan.packed_graph(n_tokens).scratch_sizes().items():
            assert nbytes <= plan.arena.slots[slot].nbytes


@pytest.mark.parametrize("card", ["a770", "b70"])
@pytest.mark.parametrize("mode", ["auto", "tiled"])
def test_16k_patches_need_no_matrix_of_scores(vision_model, card, mode):
    path = vision_model("qwen3vl").projector
    plan = plan_of(path, CARDS[card], 4096, Policy(mode))
    attention = plan.attention_plan(4096)
    assert attention.spec.n_keys == 16384
    assert attention.workspace_bytes < 2 * 16384**2


@pytest.mark.parametrize("mode", ["tiled", "split", "fused", "chunked"])
def test_padding_changes_nothing_on_any_attention_path(vision_model, mode):
    device = open_device("cpu")
    path = vision_model("qwen3vl").projector
    exact = plan_of(path, device.facts, 35)
    padded = plan_of(path, device.facts, 64, Policy(mode))
    assert (exact.padded(35), padded.padded(35)) == (35, 36)
    tile = random_tile(exact, (5, 7))
    (expected,) = EncoderRunner(device, exact).encode([tile])
    # The larger tile leaves keys behind.
    _, found = EncoderRunner(device, padded).encode([random_tile(padded, (8, 8)), tile])
    assert nmse(found, expected) < 1e-6


def test_the_runner_takes_what_was_planned_and_running_takes_nothing(f16_projector):
    device = fresh_device()
    plan = plan_of(f16_projector, device.facts)
    runner = EncoderRunner(device, plan)
    assert device.allocated_bytes == plan.nbytes
    runner.encode([random_tile(plan, (4, 4))])
    assert device.allocated_bytes == plan.nbytes
    with pytest.raises(Error, match="25 tokens, and the encoder has room for 16"):
        runner.encode([random_tile(plan, (5, 5))])


def test_f16_weights_in_16_bit_integers_stay_close_to_f32(vision_model, f16_projector):
    device = open_device("cpu")
    plans = [plan_of(path, device.facts) for path in (f16_projector, vision_model("idefics3").projector)]
    assert "matmul_int16" in {kernel.name for kernel in plans[0].graph(16).kernels}
    found, expected = (EncoderRunner(device, plan).encode([random_tile(plan, (4, 4))])[0] for plan in plans)
    assert nmse(found, expected) < 1e-5


@pytest.fixture
def card(monkeypatch):
    """The CPU with the GPU kernels, on which the first-run check is active, and the tuner times nothing."""
    monkeypatch.setenv("SYCLAMA_TUNE", "on")
    monkeypatch.setattr(Tuner, "tune", lambda tuner, *_: tuner.tuning_results())
    return fresh_device()


def test_the_first_run_check_passes_for_each_kind_and_is_remembered(card, vision_model, monkeypatch, pytestconfig):
    kinds = KINDS if pytestconfig.getoption("exhaustive") else ["idefics3"]
    paths = [vision_model(family_of(kind)).projector for kind in kinds]
    with warnings.catch_warnings(action="error"):
        for path in paths:
            checked_encoder(card, plan_of(path, card.facts, 70))
    monkeypatch.delattr(image_encoder, "run_encoder_check")
    for path in paths:
        assert not checked_encoder(card, plan_of(path, card.facts, 70)).facts.tuning.rejected


def test_the_first_run_check_catches_a_fault_in_each_kernel(card, vision_model, pytestconfig):
    everything = pytestconfig.getoption("exhaustive")
    for kind in KINDS if everything else ["idefics3"]:
        plan = plan_of(vision_model(family_of(kind)).projector, card.facts, 20)
        names = {kernel.name for kernel in plan.graph(plan.max_tile_tokens).kernels}
        for name in names if everything else ["patch_pixels", "store"]:
            with (
                planted_fault(lambda kernel, name=name: kernel.name == name),
                warnings.catch_warnings(action="error"),
                pytest.raises((Error, UserWarning), match="in the image encoder's"),
            ):
                image_encoder.run_encoder_check(card, plan)


def test_the_first_run_check_replaces_a_wrong_kernel(card, f16_projector):
    plan = plan_of(f16_projector, card.facts)
    with planted_fault(lambda kernel: kernel.name == "matmul_split_k"), pytest.warns(match="image encoder's matmul"):
        plan = checked_encoder(card, plan)
    assert "matmul_split_k" not in {kernel.name for kernel in plan.graph(16).kernels}
    assert tuner_of(card).facts().tuning.rejected
