"""The attention cases of syclama-test-ops, each of which is compared with float64 NumPy.

`Attention(hsk, hsv, nh, nr, kv, nb, type_k, type_v, path)` has test-backend-ops' names: the head sizes of K and V, the
KV heads, the query heads for each KV head, the keys and the queries. Cases with the same head layout (sizes and cache
types) stand together, because they share compiled kernels. These are the less usual fields:

- `path` is the way to compute attention. "tiled" and "split" are our kernels for prefill and decode. "fused" is one
  call of oneDNN, and "chunked" is several. "onednn" and "auto" leave the choice to the planner.
- `budget` limits the workspace, as a percentage of what the path would like.
- `stage_f16` makes a CPU prepare oneDNN's operands in FP16, as a GPU does.
- `bias="holes"` hides scattered keys with a bias of minus infinity.
- `exact` is the number of last positions that a quantized cache keeps in FP16, beside its first four. These are its
  "exact ends". The "centred" types kv4, kv3 and kv2 always keep some.
- `two_way` is the length of a span whose queries all see each other, and `after` the number of queries that follow it.
- `int8` marks the cases of prefill in 8-bit integers.
"""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from bench.ops.attention import Attention, Int8Attention, TwoWayAttention, TwoWayInt8Attention
from dequant import CACHE_FORMATS
from graphs.attention.tiled import MAX_INT8_HEAD_SIZE
from graphs.cache.shape import PAGE_SIZES

_HEAD_SIZES = [(size, size) for size in (40, 64, 72, 80, 96, 128, 192, 256, 512)] + [(192, 128), (320, 256), (576, 512)]
_TYPES = list(CACHE_FORMATS)
_PATHS = ("tiled", "fused", "chunked", "split")
# These are the numbers of keys and of queries that llama.cpp's test-backend-ops uses.
_LLAMA_CPP_SIZES = list(product((113, 512, 1024), (1, 3, 32, 75)))
_CASES_PER_LAYOUT = 60
# Cases draw from these two, so a value that is repeated is likelier.
_GQA_GROUP_SIZES = (1, 1, 2, 3, 4, 4, 5, 7, 8, 12, 16)
_EXACT_LENGTHS = (0, 0, 0, 1, 37, 128, 300)


def _layouts() -> Iterator[tuple[int, int, str, str]]:
    """Yield the head sizes of K and V, and their cache types."""
    for (hsk, hsv), name in product(_HEAD_SIZES, _TYPES):
        yield hsk, hsv, name, name
    # Each type of K is paired with two other types of V.
    for shift, hsk, hsv in ((1, 64, 64), (4, 128, 96)):
        for index, name in enumerate(_TYPES):
            yield hsk, hsv, name, _TYPES[(index + shift) % len(_TYPES)]
    # These sizes are not multiples of any vector width.
    yield 100, 100, "f16", "f16"
    yield 41, 64, "f32", "q8_0"
    yield 64, 43, "q4_0", "bf16"


def _with_random_features(case: Attention, rng: random.Random) -> Attention:
    def sometimes(chance: float) -> bool:
        return rng.random() < chance

    # Positions that are kept in FP16 cannot hold huge values.
    huge = sometimes(0.08) and not case.exact and not case.is_centred
    return replace(
        case,
        causal=sometimes(0.8),
        window=rng.choice((1, 7, 16, 64, 100, 300)) if sometimes(0.35) else 0,
        sinks=sometimes(0.4),
        bias=rng.choice(("shared", "heads", "holes")) if sometimes(0.35) else "none",
        alibi=sometimes(0.25),
        softcap=rng.choice((5, 30)) if sometimes(0.25) else 0,
        seqs=rng.choice((2, 3, 5)) if sometimes(0.2) else 1,
        input=rng.choice(("f32", "bf16") if huge else ("f32", "f16", "bf16")),
        permute=sometimes(0.3),
        huge=huge,
        budget=rng.choice((30, 50, 70)) if case.path == "chunked" or sometimes(0.3) else 100,
    )


