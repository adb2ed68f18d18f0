"""syclama perplexity, against transformers and llama-perplexity."""

import numpy as np
import pytest

from tests.support.llama_cpp import final_estimate, llama_cpp_perplexity
from tests.support.models import PROSE, transformers_logits


@pytest.mark.parametrize(("size", "n_ubatch"), [(128, 512), (101, 20), (3, 512)])
def test_the_second_half_of_each_chunk_is_scored(cli, tiny, size, n_ubatch):
    tokens, surprises = tiny.tokenizer.encode(PROSE.read_text(encoding="utf-8")).ids, []
    for start in range(0, 3 * size, size):
        chunk = [tokens[0], *tokens[start + 1 : start + size]]
        logits = transformers_logits(tiny.twin, chunk).astype(np.float64)
        surprises += [np.logaddexp.reduce(logits[i]) - logits[i, chunk[i + 1]] for i in range(size // 2, size - 1)]
    expected = np.exp(np.mean(surprises))
    error = expected * np.std(surprises, ddof=1) / len(surprises) ** 0.5

    settings = "-c", size, "-ub", n_ubatch, "--chunks", 3, "-ctk", "f32", "-ctv", "f32"
    status, out, err = cli("perplexity", "-m", tiny.path, "-f", PROSE, *settings)
    assert status == 0 and f"scored {len(surprises)} tokens" in err
    assert final_estimate(out) == pytest.approx((expected, error), rel=1e-4)


# On so few tokens, q4_0's rounding alone moves either side by 1%: llama.cpp's own figure differs that much with -ub.
@pytest.mark.parametrize(("cache", "margin"), [("f16", 1.01), ("q8_0", 1.01), ("q4_0", 1.03)])
def test_smollm_is_as_good_as_in_llama_cpp(cli, llama_cpp, smollm_gguf, cache, margin):
    model, settings = smollm_gguf("q8_0"), ("-c", "256", "--chunks", "4", "-ctk", cache, "-ctv", cache, "-fa", "on")
    theirs, _ = llama_cpp_perplexity(llama_cpp, model, PROSE, *settings)
    ours, _ = final_estimate(cli("perplexity", "-m", model, "-f", PROSE, *settings).out)
    assert 0.95 * theirs < ours <= margin * theirs


@pytest.mark.parametrize(
    ("size", "fault"), [(512, "the text has 1 tokens, and a chunk needs 512"), (2, "none to score")]
)
def test_too_little_to_score(cli, tiny, tmp_path, size, fault):
    (tmp_path / "empty.txt").touch()
    status, out, err = cli("perplexity", "-m", tiny.path, "-f", tmp_path / "empty.txt", "-c", size)
    assert (status, out) == (1, "") and fault in err and err.count("\n") == 1
