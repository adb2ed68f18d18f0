"""Dry runs that check that oneDNN has an optimized GPU kernel for every matmul that syclama gives it.

In a dry run, Intel's driver simulates a card and executes nothing. `--exhaustive` tries every format and shape.
"""

import random
from itertools import product

import pytest

from bench.budget.cards import LIMITS
from bench.budget.compiler import compile_kernel, find_ocloc
from dequant import FORMATS
from graphs.matmul import Matrix, matmul, onednn
from graphs.matmul.kernels import variant_name
from graphs.matmul.onednn_formats import staged_format
from graphs.rows import Rows
from sycl_backend import CommandGraph, Error, ExecutableGraph, open_device
from sycl_backend.generations import CARDS
from sycl_backend.onednn import MatmulCall, MatmulShape
from tests.support.cards import dry_call, require_driver

SOME_CARDS = ["b70", "a770", "meteor-lake"]
OTHER_CARDS = ["b580", "lunar-lake", "panther-lake", "a770-debian-12"]
# Each shape is the tokens, rows and columns, and whether the result is accumulated. 1 column means one block.
SHAPES = [
    (512, 6144, 4096, False),
    (512, 4096, 14336, True),
    (2100, 5120, 17408, True),
    (100, 2 * 17408, 5120, False),
    (768, 96, 2816, False),
    (256, 32, 1, True),
]
SMALL_SHAPES = [(64, 256, 256, True), (70, 256, 256, False)]


def record(facts, name, candidate, shape):
    """Record a matmul that uses the named tuning candidate. Return its graph and its weight matrix."""
    n_tokens, n_rows, columns, accumulate = shape
    format = FORMATS[name]
    graph = CommandGraph(facts.with_overrides(only_variant=variant_name(candidate, format, routed=False)))
    matrix = Matrix(facts, max(columns, format.block_size), [(format, n_rows)])
    matmul(graph, Rows.scratch(n_tokens, matrix.columns), matrix, accumulate=accumulate)
    return graph, matrix


def formats_and_candidates(facts):
    """Return each weight format's name with each of its oneDNN candidates."""
    return [
        (name, candidate) for name, format in FORMATS.items() for candidate in onednn.candidates(facts, format, False)
    ]


def implementations(everything):
    """Return the implementation that oneDNN takes for each matmul shape, or the error with which it was refused.

    Unless `everything` is set, each combination of operand types is tried in only one or two shapes.
    """
    device = open_device("gpu")
    by_operand_types = {
        staged_format(device.facts, FORMATS[name], candidate)._replace(zero_point=0): (name, candidate)
        for name, candidate in formats_and_candidates(device.facts)
    }
    if everything:
        cases = list(product(formats_and_candidates(device.facts), SHAPES))
    else:
        rng = random.Random(0)
        n_shapes = 2 if device.hardware.xmx else 1
        cases = [(offer, shape) for offer in by_operand_types.values() for shape in rng.sample(SHAPES, n_shapes)]
    found = {}
    for (name, candidate), shape in cases:
        calls = onednn.calls_in(record(device.facts, name, candidate, shape)[0])
        assert calls, f"{candidate} did not take {name} in {shape}"
        for call in (call for call in calls if repr(call.shape) not in found):
            try:
                found[repr(call.shape)] = call.primitive(device).implementation
            except Error as error:
                found[repr(call.shape)] = str(error)
    return found


@pytest.mark.parametrize("card", SOME_CARDS + OTHER_CARDS)
@pytest.mark.exhaustive(unless={"card": SOME_CARDS})
def test_every_matmul_is_optimized_and_fits_its_scratchpad(card, pytestconfig):
    everything = pytestconfig.getoption("exhaustive")
    found, _ = dry_call(card, implementations, everything)
    assert len(found) > 10
    assert {shape: name for shape, name in found.items() if not name.startswith("jit:")} == {}


def run_and_refuse():
    """Run each candidate. Then return the error for a matmul of which oneDNN has only a reference implementation."""
    device = open_device("gpu")
    for candidate, shape in product(onednn.candidates(device.facts, FORMATS["q4_k"], False), SMALL_SHAPES):
        graph, matrix = record(device.facts, "q4_k", candidate, shape)
        device.allocate(matrix.buffers)
        ExecutableGraph(device, graph).run()
        device.wait()
    with pytest.raises(Error) as refusal:
        MatmulCall(MatmulShape(64, 256, 256, 256, "s8", "s8", 16, "f32"), 0).primitive(device)
    return str(refusal.value)


def test_the_driver_accepts_the_calls_and_the_reference_is_refused():
    refusal, printed = dry_call("b70", run_and_refuse, ONEDNN_VERBOSE="profile_exec")
    executed = [line for line in printed.splitlines() if ",exec,gpu" in line and ",matmul," in line]
    assert len(executed) >= 3 * len(SMALL_SHAPES) and all(",jit:" in line for line in executed)
    assert "oneDNN has only ocl:ref" in refusal and "\n" not in refusal


@pytest.mark.parametrize("card", ["b70", "a770"])
def test_staging_kernels_do_not_spill(card, pytestconfig):
    require_driver()
    facts = CARDS[card]
    chip = LIMITS[card].chip
    chosen = formats_and_candidates(facts)
    if not pytestconfig.getoption("exhaustive"):
        sample_format = "q4_k" if card == "b70" else "q6_k"
        chosen = [(name, candidate) for name, candidate in chosen if name == sample_format]
    kernels = {kernel: offer for offer in chosen for kernel in record(facts, *offer, SMALL_SHAPES[-1])[0].kernels}
    spills = {
        (k.name, *offer): compile_kernel(find_ocloc(chip), chip, facts, k).spilled_bytes for k, offer in kernels.items()
    }
    assert {kernel: nbytes for kernel, nbytes in spills.items() if nbytes} == {}
