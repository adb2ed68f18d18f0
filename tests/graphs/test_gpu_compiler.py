"""Intel's own GPU compiler builds each kernel for real chips. `--exhaustive` crosses chips, formats and head sizes."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest

from dequant import CACHE_FORMATS, F16, FORMATS
from dequant.convert import convert_kernel
from graphs.attention import AttentionCall, AttentionSpec, Policy, attend, plan, tiled_gpu
from graphs.average_pool import average_pool
from graphs.block_convolution import convolve_block
from graphs.cache import BatchIndex, CacheShape, HeadLayout, PagePool, store
from graphs.cache.block_key import BlockKeyLayout
from graphs.cache.block_pool import BlockPool, store_block_keys
from graphs.cache.fp16_pages import dequantize_pages, quantize_pages
from graphs.clamp import clamp
from graphs.experts import ExpertMatrices, fused_experts
from graphs.fetched_rows import fetch_rows
from graphs.finite import check_rows, check_weights
from graphs.gather import gather
from graphs.int8 import Int8Prefill
from graphs.matmul import Matrix, embed, grouped, matmul
from graphs.matmul.host_rows import interleave_kernel
from graphs.matmul.repack import repack_kernel
from graphs.moe import Router, combine, route, route_to_all
from graphs.norm import Norm, norm_gate_add
from graphs.patches import PatchRope, add_table_rows, patch_pixels, patch_rope_table
from graphs.recurrent import DeltaShape, DeltaWeights, StatePool, delta_rule
from graphs.recurrent.ngram import BatchTokens, NgramPool, NgramShape, convolve_ngrams, hash_ngrams
from graphs.rope import Rope, RopeTable, rope_table
from graphs.rows import Rows
from graphs.rowwise import LazyRows, RowFunction
from graphs.sampling import suppress_tokens, take_tokens, top_k
from graphs.selection import SelectionSpec, select_blocks
from graphs.selector import BlockCandidates, list_candidates, select
from graphs.softcap import softcap
from graphs.stream_gate import stream_gate
from graphs.streams import add_to_streams, mix_streams
from graphs.tuning import limits
from graphs.vocabulary import VocabularySubset, suppress_others
from sycl_backend import Buffer, CommandGraph
from sycl_backend.generations import CARDS, gpu_facts
from sycl_backend.program import build_options, launch_text
from tests.support.devices import INTEGRATED

ROOT = Path(__file__).resolve().parents[2]
CHIPS = {
    "acm-g10": CARDS["a770"],
    # Debian 12's compiler predates the extension for 2D loads, which tests/dry compiles.
    "pvc": gpu_facts("a Max 1100", "ponte-vecchio", 448, 48 << 30, True).with_hardware(block_2d=False),
    "tgllp": INTEGRATED,
}
SOME_WEIGHTS = ["q4_0", "q6_k", "f16", "f8_e4m3"]
SOME_EXPERTS = ["mxfp4"]
SOME_CACHES = [(64, "f16"), (128, "q8_0"), (128, "kv3"), (256, "q4_0"), (512, "q8_0"), (96, "bf16")]
# Without --exhaustive, the chips divide the groups of `labelled_kernels`. Those that are not listed go to "pvc".
CHIP_OF_GROUP = dict.fromkeys(["q4_0", "oneDNN", "f16 64", "kv3 128", "q8_0 512", "f8_e4m3"], "acm-g10")
CHIP_OF_GROUP |= dict.fromkeys(["q6_k", "bf16 96", "q4_0 256", "plain"], "tgllp")
COLD = {"matmul_plain", "attention_plain", "attention_sparse_plain"}
NEED_2D_LOADS = {"stage_tiles", "attention_tiled_staged"}  # tests/dry compiles these.
ANY = Buffer(1 << 20)


def attention_kernels(facts, size, name, calls, exact=0, turned=0):
    """A latent has `turned` more values in K than in V."""
    graph = CommandGraph(facts)
    format = CACHE_FORMATS[name]
    layout = HeadLayout(size + turned, size, format, format, rotate=True, latent=bool(turned))
    shape = CacheShape(2, layout, exact=exact)
    n_fp16_pages = 8 * shape.has_fp16_pages
    pool = PagePool(facts, shape, 64, n_fp16_pages)
    table = rope_table(graph, Rope(ANY, turned or size, interleaved=(turned or size) < 256), ANY, 1)
    for count, path in calls:
        q = Rows.scratch(count, 8 * layout.head_dim)
        kv = Rows.scratch(count, 2 * layout.head_dim)
        queries = store(graph, pool, q=q, kv=(kv, kv), slots=ANY, table=table)
        chosen = plan(AttentionSpec(shape, 8, count, 2048, count), facts, Policy(path))
        attend(
            graph,
            chosen,
            AttentionCall(pool, index := BatchIndex(1, count, 64, n_fp16_pages=n_fp16_pages), queries, q, ANY),
        )
    if layout.centred:
        quantize_pages(graph, pool, index, 1), dequantize_pages(graph, pool, index, 1)
    return graph.kernels


def sparse_attention_kernels(facts, size, name, gqa_ratio=8, block_size=4):
    graph = CommandGraph(facts)
    shape = CacheShape(2, HeadLayout(size, size, CACHE_FORMATS[name], CACHE_FORMATS[name]))
    spec = AttentionSpec(shape, 2 * gqa_ratio, 512, 4096, 512, n_blocks=513, block_size=block_size)
    out = Rows.scratch(512, spec.n_heads * size)
    call = AttentionCall(PagePool(facts, shape, 64), BatchIndex(1, 512, 64), ANY, out, ANY, blocks=ANY)
    attend(graph, plan(spec, facts, Policy()), call)
    return graph.kernels


def selection_kernels(facts, n_heads, size, quantized=True):
    graph = CommandGraph(facts)
    spec = SelectionSpec(BlockKeyLayout(size, quantized), n_heads, 4, 512, 64, 8192, 1)
    select_blocks(graph, spec, Rows.scratch(1, n_heads * size), ANY, 0, BatchIndex(1, 1, 1), ANY)
    pool = BlockPool(spec.layout, 4, min(size, 64), 64, 1, 1)
    table = RopeTable(Rope(ANY, min(size, 64), False), Rows.scratch(1, 129))
    inputs = {"k": Rows.scratch(1, size), "k_norm": Norm(ANY, 0), "q": None, "q_norm": Norm(ANY, 0)}
    store_block_keys(graph, pool, **inputs, table=table, block_rows=ANY, slots=ANY)
    return graph.kernels


def matmul_kernels(facts, name):
    graph = CommandGraph(facts)
    matrix = Matrix(facts, 4096, [(FORMATS[name], 4096)])
    for count in (1, 5, 4000):
        matmul(graph, Rows.scratch(count, 4096), matrix)
    embed(graph, matrix, ANY, 1)
    return graph.kernels


def int8_kernels(facts, name, columns=4096, function=RowFunction.SWIGLU):
    graph = CommandGraph(facts)
    x = LazyRows(Rows.scratch(4000, columns), function, ANY)
    if facts.hardware.xmx:
        matmul(graph, x, Matrix(facts, columns, [(FORMATS[name], 4096)]), int8=Int8Prefill.ALWAYS)
    return graph.kernels


def expert_kernels(facts, name):
    graph = CommandGraph(facts)
    matrix = Matrix(facts, 2048, [(FORMATS[name], 32 * 512)])
    for count in (1, 16, 512):
        routes = route(graph, Rows.scratch(count, 32), Router(4))
        x = Rows.scratch(count, 2048)
        (results,) = matmul(graph, x, matrix, routes=routes)
    combine(graph, routes, results, Rows.scratch(count, 512), False)
    down = Matrix(facts, 256, [(FORMATS[name], 32 * 2048)])
    if grouped.is_offered(facts, FORMATS[name]):
        fused_experts(graph, LazyRows(x), ExpertMatrices(matrix, RowFunction.SWIGLU, down), routes, x, True)
    return graph.kernels


def delta_kernels(facts):
    graph = CommandGraph(facts)
    x = Rows.scratch(1, 64)
    pool = StatePool(DeltaShape(16, 32, 128, 128, 4), 1)
    delta_rule(graph, pool, ANY, 1, DeltaWeights(ANY, ANY, ANY), x, x, x)
    mamba = StatePool(DeltaShape(8, 64, 128, 64, 4, adjacent=True, mamba=True), 1)
    delta_rule(graph, mamba, ANY, 1, DeltaWeights(*[ANY] * 5), x, x, x)
    return graph.kernels


def ngram_kernels(facts):
    graph = CommandGraph(facts)
    sizes = tuple(20_000_003 + 20 * head for head in range(16))
    pool = NgramPool(NgramShape((2**44 + 1, 2**43 + 3, 2**42 + 5), sizes, sizes, 1, 2, 10240, 4), 1)
    x = Rows.scratch(1, 2560)
    indices = hash_ngrams(graph, pool, ANY, 1, BatchTokens(ANY, ANY), 1)
    fetch_rows(graph, None, FORMATS["q8_0"], indices, x, 160, 1.0)
    convolve_ngrams(graph, pool, ANY, 1, ANY, stream_gate(graph, x, x, x, Norm(ANY, 0), Norm(ANY, 0)))
    return graph.kernels


def labelled_kernels(facts, everything):
    plain = facts.with_overrides(only_variant="")
    others = CommandGraph(facts)
    row = Rows.scratch(1, 64)
    softcap(others, norm_gate_add(others, gather(others, row, ANY, row)), 30)
    route(others, row, Router(2, sigmoid=True)), route_to_all(others, 64, 20)
    matmul(others, Rows.scratch(512, 2048), Matrix(facts, 2048, [(FORMATS["f32"], 288)]))
    check_rows(others, row, ANY)
    for is_fused in (False, True):
        mixed = mix_streams(others, row, 2, row if is_fused else None)
        add_to_streams(others, row, mixed, row.columns(0, 2), Norm(ANY, 0) if is_fused else None)
    add_table_rows(others, patch_pixels(others, ANY, ANY, ANY, 4, [0] * 3, [1] * 3, row), ANY, ANY, ANY, 4)
    patch_rope_table(others, PatchRope(ANY, 72, columns_first=False), ANY, 1)
    average_pool(others, clamp(others, row, 0, 1), 1)
    convolve_block(others, row, ANY, row.columns(0, row.width // 8), 2, 8)
    candidates = BlockCandidates(ANY, 1, 16, 1)
    list_candidates(others, candidates, ANY, 8), select(others, candidates, row, row, row, ANY, ANY)
    top_k(others, row, 64, ANY, ANY, ANY), suppress_tokens(others, row, ANY, 1), take_tokens(others, ANY, 1, ANY, 64)
    suppress_others(others, row, VocabularySubset(row.width, frozenset([0])))
    check_weights(others, Matrix(facts, 4096, [(FORMATS["q4_k"], 4096)]).slabs[0], ANY)
    groups = {name: matmul_kernels(facts, name) for name in (FORMATS if everything else SOME_WEIGHTS)}
    for name in FORMATS if everything else SOME_EXPERTS:
        groups[name] = groups.get(name, []) + expert_kernels(facts, name)
    # A chip that is offered none of oneDNN's forms still compiles the kernels that make them.
    groups["oneDNN"] = matmul_kernels(
        facts.with_overrides(matmul="onednn").with_hardware(architecture="alchemist"), "q4_0"
    )
    for name in FORMATS.keys() - {"f32"} if everything else ["q4_k"]:
        groups[f"int8 {name}"] = int8_kernels(facts, name)
    # These rows end in part of a chunk, with Hadamard blocks of three sizes. The last is too wide for the registers.
    for columns in (96, 2880, 11008, 36864) if everything else ():
        groups[f"int8 of {columns}"] = int8_kernels(facts, "q4_0", columns, RowFunction.RMS_NORM)
    for shape in [(16, 256), (4, 128), (2, 512), (6, 72), (4, 128, False)] if everything else [(16, 256)]:
        groups[f"indexer {shape}"] = selection_kernels(facts, *shape)
    groups["recurrent"] = delta_kernels(facts)
    groups["n-grams"] = ngram_kernels(facts)
    for size, name in product((64, 96, 128, 192, 256, 512), CACHE_FORMATS) if everything else SOME_CACHES:
        staged = [(64, "fused")] if size == 128 and (everything or name != "kv3") else []
        groups[f"{name} {size}"] = attention_kernels(
            facts, size, name, [(1, "split"), (64, "tiled"), *staged], 128 * (size == 128)
        )
    groups["f32"] = attention_kernels(facts, 64, "f32", [(1, "split")])
    groups["a few queries"] = attention_kernels(facts, 128, "q8_0", [(8, "split")])
    groups["latent"] = attention_kernels(facts, 512, "q8_0", [(1, "split"), (64, "tiled")], turned=64)
    q8 = CacheShape(2, HeadLayout(128, 128, FORMATS["q8_0"], FORMATS["q8_0"]))
    spare = facts.with_overrides(only_variant=tiled_gpu.candidates(AttentionSpec(q8, 8, 64, 2048, 64), facts)[-1])
    groups["no XMX"] = attention_kernels(spare, 128, "q8_0", [(64, "tiled")])
    groups["plain"] = matmul_kernels(plain, "q4_0") + attention_kernels(plain, 64, "f16", [(1, "split")])
    groups["plain"] += delta_kernels(plain) + sparse_attention_kernels(plain, 64, "f16")
    groups["sparse"] = sparse_attention_kernels(facts, 256, "q8_0") + sparse_attention_kernels(facts, 64, "f32")
    for name, sizes in product(CACHE_FORMATS, [(8, 4), (12, 3)]) if everything else ():
        groups[f"sparse {name} {sizes}"] = sparse_attention_kernels(facts, 256, name, *sizes)
    groups["other"] = [*others.kernels, repack_kernel("gpu"), interleave_kernel(), convert_kernel(F16, FORMATS["f32"])]
    groups["other"] += [limits._kernel(name, "gpu") for name in ("multiply_add", "stream")]
    groups["other"] += [limits._kernel("multiply_matrices", "gpu")] * facts.hardware.xmx
    return {kernel: label for label, kernels in reversed(groups.items()) for kernel in kernels}


def sample_for(chip):
    """Return the kernels of the chip's groups, and one of each other work-group kernel, whose code differs by chip."""
    kernels = labelled_kernels(CHIPS[chip], everything=False)
    sample = {kernel: label for kernel, label in kernels.items() if CHIP_OF_GROUP.get(label, "pvc") == chip}
    names = {kernel.name for kernel in sample}
    for kernel, label in reversed(kernels.items()):
        if kernel.group_size and kernel.name not in names | COLD:
            sample[kernel] = label
            names.add(kernel.name)
    return sample


