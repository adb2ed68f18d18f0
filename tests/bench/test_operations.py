"""Runs a seeded sample of the cases of syclama-test-ops, on every kernel variant that this machine can run.

"Exact ends" are the first and last positions of a quantized cache, which it keeps in FP16. The "centred" cache types
are kv4, kv3 and kv2.
"""

import random
import re
from collections import defaultdict
from dataclasses import replace
from functools import cache

import pytest

from bench.ops import attention_grid, sampling, suite
from bench.ops.attention import Attention, Int8Attention
from bench.ops.guards import GuardedDevice
from dequant import CACHE_FORMATS, FORMATS
from sycl_backend import Backend
from tests.support.building import FaultInjectingCompiler
from tests.support.devices import MATMUL_VARIANTS, VARIANTS, guarded_device

BEST = VARIANTS[0]  # This is the default on this machine, so it gets the most cases.
ALL = 99  # As the size of a sample, this takes everything.


def is_int8_matmul(case):
    return case.OP == "MUL_MAT" and case.int8


@cache
def cases_of(op):
    # Attention and matmul in 8-bit integers need certain instructions, and have their own tests.
    cases = [case for case in suite.test_cases() if op == case.OP and not isinstance(case, Int8Attention)]
    cases = [case for case in cases if not is_int8_matmul(case)]
    return [case for case in cases if not case.why_unsupported(None)]


def assert_pass(cases, variant):
    results = [suite.check(case, guarded_device(variant)) for case in cases]
    assert results
    assert [f"{result.case}: {result.message}" for result in results if not result.passed] == []


def sample_of_kinds(cases, kind, n_kinds, each, seed):
    """Group the cases by the function `kind`, and return `each` random cases from each of `n_kinds` random groups.

    Cases of one kind share their kernels, and building kernels takes most of the time.
    """
    draw = random.Random(seed)
    kinds = defaultdict(list)
    for case in cases:
        kinds[kind(case)].append(case)
    chosen = draw.sample(list(kinds.values()), min(n_kinds, len(kinds)))
    return [case for members in chosen for case in draw.sample(members, min(each, len(members)))]


@pytest.mark.parametrize("name", FORMATS)
def test_quantizing_and_dequantizing_equal_gguf(name):
    def block_format(case):
        return case.type_dst if case.type_src == "f32" else case.type_src

    assert_pass([case for case in cases_of("CPY") if block_format(case) == name], BEST)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("op", ["CPY", "GET_ROWS", "ROPE", "SET_ROWS"])
def test_small_operations(op, variant):
    assert_pass(sample_of_kinds(cases_of(op), str, 3, 1, variant), variant)


@pytest.mark.parametrize("variant", VARIANTS)
def test_norms_and_gates(variant):
    operations = "RMS_NORM", "SWIGLU", "GEGLU", "SWIGLU_OAI", "GELU_ERF", "RELU_SQR", "BLEND"
    assert_pass([case for op in operations for case in cases_of(op)], variant)


@pytest.mark.parametrize("variant", ["gpu-16", "gpu-8"])
def test_top_k(variant):
    assert_pass(list(sampling.cases()), variant)


@pytest.mark.parametrize("variant", [BEST, "gpu-16"])
def test_matmul_for_a_subset_of_the_vocabulary(variant):
    assert_pass(cases_of("MUL_MAT_SUBSET"), variant)


@pytest.mark.parametrize("variant", [BEST, "gpu-16"])
def test_pooling_and_clamping(variant):
    assert_pass([case for op in ("POOL_1D", "CLAMP") for case in cases_of(op)], variant)


@pytest.mark.parametrize("variant", [BEST, "gpu-16"])
def test_the_convolution_and_the_selector_of_dflash2(variant):
    assert_pass([case for op in ("BLOCK_CONV", "SELECTOR") for case in cases_of(op)], variant)


@pytest.mark.parametrize("variant", [BEST, "gpu-16"])
def test_residual_streams(variant):
    assert_pass([case for op in ("HC_PRE", "HC_POST") for case in cases_of(op)], variant)


