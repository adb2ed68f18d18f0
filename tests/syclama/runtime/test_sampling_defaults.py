"""A file's `general.sampling.*` keys, as the defaults of every caller."""

import json

import pytest

import syclama
from tests.support.models import TEMPLATE, edited_copy
from tests.support.server import serving

RECOMMENDED = {"temp": 1.5, "top_k": 3, "top_p": 0.9, "min_p": 0.01, "penalty_repeat": 1.3, "penalty_last_n": 8}
OPTIONS = {"temperature": 1.5, "top_k": 3, "top_p": 0.9, "min_p": 0.01, "repeat_penalty": 1.3, "repeat_last_n": 8}
FLAGS = [word for name, value in OPTIONS.items() for word in (f"--{name.replace('_', '-')}", value)]
SHORT = {"max_tokens": 16, "seed": 1}


@pytest.fixture
def recommending(tiny, tmp_path):
    """A function from short keys and their values to a copy of the tiny model that holds them."""

    def make(**values):
        metadata = {f"general.sampling.{key}": value for key, value in values.items()}
        return edited_copy(tiny.path, tmp_path / "model.gguf", metadata)

    return make


def test_an_llm_samples_as_the_file_says_unless_it_is_told_otherwise(tiny, recommending):
    model = syclama.load(recommending(**RECOMMENDED))
    plain = syclama.LLM(tiny.model, **SHORT)
    llm = syclama.LLM(model, **SHORT)
    assert llm.complete("It").tokens == plain.complete("It", **OPTIONS).tokens != plain.complete("It").tokens
    expected = plain.complete("It", **OPTIONS | {"top_k": 40}).tokens
    assert llm.complete("It", top_k=40).tokens == expected != llm.complete("It").tokens
    assert syclama.LLM(model, top_k=40, **SHORT).complete("It").tokens == expected
    assert model.sampling_defaults == OPTIONS and tiny.model.sampling_defaults == {}


@pytest.mark.parametrize("command", [["run"], ["chat", "-st", "--chat-template-file", TEMPLATE]], ids=["run", "chat"])
def test_the_commands_do_too(tiny, recommending, cli, pipe, command):
    def answer(path, *flags):
        pipe(b"")
        return cli(*command, "-m", path, "-p", "It", "-n", 16, "-s", 1, *flags).out

    path = recommending(**RECOMMENDED)
    assert answer(path) == answer(tiny.path, *FLAGS) != answer(tiny.path)
    assert answer(path, "--override-kv", "general.sampling.top_k=int:9") == answer(path, "--top-k", 9) != answer(path)


def test_a_context_does_too(tiny, recommending):
    def generated(model, **options):
        return list(model.context(64).generate([1, 5], **SHORT, **options))

    model = syclama.load(recommending(**RECOMMENDED))
    assert generated(model) == generated(tiny.model, **OPTIONS) != generated(tiny.model)
    assert generated(model, top_k=40) == generated(tiny.model, **OPTIONS | {"top_k": 40}) != generated(model)


def test_the_server_does_too(tiny, recommending):
    expected = syclama.LLM(tiny.model, **OPTIONS, **SHORT).complete("It").text
    with serving("-m", recommending(**RECOMMENDED), "-c", 256) as server:
        reply = json.loads(server.call("/v1/completions", {"prompt": "It", **SHORT})[1])
        assert reply["choices"][0]["text"] == expected
        reply = json.loads(server.call("/completion", {"prompt": "It", "n_predict": 16, "seed": 1})[1])
        assert reply["content"] == expected


def test_values_mean_what_they_do_in_llama_cpp(recommending, caplog):
    path = recommending(temp=1, top_k=-1, top_p=1.5, min_p="0.25", penalty_last_n=32.0, mirostat=0)
    expected = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0.25, "repeat_last_n": 32}
    assert syclama.load(path).sampling_defaults == expected and not caplog.text


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("temp", float("nan")),
        ("temp", "hot"),
        ("top_k", float("inf")),
        ("top_k", [1, 2]),
        ("top_p", -0.5),
        ("min_p", True),
        ("penalty_repeat", 0.0),
        ("mirostat", 2),
        ("xtc_probability", 0.5),
        ("sequence", "temperature;top_k"),
    ],
)
def test_a_value_that_cannot_be_used_gets_a_notice_and_the_others_count(recommending, caplog, key, value):
    model = syclama.load(recommending(penalty_last_n=8, **{key: value}))
    assert model.sampling_defaults == {"repeat_last_n": 8}
    assert f"general.sampling.{key} is ignored" in caplog.text


def test_a_bad_override_is_an_error(tiny):
    with pytest.raises(syclama.Error, match=r"cannot override general\.sampling\.min_p: min-p must be 0 to 1"):
        syclama.LLM(tiny.path, override_kv={"general.sampling.min_p": 7.0})
