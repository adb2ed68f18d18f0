"""What users stored with a release still opens.

Release b44ce8e converted two small random models, and saved each one's cache of 100 tokens. The logits beside them
are those that `transformers` gives for the next token.
"""

import numpy as np
import pytest

import syclama
from tests.support.models import PROSE, worst_nmse

STORED = PROSE.with_name("stored")
TOKENS = [(7 * index * index + index) % 32 for index in range(101)]


@pytest.mark.parametrize("name", ["gemma2", "qwen35"], ids=["with a window", "recurrent"])
def test_a_prompt_cache_of_version_1(name):
    context = syclama.load(STORED / f"{name}.gguf").context(128, "q8_0", "f16")
    context.restore(STORED / f"{name}.v1.cache")
    assert context.tokens == TOKENS[:100] and context._engine.length() == 100
    assert worst_nmse(context.eval(TOKENS[100:]), np.load(STORED / f"{name}.logits.npy")) < 1e-3
