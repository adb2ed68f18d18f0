"""Tests OpenAI's own client against a real server process with SmolLM2."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pydantic
import pytest
import torch
import transformers

from tests.support.models import PROSE, transformers_logits
from tests.support.server import serving

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "any", "temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def server(smollm_gguf):
    with serving("-m", smollm_gguf("f16"), "-np", 8, "-c", 2048, "-a", "smol") as running:
        yield running


@pytest.fixture(scope="module")
def reference(smollm_folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32)
    return transformers.AutoTokenizer.from_pretrained(smollm_folder), model


def test_chat_equals_transformers_whole_and_streamed(server, reference):
    tokenizer, model = reference
    prompt = tokenizer.encode(tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False))
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, len(prompt) :]
    options = GREEDY | {"messages": QUESTION, "logprobs": True, "top_logprobs": 3}

    whole = server.client.chat.completions.create(**options)
    (choice,) = whole.choices
    assert (
        choice.message.content == tokenizer.decode(expected, skip_special_tokens=True)
        and "Paris" in choice.message.content
    )
    assert (choice.message.role, choice.finish_reason, whole.usage.prompt_tokens) == ("assistant", "stop", len(prompt))
    best = torch.from_numpy(transformers_logits(model, prompt)[-1]).log_softmax(0).topk(3)
    found = choice.logprobs.content[0].top_logprobs
    assert [bytes(each.bytes).decode() for each in found] == tokenizer.batch_decode(best.indices[:, None])
    assert np.allclose([each.logprob for each in found], best.values, atol=0.02)

    *chunks, last = server.client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "stop"]
    assert sum(len(chunk.choices[0].logprobs.content) for chunk in chunks) == last.usage.completion_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == len(prompt) - 1


def test_completions_stop_strings_and_seeds(server):
    create = server.client.completions.create
    prompt = "One, two, three,"
    (plain,) = create(prompt=prompt, logprobs=2, **GREEDY).choices
    assert plain.text.startswith(" four, five, six") and plain.finish_reason == "length"
    assert "".join(plain.logprobs.tokens) == plain.text and plain.logprobs.text_offset[:2] == [0, 5]
    # It spans three tokens, and ends inside one.
    (stopped,) = create(prompt=prompt, stop=["never", "ve, si"], **GREEDY).choices
    streamed = "".join(chunk.choices[0].text for chunk in create(prompt=prompt, stop="ve, si", stream=True, **GREEDY))
    assert (stopped.text, stopped.finish_reason, streamed) == (" four, fi", "stop", " four, fi")

    def sampled(seed):
        return [
            c.text
            for c in create(model="", prompt=["Once", "A"], n=2, seed=seed, temperature=1.5, max_tokens=10).choices
        ]

    assert sampled(1) == sampled(1) != sampled(2) and len(set(sampled(1))) == 4


def test_penalties_and_bias_reach_the_sampler(server, reference):
    bias = {reference[0].encode(" cat")[0]: 30}

    def text(**options):
        return server.client.completions.create(prompt="A", logit_bias=bias, **GREEDY, **options).choices[0].text

    assert text() == " cat" * 12
    assert text(presence_penalty=60).count(" cat") == text(extra_body={"repeat_penalty": 50}).count(" cat") == 1
    assert 1 < text(frequency_penalty=10).count(" cat") < 6


def test_the_other_routes(server, reference):
    client = server.client
    root = f"http://127.0.0.1:{server.port}"
    assert [model.id for model in client.models.list()] == ["smol"] == [client.models.retrieve("smol").id]
    tokens = client.post(f"{root}/tokenize", body={"content": "héllo 🦙"}, cast_to=object)["tokens"]
    assert tokens == reference[0].encode("héllo 🦙")
    assert client.post(f"{root}/detokenize", body={"tokens": tokens}, cast_to=object)["content"] == "héllo 🦙"
    assert client.get(f"{root}/health", cast_to=object) == {"status": "ok"}
    assert "syclama_generated_tokens_total" in client.get(f"{root}/metrics", cast_to=str)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="kex").models.list()
    assert [server.call(path, None, ())[0] for path in ("/health", "/metrics")] == [200, 401]


def test_a_json_schema_holds(server, reference):
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=20)
        is_capital: bool
        rivers: int = pydantic.Field(ge=0, le=9)

    chat = server.client.chat.completions
    assert isinstance(
        chat.parse(model="", messages=QUESTION, response_format=City, seed=0).choices[0].message.parsed, City
    )
    brief = GREEDY | {"max_tokens": 100, "logit_bias": {reference[0].encode("}")[0]: 15}}
    loose = chat.create(messages=QUESTION, response_format={"type": "json_object"}, **brief)
    assert isinstance(json.loads(loose.choices[0].message.content), dict)


def test_a_follow_up_evaluates_only_what_is_new(server):
    messages = [{"role": "user", "content": PROSE.read_text(encoding="utf-8")[:3000]}]
    first = server.client.chat.completions.create(messages=messages, **GREEDY)
    messages += [first.choices[0].message, {"role": "user", "content": "Go on."}]
    second = server.client.chat.completions.create(messages=messages, **GREEDY).usage
    assert first.usage.prompt_tokens_details.cached_tokens < 30
    assert second.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens > second.prompt_tokens - 30


def test_eight_clients_get_what_each_would_get_alone(server, reference):
    tokenizer, model = reference
    words = tokenizer.encode(PROSE.read_text(encoding="utf-8"))
    prompts = [words[150 * client :][: 5 + 20 * client] for client in range(8)]

    def ask(prompt):
        options = GREEDY | {"max_tokens": 24, "logprobs": 0, "extra_body": {"ignore_eos": True}}
        return server.client.completions.create(prompt=prompt, **options).choices[0].logprobs

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(ask, prompts))
    for prompt, found in zip(prompts, together, strict=True):
        alone = ask(prompt)
        assert found.tokens == alone.tokens and np.allclose(found.token_logprobs, alone.token_logprobs, atol=5e-3)
        first = torch.from_numpy(transformers_logits(model, prompt)[-1]).log_softmax(0)
        assert abs(first[tokenizer.encode(found.tokens[0])[0]] - found.token_logprobs[0]) < 0.02