@pytest.mark.parametrize("variant", [BEST, "gpu-16"])
def test_pixels_and_positions_of_patches(variant):
    assert_pass([case for op in ("IM2COL", "ADD_TABLE_ROWS", "ROPE_2D") for case in cases_of(op)], variant)


@pytest.mark.parametrize("variant", [each for each in MATMUL_VARIANTS if each.startswith("avx")])
def test_int16_matmul(variant):
    assert_pass([case for case in cases_of("MUL_MAT_INT16") if variant == BEST or case.type_a == "f16"], variant)


def test_streamed_rows():
    assert_pass(cases_of("STREAM_ROWS"), "gpu-16")


@pytest.mark.parametrize("variant", MATMUL_VARIANTS)
def test_matmul_of_each_format(variant, pytestconfig):
    cases = [case for case in cases_of("MUL_MAT") if case.n < 100 or variant == BEST]
    # Each GPU kernel is built as its own program, which is slow, so each GPU variant takes half of the formats.
    if variant.startswith("gpu"):
        formats = list(FORMATS)[VARIANTS.index(variant) % 2 :: 2]
        cases = sample_of_kinds([c for c in cases if c.type_a in formats], lambda case: case.type_a, ALL, 2, variant)
    # The plain variants differ only in their vectors' width, and are slow to build, so they divide the formats too.
    if variant.startswith("plain") and variant != BEST and not pytestconfig.getoption("exhaustive"):
        formats = list(FORMATS)[VARIANTS.index(variant) % 2 :: 2]
        cases = [case for case in cases if case.type_a in formats]
    n_formats = ALL if variant in VARIANTS else 6
    cases = sample_of_kinds(cases, lambda case: case.type_a, n_formats, ALL if variant == BEST else 8, variant)
    stacked = [case for case in cases_of("MUL_MAT") if "+" in case.type_a and variant not in VARIANTS]
    assert_pass(cases + stacked, variant)


@pytest.mark.parametrize("variant", ["gpu-16", "gpu-8"])
def test_int8_matmul_on_xmx(variant, pytestconfig):
    cases = list(filter(is_int8_matmul, suite.test_cases()))
    if not pytestconfig.getoption("exhaustive"):
        small = [case for case in cases if case.m * case.n * case.k < 5 << 20 and "+" not in case.type_a]
        second_kernel = [case for case in cases if case.candidate and variant == "gpu-16"]
        cases = sample_of_kinds(small, lambda case: case.type_a, 2, 1, variant) + second_kernel
    assert_pass(cases, variant)


@pytest.mark.parametrize("variant", VARIANTS)
def test_experts(variant):
    cases = cases_of("MUL_MAT_ID")
    sample = sample_of_kinds(cases, lambda case: case.type_a, 6 if variant == BEST else 1, 4, variant)
    assert_pass(sample + [case for case in cases if case.type_a == "q4_0" and case.scores != "random"], variant)


@pytest.mark.parametrize("variant", ["gpu-16", "gpu-8"])
def test_fused_experts(variant, pytestconfig):
    cases = cases_of("MOE_FFN")
    if not pytestconfig.getoption("exhaustive"):
        cases = [case for case in cases if case.type_up == "q4_0"]
    assert_pass(cases, variant)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("op", ["GATED_DELTA_NET", "SSM_SCAN"])
def test_recurrences(op, variant):
    cases = cases_of(op)
    assert_pass(sample_of_kinds(cases, lambda case: case.key_size, 3 if variant == BEST else 1, 4, variant), variant)


@pytest.mark.parametrize("variant", VARIANTS)
def test_ngram_embeddings(variant, pytestconfig):
    cases = [*cases_of("NGRAM_HISTORY"), *cases_of("FETCH_ROWS"), *cases_of("STREAM_GATE")]
    if not pytestconfig.getoption("exhaustive"):
        cases = [*cases_of("NGRAM_HISTORY")[:3], cases_of("FETCH_ROWS")[1], *cases_of("STREAM_GATE")]
    assert_pass(cases, variant)


