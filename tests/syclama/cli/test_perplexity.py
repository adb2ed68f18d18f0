"""syclama perplexity, against transformers and llama-perplexity."""

from decimal import Decimal

import numpy as np
import pytest
import torch

from tests.support.llama_cpp import final_estimate, llama_cpp_perplexity
from tests.support.models import PROSE, transformers_logits


@pytest.mark.parametrize(("size", "n_ubatch"), [(128, 512), (101, 20), (3, 512)])
def test_the_second_half_of_each_chunk_is_scored(cli, tiny, size, n_ubatch):
    tokens = tiny.tokenizer.encode(PROSE.read_text(encoding="utf-8")).ids
    surprises = []
    for start in range(0, 3 * size, size):
        chunk = [tokens[0], *tokens[start + 1 : start + size]]
        logits = transformers_logits(tiny.reference, chunk).astype(np.float64)
        surprises += [np.logaddexp.reduce(logits[i]) - logits[i, chunk[i + 1]] for i in range(size // 2, size - 1)]
    expected = np.exp(np.mean(surprises))
    error = expected * np.std(surprises, ddof=1) / len(surprises) ** 0.5

    settings = "-c", size, "-ub", n_ubatch, "--chunks", 3, "-ctk", "f32", "-ctv", "f32"
    status, out, err = cli("perplexity", "-m", tiny.path, "-f", PROSE, *settings)
    assert status == 0 and f"scored {len(surprises)} tokens" in err
    assert final_estimate(out) == pytest.approx((expected, error), rel=1e-4)


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
@pytest.mark.exhaustive(unless={"cache": ["q8_0"]})  # test_smollm.py compares an f16 cache with llama.cpp's.
def test_smollm_is_as_good_as_in_llama_cpp(cli, llama_cpp, smollm_gguf, cache):
    model = smollm_gguf("q8_0")
    settings = ("-c", "256", "--chunks", "4", "-ctk", cache, "-ctv", cache, "-fa", "on")
    theirs, _ = llama_cpp_perplexity(llama_cpp, model, PROSE, *settings)
    ours, _ = final_estimate(cli("perplexity", "-m", model, "-f", PROSE, *settings).out)
    assert ours == pytest.approx(theirs, rel=0.01)


def table(out):
    titles, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines())
    return [dict(zip(titles, row, strict=True)) for row in rows]


def number(cell):
    return float(cell.split()[0].rstrip("%"))


def assert_printed(cell, value):
    """The cell shows `value`, to within one unit of its last digit."""
    last_digit = 10.0 ** Decimal(cell.split()[0].rstrip("%")).as_tuple().exponent
    assert number(cell) == pytest.approx(value, abs=last_digit)


def test_the_table_of_divergences_is_what_the_logits_give(cli, tiny):
    tokens = tiny.tokenizer.encode(PROSE.read_text(encoding="utf-8")).ids[:400]
    flags = "-c", 400, "--chunks", 1, "--kl-divergence", "Q4_0:0, kv4/kv3:128"
    status, out, _ = cli("perplexity", "-m", tiny.path, "-f", PROSE, *flags)
    _, *rows = table(out)
    assert status == 0 and [(row["exact"], row["bits"]) for row in rows] == [("0", "4.50"), ("128", "4.00")]

    def log_probabilities(context):
        return torch.from_numpy(context.eval(tokens, all_logits=True)[200:-1]).double().log_softmax(-1)

    p = log_probabilities(tiny.model.context(400, "f16", "f16"))
    for row in rows:
        q = log_probabilities(tiny.model.context(400, row["K"], row["V"], kv_exact=int(row["exact"])))
        kl = torch.nn.functional.kl_div(q, p, reduction="none", log_target=True).sum(-1)
        assert_printed(row["mean KL"], kl.mean().item())
        assert_printed(row["99% KL"], kl.quantile(0.99).item())
        assert_printed(row["same top token"], 100 * (p.argmax(-1) == q.argmax(-1)).double().mean().item())


@pytest.mark.parametrize("source", [("--recall",), ("-f", PROSE)], ids=["recall", "prose"])
def test_smollm_loses_far_less_with_exact_ends_and_with_the_centred_types(cli, smollm_gguf, source):
    flags = "-c", 768 if "--recall" in source else 512, "--chunks", 1, "--kl-divergence", "q4_0:0,q4_0:128,kv4/kv3:128"
    rows = table(cli("perplexity", "-m", smollm_gguf("f16"), *source, *flags).out)
    _, plain, with_ends, centred = (number(row["mean KL"]) for row in rows)
    if "--recall" in source:
        assert number(rows[0]["recalled"]) > 50 and with_ends < plain / 2 and centred < plain / 4
    else:
        # llama.cpp's q4_0 has 0.032 on this text.
        assert plain < 0.04 and max(with_ends, centred) < plain / 6


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        (["--kl-divergence", "q4_0;kv4"], "not a cache setting"),
        (["--kl-divergence", "kv5"], "not a cache type"),
        (["-c", 4], "too short"),
    ],
)
def test_a_comparison_that_cannot_be_made(cli, tiny, flags, fault):
    status, out, err = cli("perplexity", "-m", tiny.path, "--recall", *flags)
    assert (status, out) == (1, "") and fault in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("size", "fault"), [(512, "the text has 1 tokens, and a chunk needs 512"), (2, "none to score")]
)
def test_too_little_to_score(cli, tiny, tmp_path, size, fault):
    (tmp_path / "empty.txt").touch()
    status, out, err = cli("perplexity", "-m", tiny.path, "-f", tmp_path / "empty.txt", "-c", size)
    assert (status, out) == (1, "") and fault in err and err.count("\n") == 1
