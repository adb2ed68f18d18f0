"""The Arc cards that can be planned for by name."""

import pytest

from sycl_backend import Error
from sycl_backend.generations import ARC_CARDS, card_named


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("B570", "b570"),
        ("Intel(R) Arc(TM) Pro B60 Graphics", "b60"),
        ("Intel® Arc™ A750 Limited Edition", "a750"),
        ("arc-pro-b65", "b65"),
        ("ArcB580", "b580"),
        ("b580 12 GB", "b580"),
        ("A770", "a770"),
        ("a770-16gb", "a770"),
        ("Arc A770 (8GB)", "a770-8gb"),
        ("a770_8g", "a770-8gb"),
    ],
)
def test_a_card_is_found_as_people_write_it(text, name):
    assert card_named(text) is ARC_CARDS[name]


def test_every_card_is_found_by_both_its_names():
    for name, facts in ARC_CARDS.items():
        assert card_named(name) is card_named(facts.hardware.name) is facts


@pytest.mark.parametrize("text", ["", "arc", "b58", "b5800", "b580 16gb", "a770m", "rtx 4090"])
def test_any_other_name_is_refused_with_the_list(text):
    with pytest.raises(Error, match=r"is not an Arc card; use one of a310, .*, b70"):
        card_named(text)
