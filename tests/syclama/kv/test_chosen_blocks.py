"""Tests the arguments `blocks` and `block_size` of `syclama.attention`."""

import numpy as np
import pytest

import syclama
from bench.ops import reference
from tests.support.models import worst_nmse

Q = 3 * np.random.default_rng(0).standard_normal((3, 8, 64), np.float32)
K, V = np.random.default_rng(1).standard_normal((2, 70, 2, 64)).astype(np.float16)
# The queries are at positions 67 to 69, so block 17 is open, and lies after the first query.
CHOSEN = np.array([[17, 3, -1, 16], [-1, -1, -1, -1], [9, 17, 0, -1]])


@pytest.fixture(scope="module")
def cache():
    cache = syclama.KVCache(2, 64, 256)
    cache.append(K, V)
    return cache


def attend(cache, blocks, **options):
    return syclama.attention(Q, cache, blocks=blocks, block_size=4, **options)


@pytest.mark.parametrize("two_way", [range(0), range(66, 70)])
def test_a_query_sees_only_its_blocks(cache, two_way):
    mask = np.array([np.where(np.isin(np.arange(70) // 4, row), 0, -np.inf) for row in CHOSEN])
    expected, _ = reference.attention(Q, K, V, bias=mask[None], two_way=two_way)
    out, lse = attend(cache, CHOSEN, return_lse=True, two_way=two_way)
    assert worst_nmse(out[::2], expected[::2]) < 1e-9
    assert not out[1].any() and (lse[1] == -np.inf).all()
    assert syclama.plan_attention(Q, cache, blocks=CHOSEN, block_size=4).path == "sparse"


def test_order_repeats_and_the_type_of_array_change_nothing(cache):
    import dpnp
    import torch

    expected = attend(cache, CHOSEN)
    own = CHOSEN.astype(np.int32)
    forms = [own, CHOSEN[:, ::-1], np.tile(CHOSEN, 3), np.asfortranarray(CHOSEN, np.int8), CHOSEN.tolist()]
    for blocks in [*forms, torch.from_numpy(CHOSEN), dpnp.asarray(CHOSEN)]:
        assert np.array_equal(attend(cache, blocks), expected)
    assert np.array_equal(own, CHOSEN)


def test_a_table_without_columns_chooses_nothing(cache):
    assert not attend(cache, CHOSEN[:, :0]).any()


def test_each_sequence_has_its_own_blocks(cache):
    cache.fork(0, "short")
    cache.truncate(10, "short")
    out = attend(cache, [[2, 0], [17, 1], [16, 5]], seq={"short": 1, 0: 2})
    alone = syclama.attention(Q[:1], cache, seq="short", blocks=[[2, 0]], block_size=4)
    assert np.array_equal(out[:1], alone)
    with pytest.raises(syclama.Error, match="holds 3, and the 10 positions of sequence 'short' make blocks 0 to 2"):
        attend(cache, [[3, 0], [17, 1], [16, 5]], seq={"short": 1, 0: 2})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blocks": CHOSEN + 1}, "blocks holds 18"),
        ({"blocks": CHOSEN - 1}, "blocks holds -2"),
        ({"blocks": CHOSEN + (1 << 32)}, "blocks holds 4294967295"),
        ({"blocks": CHOSEN[:2]}, r"must be \(3, blocks\)"),
        ({"blocks": CHOSEN[0]}, r"must be \(3, blocks\)"),
        ({"blocks": CHOSEN * 1.0}, "must hold integers"),
        ({"blocks": CHOSEN > 0}, "blocks has type bool"),
        ({"blocks": [[1], [2, 3], []]}, "blocks is not an array"),
        ({"blocks": None}, "go together"),
        ({"block_size": None}, "go together"),
        ({"block_size": 0}, "block_size"),
        ({"block_size": 2.5}, "block_size"),
        ({"block_size": 1 << 40}, "block_size must be 1 to 16777216"),
        ({"path": "tiled"}, "path tiled cannot run"),
        ({"blocks": None, "block_size": None, "path": "sparse"}, "path sparse cannot run"),
    ],
)
def test_bad_arguments_are_refused(cache, options, message):
    with pytest.raises(syclama.Error, match=message):
        syclama.attention(Q, cache, **{"blocks": CHOSEN, "block_size": 4} | options)
