"""Tests the KV cache's page table, which needs no device."""

import pytest

from graphs.cache import PageTable
from sycl_backend import Error


def test_a_fork_shares_pages_and_copies_only_the_one_it_writes_to():
    table = PageTable(160, 16)
    table.append({"a": 40})
    table.fork("a", "b")
    assert table.free_pages == 7
    ((copy, shared),) = table.append({"b": 1}).copies
    assert (table["a"].pages[-1], table["b"].pages[-1], table.free_pages) == (shared, copy, 6)
    assert table.append({"a": 1}).copies == []
    table.free("a")
    table.free("b")
    assert table.free_pages == 10


def test_an_append_that_does_not_fit_changes_no_sequence():
    table = PageTable(64, 16)
    table.append({"a": 20})
    with pytest.raises(Error, match="cache is full"):
        table.append({"a": 12, "b": 33})
    assert (list(table.sequences), table["a"].length, table.free_pages) == (["a"], 20, 2)


@pytest.mark.parametrize("page_size", [16, 256])
@pytest.mark.parametrize("batch", [1, 7, 512])
def test_a_window_and_a_batch_are_room_enough_for_ever(page_size, batch):
    table = PageTable(1024 + batch, page_size, window=1024)
    for _ in range(5000 // batch):
        table.append({0: batch})
        table.truncate(0, table[0].length - batch)  # A draft is rejected.
        table.append({0: batch})
    with pytest.raises(Error, match=r"cannot roll back to 2000 positions.*keep at least \d+"):
        table.truncate(0, 2000)
