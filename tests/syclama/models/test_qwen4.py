"""Compares random Qwen 4 models with transformers. `pytest -rP` prints the errors."""

import numpy as np
import pytest

import syclama
from tests.support.families import RECENT
from tests.support.models import random_tokens, transformers_logits, worst_nmse

TOKENS = random_tokens(160)


@pytest.mark.parametrize("name", RECENT)
def test_logits_match_transformers(family, name):
    path, reference = family(name)
    expected = transformers_logits(reference, TOKENS)
    context = syclama.load(path).context(len(TOKENS), "f32", "f32")
    at_once = worst_nmse(context.eval(TOKENS, all_logits=True), expected)
    context.truncate(0)
    one_by_one = worst_nmse(np.stack([context.eval([token]) for token in TOKENS]), expected)
    print(f"{name}: NMSE {at_once:.0e} in one batch, {one_by_one:.0e} token by token")
    assert max(at_once, one_by_one) <= 1e-5
