"""A context that fits."""

import json
import re
import warnings

import pytest

import host_os
import syclama
from dequant import CACHE_FORMATS
from tests.support.models import TEMPLATE, edited_copy

MIB = 1 << 20


@pytest.fixture
def long_model(tiny, tmp_path):
    return edited_copy(tiny.path, tmp_path / "long.gguf", {"llama.context_length": 1 << 20})


@pytest.fixture
def free(monkeypatch):
    return lambda mib: monkeypatch.setattr(host_os, "available_memory", lambda: mib * MIB)


def test_max_takes_what_plan_says_and_leaves_a_margin(cli, long_model, free, caplog):
    def planned(*flags):
        return json.loads(cli("plan", "-m", long_model, "--json", *flags).out)

    free(600)
    longest = planned()["longest_contexts"]
    assert longest.keys() == set(CACHE_FORMATS) and 4096 < longest["f32"] < longest["f16"] < longest["q8_0"]
    assert re.search(rf"^ +{longest['f16']:,}  bf16, f16$", cli("plan", "-m", long_model).out, re.MULTILINE)
    assert planned("-c", longest["f16"])["total_bytes"] <= 88 * MIB < planned("-c", longest["f16"] + 512)["total_bytes"]
    assert cli("run", "-m", long_model, "-p", "It", "-n", 1, "-c", "Max").status == 0
    assert f"the context is {longest['f16']} tokens, the most that fits in memory; " in caplog.text
    assert f"-c {longest['q8_0']} -ctk q8_0 -ctv q8_0 or " in caplog.text
    assert planned("-c", "max", "-md", long_model)["n_ctx"] < 0.55 * longest["f16"]


def test_max_ends_at_the_training_length(tiny, caplog):
    assert tiny.model.context("max").n_ctx == tiny.model.n_ctx_train
    assert "all that the model was trained for" in caplog.text


@pytest.mark.parametrize(("mib", "lowest", "highest"), [(4000, 32768, 32768), (550, 4352, 32512), (100, 4096, 4096)])
def test_a_chat_takes_what_fits_up_to_32768(cli, long_model, free, pipe, mib, lowest, highest):
    free(mib)
    pipe(b"long " * 40_000)
    refusal = cli("chat", "-m", long_model, "--chat-template-file", TEMPLATE).err
    assert lowest <= int(re.search(r"the context holds (\d+)", refusal)[1]) <= highest


def test_the_default_context_ends_at_the_training_length(tiny, tmp_path):
    model = syclama.load(edited_copy(tiny.path, tmp_path / "short.gguf", {"llama.context_length": 300}))
    with warnings.catch_warnings(action="error"):
        assert model.context().n_ctx == 300
        reply = syclama.LLM(model).complete([5] * 290, ignore_eos=True, max_tokens=50)
    assert (len(reply.tokens), reply.finish_reason) == (10, "length")
    with pytest.warns(UserWarning, match="longer than the 300"):
        assert model.context(4096).n_ctx == 4096


def test_where_nothing_fits_the_error_says_so(long_model, free):
    free(1)
    with pytest.raises(syclama.Error, match="no context fits"):
        syclama.LLM(long_model, n_ctx="max")
