"""Every kind of image encoder runs on a simulated card within its plan, and none of its kernels spills."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import gguf_io
from bench.budget.compiler import compile_kernel
from sycl_backend.generations import CARDS
from syclama.runtime.encoder import EncoderPlan
from syclama.vision import KINDS, declare_encoder
from tests.support import on_a_card
from tests.support.cards import CHIPS, dry_call, require_driver
from tests.support.vision_kinds import family_of

MAX_TOKENS = 280


@pytest.fixture(scope="module")
def projectors(vision_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("projectors")
    return [gguf_io.convert(vision_model(family_of(kind)).folder, folder / f"{kind}.gguf", "f16")[1] for kind in KINDS]


@pytest.fixture(params=["b70", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("a770", "b580"))])
def card(request):
    return request.param


def test_a_card_runs_each_encoder_within_its_plan(card, projectors, pytestconfig):
    # The driver compiles each kind's kernels anew, which takes seconds.
    chosen = projectors if pytestconfig.getoption("exhaustive") else projectors[:1]
    sizes, _ = dry_call(card, on_a_card.encode_images, chosen, MAX_TOKENS)
    assert len(sizes) == len(chosen)
    assert all(allocated == planned for allocated, planned in sizes)


def test_no_kernel_of_an_encoder_spills(card, projectors):
    facts = CARDS[card]
    ocloc = require_driver().ocloc
    kernels = {}
    for path in projectors:
        plan = EncoderPlan(declare_encoder(gguf_io.read(path), facts), facts, MAX_TOKENS)
        kernels |= dict.fromkeys(plan.graph(plan.max_tile_tokens).kernels)

    def spilled_bytes(kernel):
        return compile_kernel(ocloc, CHIPS[card][0], facts, kernel).spilled_bytes

    with ThreadPoolExecutor(2) as pool:
        spills = zip(kernels, pool.map(spilled_bytes, kernels), strict=True)
        assert [(kernel.name, nbytes) for kernel, nbytes in spills if nbytes] == []
