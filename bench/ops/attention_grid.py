"""Which attention cases run. Those of one head layout stand together, since they share compiled kernels."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from bench.ops.attention import Attention
from dequant import CACHE_FORMATS
from graphs.cache.shape import PAGE_SIZES

_HEAD_SIZES = [(size, size) for size in (40, 64, 72, 80, 96, 128, 192, 256, 512)] + [(192, 128), (320, 256), (576, 512)]
_TYPES = list(CACHE_FORMATS)
_GROUPS = (1, 1, 2, 3, 4, 4, 5, 7, 8, 12, 16)
_PATHS = ("tiled", "fused", "chunked", "split")
_CORE = list(product((113, 512, 1024), (1, 3, 32, 75)))  # test-backend-ops' keys and batches
_WITH_ENDS = (("q4_0", "q4_0", 100), ("kv4", "kv3", 128), ("kv3", "kv2", 0), ("kv2", "kv4", 1))
_EXACT = (0, 0, 0, 1, 37, 128, 300)
_CASES_A_LAYOUT = 60


def _layouts() -> Iterator[tuple[int, int, str, str]]:
    """Every size with every type; then each type beside two others; then sizes that fill no vector."""
    yield from ((*sizes, name, name) for sizes in _HEAD_SIZES for name in _TYPES)
    for shift, sizes in ((1, (64, 64)), (4, (128, 96))):
        yield from ((*sizes, name, _TYPES[(index + shift) % len(_TYPES)]) for index, name in enumerate(_TYPES))
    yield from ((100, 100, "f16", "f16"), (41, 64, "f32", "q8_0"), (64, 43, "q4_0", "bf16"))


def _draw_features(case: Attention, draw: random.Random) -> Attention:
    def sometimes(chance: float) -> bool:
        return draw.random() < chance

    huge = sometimes(0.08) and not case.exact and not case.is_centred  # exact rows have FP16's range
    return replace(
        case,
        causal=sometimes(0.8),
        window=draw.choice((1, 7, 16, 64, 100, 300)) if sometimes(0.35) else 0,
        sinks=sometimes(0.4),
        bias=draw.choice(("shared", "heads", "holes")) if sometimes(0.35) else "none",
        alibi=sometimes(0.25),
        softcap=draw.choice((5, 30)) if sometimes(0.25) else 0,
        seqs=draw.choice((2, 3, 5)) if sometimes(0.2) else 1,
        input=draw.choice(("f32", "bf16") if huge else ("f32", "f16", "bf16")),
        permute=sometimes(0.3),
        huge=huge,
        budget=draw.choice((30, 50, 70)) if case.path == "chunked" or sometimes(0.3) else 100,
    )


def _layout_cases(hsk: int, hsv: int, type_k: str, type_v: str) -> Iterator[Attention]:
    draw = random.Random(f"{hsk} {hsv} {type_k} {type_v}")
    # Each of these choices is a kernel to compile, so a layout takes few of them, and the layouts together take all.
    rotate, stage_f16 = draw.random() < 0.5, draw.random() < 0.5
    variants = [(draw.choice(_GROUPS), draw.choice(PAGE_SIZES)) for _ in range(2)]
    shapes = [(kv, nb, path) for kv, nb in _CORE for path in _PATHS]
    while len(shapes) < _CASES_A_LAYOUT:
        shapes.append(
            (
                draw.choice((75, 129, 270, 530, 1030)),
                draw.choice((2, 8, 17, 31, 33, 64)),
                draw.choice((*_PATHS, "chunked", "onednn", "auto")),
            )
        )
    for kv, nb, path in shapes:
        group, page = draw.choice(variants)
        n_kv_heads = draw.choice((1, 2, 3, 4)[: max(1, 1024 // (group * hsk))])
        case = Attention(
            hsk, hsv, n_kv_heads, group, kv, nb, type_k, type_v, path, page=page, rotate=rotate, stage_f16=stage_f16
        )
        quantized = CACHE_FORMATS[type_k].quantized or CACHE_FORMATS[type_v].quantized
        yield _draw_features(replace(case, exact=draw.choice(_EXACT) if quantized else 0), draw)


def hard_cases() -> Iterator[Attention]:
    """Inputs that broke other runtimes."""
    q8 = {"type_K": "q8_0", "type_V": "q8_0"}
    for path, stage_f16 in product(_PATHS, (False, True)):
        if not stage_f16 or path in ("fused", "chunked"):
            base = replace(Attention(64, 64, 2, 7, 129, 17, path=path, stage_f16=stage_f16, budget=50), **q8)  # type: ignore[arg-type]
            yield base
            yield replace(base, hsk=256, hsv=256, nr=16, kv=1025, nb=64, permute=True)
            yield replace(base, kv=1030, nb=600, nr=1, window=40, sinks=True, budget=30)
            yield replace(base, kv=700, nb=300, nr=2, huge=True, bias="holes")
            yield replace(base, kv=33, nb=33, nr=71, nh=1)
    for name, kv, nb in product(("q8_0", "f16"), (1023, 1024, 1025), (31, 32, 33)):
        yield Attention(64, 64, 2, 7, kv, nb, name, name, "onednn")


def ends_cases() -> Iterator[Attention]:
    """Exact ends and each centred type on each path, with batches that cross an edge."""
    for (type_k, type_v, exact), path in product(_WITH_ENDS, _PATHS):
        base = Attention(64, 64, 2, 3, 420, 70, type_k, type_v, path, exact=exact, stage_f16=True, sinks=True)
        yield from (replace(base, nb=1, kv=384), replace(base, nb=2, kv=385)) if path == "split" else (base,)


def cases() -> list[Attention]:
    return list(
        dict.fromkeys(
            [*hard_cases(), *ends_cases(), *(case for layout in _layouts() for case in _layout_cases(*layout))]
        )
    )


def perf_cases() -> Iterator[Attention]:
    shapes = ((128, 128, 8, 4), (256, 256, 4, 4), (512, 512, 2, 8))
    for shape, name, kv, nb in product(shapes, _TYPES, (8192, 32768), (512, 1)):
        yield Attention(*shape, kv, nb, name, name)
    for size in (64, 128):
        plain = Attention(size, size, 8, 4, 8192, 512, "q8_0", "q8_0", "tiled")
        yield from (plain, replace(plain, sinks=True), replace(plain, softcap=30))
    yield from (replace(plain, path=path) for path in ("fused", "chunked"))