@pytest.mark.parametrize("name", CACHE_FORMATS)
def test_attention_over_each_cache_type(name):
    cases = [case for case in cases_of("FLASH_ATTN_EXT") if case.type_K == case.type_V == name and case.hsk <= 256]
    assert_pass(sample_of_kinds(cases, lambda case: (case.hsk, case.hsv, case.rotate), 1, 16, name), BEST)


@pytest.mark.parametrize("variant", MATMUL_VARIANTS)
def test_attention_on_each_variant(variant):
    def layout(case):
        return case.hsk, case.hsv, case.type_K, case.type_V

    # The GPU kernels are slow on a CPU, so each of their variants takes just one layout.
    n_layouts = 1 if variant.startswith("gpu") else 2
    # Exact ends and the centred types have their own test.
    cases = [case for case in cases_of("FLASH_ATTN_EXT") if not case.exact and not case.is_centred]
    if variant not in VARIANTS:
        n_layouts = 1
        cases = [case for case in cases if case.type_K == case.type_V == "q8_0" and case.hsk == 128]
        cases = [replace(case, path="tiled", budget=100) for case in cases]
    assert_pass(sample_of_kinds(cases, layout, n_layouts, 14, variant), variant)


def test_attention_on_inputs_that_broke_other_runtimes():
    assert_pass(attention_grid.hard_cases(), BEST)


@pytest.mark.parametrize("name", CACHE_FORMATS)
def test_fp16_staging_of_each_cache_type(name):
    paths = ("fused", "chunked")
    assert_pass([Attention(64, 64, 2, 3, 1100, 33, name, name, path, stage_f16=True) for path in paths], BEST)


@pytest.mark.parametrize("variant", VARIANTS)
def test_exact_ends_and_centred_types_on_every_path(variant, pytestconfig):
    cases = list(attention_grid.ends_cases())
    if variant != BEST and not pytestconfig.getoption("exhaustive"):
        types = list(dict.fromkeys(case.type_K for case in cases))
        paths = ("tiled", "split", "chunked") if variant == "gpu-16" else ("tiled", "split")
        type_k = types[(VARIANTS.index(variant) + 2) % len(types)]  # The variants take the types in turn.
        cases = [case for case in cases if case.type_K == type_k and case.path in paths]
    assert_pass(cases, variant)


@pytest.mark.parametrize("variant", ["gpu-16", "gpu-8"])
def test_attention_of_a_few_queries(variant, pytestconfig):
    cases = list(attention_grid.few_queries_cases())
    assert_pass(cases if pytestconfig.getoption("exhaustive") else cases[:2], variant)


# Each fault has a pattern for a kernel's source, a statement to insert in it, and the K type of the cases it breaks.
FAULTS = {
    "the first keys are left out": (r"void merge\(", "if (n_exact_parts > 1) n_exact_parts--;", "q4_0"),
    "the last keys are taken for the first": (
        r"void merge\(",
        "exact += exact_rows * HEAD_V * (n_exact_parts > 1); n_exact_parts -= n_exact_parts > 1;",
        "kv4",
    ),
    "a row of kv4 is not quantized": (r"k_CODE_BITS 4.*void quantize_rows", "task -= task % 16 == 5;", "kv4"),
    "kv3's centres lack channels": (r"k_BLOCK_BYTES 12.*void find_centres", "task -= task % VECTORS_KV == 1;", "kv3"),
    "kv2's rows take another head's": (r"k_BLOCK_BYTES 8.*void quantize_rows", "task &= ~CENTRED_PAGE_SIZE;", "kv2"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_exact_ends_or_a_centred_type_is_caught_on_every_path(fault, kernel_folder):
    pattern, statement, type_k = FAULTS[fault]
    best = guarded_device(BEST)
    device = Backend(FaultInjectingCompiler(kernel_folder, {pattern: statement})).create_device(
        best.handle, best.facts, GuardedDevice
    )
    cases = [case for case in attention_grid.ends_cases() if case.type_K == type_k]
    results = [suite.check(case, device) for case in cases]
    assert len({case.path for case in cases}) == 4
    assert [str(r.case) for r in results if r.passed or not re.search("NMSE|not finite", r.message)] == []