def compile_for(ocloc, chip, kernel, folder):
    """The compiler's log, its intermediate code and private memory, and the assembly."""
    folder.mkdir()
    (folder / "kernel.cl").write_text(launch_text(CHIPS[chip], kernel)[0], encoding="utf-8")
    options = build_options(CHIPS[chip], kernel)
    command = [ocloc, "compile", "-file", "kernel.cl", "-device", chip, "-options", options]
    environment = os.environ | {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(folder)}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, f"{kernel.name}: {result.stdout[-3000:]}"
    assembly = max(folder.glob("*.asm"), key=lambda path: path.stat().st_mtime_ns).read_text()
    first, last = (max(folder.glob(f"*_{stage}.ll")).read_text() for stage in ("beforeUnification", "codegen"))
    shutil.rmtree(folder)
    return result.stdout + first + "".join(re.findall(r".*privateMemoryPerWI.*\n", last)) + assembly


def faults(kernel, label, assembly):
    if (expected := "#define XMX 1" in kernel.text) != bool(re.search(r"\bdpas", assembly)):
        yield "has no dpas" if expected else "has dpas"
    quantized = label in FORMATS and FORMATS[label].quantized
    if kernel.name in ("matmul_dot", "matmul_decode") and quantized and "dp4a" not in assembly:
        yield "has no dp4a"
    # Where a chip has fp64, its compiler uses it to divide integers, so its input is what tells.
    if re.search(r"\bdouble\b", assembly):
        yield "uses fp64"
    # An array that the compiler leaves in private memory costs as much as a spill, and is not reported as one.
    spill = re.search(r"spilled around \d+|spill size [1-9]\d*|privateMemoryPerWI\W+i32 [1-9]\d*", assembly)
    if spill and kernel.name not in COLD and label != "plain":
        yield spill[0]


@pytest.mark.parametrize("chip", CHIPS)
def test_kernels_compile_to_xmx_without_spills_or_fp64(program, chip, tmp_path, pytestconfig):
    ocloc = program("ocloc")
    kernels = labelled_kernels(CHIPS[chip], True) if pytestconfig.getoption("exhaustive") else sample_for(chip)

    def check(number, kernel):
        assembly = compile_for(ocloc, chip, kernel, tmp_path / str(number))
        return [f"{kernel.name} ({kernels[kernel]}): {fault}" for fault in faults(kernel, kernels[kernel], assembly)]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        assert [line for lines in pool.map(check, range(len(kernels)), kernels) for line in lines] == []


def test_no_gpu_kernel_is_left_out():
    files = [path for package in ("dequant", "graphs", "bench") for path in (ROOT / package).rglob("*.cl")]
    texts = (path.read_text(encoding="utf-8") for path in files if not path.stem.endswith("cpu"))
    written = {name for text in texts for name in re.findall(r"^(?:TASK|kernel) void (\w+)", text, re.MULTILINE)}
    assert written - NEED_2D_LOADS == {kernel.name for chip in CHIPS for kernel in sample_for(chip)}
