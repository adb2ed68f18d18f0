"""Tests of `bench.sparse_attention`, which times an indexed attention layer against a dense one."""

import re

from bench import sparse_attention


def test_it_compares_both_models_with_scattered_blocks(capsys):
    assert sparse_attention.main(["-d", "8192", "-b", "1", "-r", "1"]) == 0
    printed = capsys.readouterr().out
    assert re.findall(r"  (.+): [\d.]+ ms, [\d.]+ of dense", printed) == ["Qwen 4", "Qwen 4 MoE"]
    # Neighbouring blocks would lie in 33 of the 129 pages, and flatter the sparse layer.
    assert int(re.search(r"blocks in (\d+) pages", printed)[1]) > 120