def _layout_cases(hsk: int, hsv: int, type_k: str, type_v: str) -> Iterator[Attention]:
    rng = random.Random(f"{hsk} {hsv} {type_k} {type_v}")
    # Each value of these settings needs another kernel. One layout takes few values, and together they take all.
    rotate = rng.random() < 0.5
    stage_f16 = rng.random() < 0.5
    groups_and_pages = [(rng.choice(_GQA_GROUP_SIZES), rng.choice(PAGE_SIZES)) for _ in range(2)]

    calls = [(n_keys, n_queries, path) for n_keys, n_queries in _LLAMA_CPP_SIZES for path in _PATHS]
    while len(calls) < _CASES_PER_LAYOUT:
        n_keys = rng.choice((75, 129, 270, 530, 1030))
        n_queries = rng.choice((2, 8, 17, 31, 33, 64))
        path = rng.choice((*_PATHS, "chunked", "onednn", "auto"))
        calls.append((n_keys, n_queries, path))

    is_quantized = CACHE_FORMATS[type_k].quantized or CACHE_FORMATS[type_v].quantized
    for n_keys, n_queries, path in calls:
        group_size, page = rng.choice(groups_and_pages)
        most_kv_heads = max(1, 1024 // (group_size * hsk))  # This keeps large cases quick.
        n_kv_heads = rng.choice((1, 2, 3, 4)[:most_kv_heads])
        exact = rng.choice(_EXACT_LENGTHS) if is_quantized else 0
        case = Attention(hsk, hsv, n_kv_heads, group_size, n_keys, n_queries, type_k, type_v, path)
        case = replace(case, page=page, rotate=rotate, stage_f16=stage_f16, exact=exact)
        yield _with_random_features(case, rng)


def hard_cases() -> Iterator[Attention]:
    """Yield inputs that broke other runtimes."""
    for path, stage_f16 in product(_PATHS, (False, True)):
        if stage_f16 and path not in ("fused", "chunked"):
            continue  # Only oneDNN's paths stage their operands.
        base = Attention(64, 64, 2, 7, 129, 17, "q8_0", "q8_0", path, stage_f16=stage_f16, budget=50)
        yield base
        yield replace(base, hsk=256, hsv=256, nr=16, kv=1025, nb=64, permute=True)
        yield replace(base, kv=1030, nb=600, nr=1, window=40, sinks=True, budget=30)
        yield replace(base, kv=700, nb=300, nr=2, huge=True, bias="holes")
        yield replace(base, kv=33, nb=33, nr=71, nh=1)
    # The "onednn" setting changes its path at 1,024 keys and at 32 queries.
    for name, n_keys, n_queries in product(("q8_0", "f16"), (1023, 1024, 1025), (31, 32, 33)):
        yield Attention(64, 64, 2, 7, n_keys, n_queries, name, name, "onednn")


def ends_cases() -> Iterator[Attention]:
    """Yield exact ends and each centred type on each path, at lengths where pages pass from FP16 to quantized."""
    settings = (("q4_0", "q4_0", 100), ("kv4", "kv3", 128), ("kv3", "kv2", 0), ("kv2", "kv4", 1))
    for (type_k, type_v, exact), path in product(settings, _PATHS):
        base = Attention(64, 64, 2, 3, 420, 70, type_k, type_v, path, exact=exact, stage_f16=True, sinks=True)
        if path == "split":
            yield replace(base, nb=1, kv=384)
            yield replace(base, nb=2, kv=385)
        else:
            yield base


def few_queries_cases() -> Iterator[Attention]:
    """Yield decode steps with each number of rows for which a GPU has a kernel, and with rows left over."""
    # The shorter sequences leave some row groups idle, and with so little workspace one split takes many steps.
    yield Attention(96, 160, 1, 7, 300, 13, "kv2", "q5_1", "split", seqs=3, exact=37, window=290, budget=1)
    yield Attention(40, 72, 1, 6, 300, 3, "bf16", "bf16", "split", huge=True, page=16, budget=1)
    for n_queries, (type_k, type_v) in product((1, 2, 4, 8, 16), (("q8_0", "iq4_nl"), ("kv4", "kv2"))):
        yield Attention(256, 256, 1, 6, 600, n_queries, type_k, type_v, "split", exact=128)


def draft_cases() -> Iterator[Attention]:
    """Yield each size of a draft. On a CPU, these have tiles with spare rows, and as many rows as `split` takes."""
    for n_queries in range(2, 10):
        yield Attention(64, 64, 2, 1, 260, n_queries, "q8_0", "q8_0", "split", exact=37)
        yield Attention(96, 64, 1, 8, 260, n_queries, "q5_1", "q4_1", "split", page=16, window=200, seqs=2)
        yield Attention(64, 64, 2, 2, 450, n_queries, "kv3", "kv4", "split")


def int8_cases() -> Iterator[Attention]:
    """Yield prefill in 8-bit integers, for each quantized type, each head size that they allow, and all features."""
    types = [name for name in _TYPES if CACHE_FORMATS[name].quantized]
    head_sizes = [(hsk, hsv) for hsk, hsv in _HEAD_SIZES if hsk % 32 == 0 and hsk <= MAX_INT8_HEAD_SIZE]
    layouts = [(*sizes, "q8_0", "q8_0") for sizes in [(32, 32), *head_sizes]]
    for index, name in enumerate(types):
        layouts += [(128, 128, name, name), (64, 96, name, types[index - 1])]
    for hsk, hsv, type_k, type_v in layouts:
        rng = random.Random(f"int8 {hsk} {hsv} {type_k} {type_v}")
        rotate = rng.random() < 0.5
        for n_keys, n_queries in product((113, 530, 1024), (32, 75, 113)):
            group_size = rng.choice(_GQA_GROUP_SIZES)
            n_kv_heads = 1 if group_size * hsk > 512 else 2
            case = Int8Attention(hsk, hsv, n_kv_heads, group_size, n_keys, n_queries, type_k, type_v, "tiled")
            case = replace(case, page=rng.choice(PAGE_SIZES), rotate=rotate, exact=rng.choice(_EXACT_LENGTHS))
            yield _with_random_features(case, rng)


def two_way_cases() -> Iterator[Attention]:
    """Yield a span that attends both ways, as an image does in Gemma, on each path and with each cache type."""
    for name, form in product(_TYPES, (*_PATHS, "int8")):
        is_quantized = CACHE_FORMATS[name].quantized
        if form == "int8" and not is_quantized:
            continue
        kind = TwoWayInt8Attention if form == "int8" else TwoWayAttention
        path = "tiled" if form == "int8" else form
        # The span crosses tiles, chunks of keys, blocks of queries and the edge of the exact ends.
        base = kind(64, 64, 2, 3, 420, 200, name, name, path, two_way=150, after=21, budget=30)
        yield base
        yield replace(base, window=40, seqs=3, exact=37 if is_quantized else 0, stage_f16=True, sinks=True)
        if name in ("f16", "q8_0", "kv4"):
            exact = 100 if is_quantized else 0
            # The span is a whole sequence, with the first exact keys in it.
            yield replace(base, kv=150, nb=150, after=0, exact=exact)
            # A layer that reads another's cache has only the span's last rows.
            yield replace(base, nb=40, after=5, exact=exact, window=100)
            if kind is TwoWayAttention:
                yield replace(base, nb=7, two_way=4, after=1, exact=exact, seqs=2)
            yield replace(base, hsk=256, hsv=256, nh=1, nr=2, kv=1300, nb=300, two_way=256, window=1024, exact=exact)


def cases() -> list[Attention]:
    """Return all test cases, without duplicates."""
    found = [*hard_cases(), *ends_cases(), *few_queries_cases(), *draft_cases(), *int8_cases(), *two_way_cases()]
    for layout in _layouts():
        found += _layout_cases(*layout)
    return list(dict.fromkeys(found))


def perf_cases() -> Iterator[Attention]:
    head_shapes = ((128, 128, 8, 4), (256, 256, 4, 4), (512, 512, 2, 8))
    for shape, name, n_keys, n_queries in product(head_shapes, _TYPES, (8192, 32768), (512, 1)):
        yield Attention(*shape, n_keys, n_queries, name, name)
    for size in (64, 128):
        tiled = Attention(size, size, 8, 4, 8192, 512, "q8_0", "q8_0", "tiled")
        yield tiled
        yield replace(tiled, sinks=True)
        yield replace(tiled, softcap=30)
    for shape in ((64, 64, 8, 4), (64, 64, 32, 1), *head_shapes[:2]):
        yield Int8Attention(*shape, 8192, 512, "q8_0", "q8_0", "tiled")
    for name in ("q4_0", "kv4"):
        yield Int8Attention(128, 128, 8, 4, 8192, 512, name, name, "tiled")
    for path in ("fused", "chunked"):
        yield Attention(128, 128, 8, 4, 8192, 512, "q8_0", "q8_0", path)
