"""/v1/completions scores a prompt as transformers does, in the shape that lm-eval reads."""

import json

import numpy as np
import pytest
import torch

from tests.support.models import transformers_logits
from tests.support.server import serving

COMPLETE = "/v1/completions"
N_CTX = 256
SCORE = {"echo": True, "logprobs": 2, "temperature": 0, "max_tokens": 0}
TEXT = "a \U0001f999 b"


@pytest.fixture(scope="module")
def server(tiny):
    with serving("-m", tiny.path, "-c", N_CTX, "-ub", 64, "-np", 4, "--max-queue", 12) as running:
        yield running


def expected_scores(tiny, tokens):
    return torch.from_numpy(transformers_logits(tiny.reference, tokens)).log_softmax(-1)[:-1]


def assert_scores(tiny, tokens, logprobs):
    expected = expected_scores(tiny, tokens)[range(len(tokens) - 1), tokens[1:]]
    assert logprobs["token_logprobs"][0] is None and logprobs["top_logprobs"][0] is None
    assert np.allclose(logprobs["token_logprobs"][1 : len(tokens)], expected, atol=0.02)


def test_a_text_with_a_split_character(server, tiny):
    tokens = tiny.model.tokenizer.encode(TEXT)
    (choice,) = server.post(COMPLETE, SCORE | {"prompt": TEXT})["choices"]
    logprobs = choice["logprobs"]
    assert (choice["text"], choice["finish_reason"]) == (TEXT, "length")
    assert {len(each) for each in logprobs.values()} == {len(tokens)}
    assert_scores(tiny, tokens, logprobs)
    best = [sorted(top.values(), reverse=True)[:2] for top in logprobs["top_logprobs"][1:]]
    assert np.allclose(best, expected_scores(tiny, tokens).topk(2).values, atol=0.02)
    offsets = logprobs["text_offset"]
    assert offsets[:2] == [0, 0]  # The BOS token is not in the text.
    assert offsets.count(2) > 1 and offsets == sorted(offsets)
    assert TEXT[offsets[-1] :] == logprobs["tokens"][-1]


def test_a_stream_has_the_same_lists_for_each_choice(server, tiny):
    prompts = [[1, 70, 80, 90], [1]]
    body = SCORE | {"prompt": prompts, "n": 2, "max_tokens": 2, "logprobs": 0, "ignore_eos": True}
    choices = server.post(COMPLETE, body)["choices"]
    chunks = [chunk["choices"][0] for chunk in server.post(COMPLETE, body | {"stream": True})]
    assert len(choices) == 4
    for choice in choices:
        prompt = prompts[choice["index"] // 2]
        whole = choice["logprobs"]
        assert_scores(tiny, prompt, whole)
        assert len(whole["tokens"]) == len(prompt) + 2
        assert whole["text_offset"][len(prompt)] == len(tiny.model.tokenizer.decode(prompt))
        assert [list(top) for top in whole["top_logprobs"][1:]] == [[token] for token in whole["tokens"][1:]]
        own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        streamed = {name: [item for chunk in own for item in chunk["logprobs"][name]] for name in whole}
        assert "".join(chunk["text"] for chunk in own) == choice["text"]
        assert (streamed["tokens"], streamed["text_offset"]) == (whole["tokens"], whole["text_offset"])
        assert np.allclose(streamed["token_logprobs"][1:], whole["token_logprobs"][1:], atol=0.02)


def test_an_end_token_has_an_entry_since_lm_eval_drops_the_last(server, tiny):
    end = tiny.model.tokenizer.eos_id
    body = SCORE | {"prompt": [1, 70, 80], "max_tokens": 1, "logit_bias": {str(end): 100}}
    (choice,) = server.post(COMPLETE, body)["choices"]
    assert choice["finish_reason"] == "stop" and len(choice["logprobs"]["tokens"]) == 4
    assert_scores(tiny, [1, 70, 80, end], choice["logprobs"])  # The bias is not in the score.


def test_a_prompt_may_fill_the_context_if_nothing_is_generated(server):
    body = SCORE | {"prompt": [70] * N_CTX}
    assert len(server.post(COMPLETE, body)["choices"][0]["logprobs"]["tokens"]) == N_CTX
    assert "the context holds" in server.refusal(COMPLETE, body | {"max_tokens": 1})


def test_a_batch_of_prompts_may_be_larger_than_the_queue(server, tiny):
    prompts = [[1, 70, 80, 100 + index] for index in range(40)]
    choices = server.post(COMPLETE, SCORE | {"prompt": prompts, "max_tokens": 1})["choices"]
    for prompt, choice in zip(prompts, choices, strict=True):
        assert_scores(tiny, prompt, choice["logprobs"])
    assert "at most 256 answers" in server.refusal(COMPLETE, SCORE | {"prompt": prompts, "n": 7})


def test_the_routes_of_lm_evals_remote_tokenizer(server, tiny):
    tokenizer = tiny.model.tokenizer
    status, text = server.call("/tokenizer_info")
    end = server.post("/tokenize", {"prompt": json.loads(text)["eos_token"], "add_special_tokens": False})
    assert (status, end["tokens"]) == (200, [tokenizer.eos_id])
    tokens = server.post("/tokenize", {"prompt": TEXT})["tokens"]
    assert tokens == [tokenizer.bos_id, *server.post("/tokenize", {"content": TEXT})["tokens"]]
    assert server.post("/detokenize", {"tokens": tokens})["prompt"] == TEXT
    assert "either content or prompt" in server.refusal("/tokenize", {})
