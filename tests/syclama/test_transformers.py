"""Runs unchanged Hugging Face models with our attention and cache, and compares them with their own."""

import copy

import pytest
import torch
import transformers

import syclama
from syclama.transformers import PagedCache
from tests.support.families import make_family
from tests.support.models import PROSE, random_tokens, transformers_logits, worst_nmse


def ours(model):
    """Return a copy of the model that uses our attention."""
    other = copy.deepcopy(model)
    other.set_attn_implementation("syclama")
    return other


def test_smollm_says_the_same_and_q8_0_takes_half_the_memory(smollm_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm_folder)
    options = {
        **tokenizer(PROSE.read_text(encoding="utf-8").partition("\n")[0], return_tensors="pt"),
        "max_new_tokens": 32,
        "do_sample": False,
    }

    def load(**more):
        return transformers.AutoModelForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32, **more)

    reference = load()
    model = load(attn_implementation="syclama")
    expected = reference.generate(**options)
    full = PagedCache(512)
    small = PagedCache(512, "q8_0", "q8_0")
    assert torch.equal(model.generate(**options, cache=full), expected)

    # Rounding may tip a near tie, after which two texts have nothing in common. So q8_0 is fed the expected text.
    n_prompt = options["input_ids"].shape[1]
    with torch.no_grad():
        pieces = expected.split([n_prompt] + [1] * (expected.shape[1] - n_prompt), dim=1)
        found = torch.cat([model(piece, past_key_values=small).logits[0] for piece in pieces])
        right = reference(expected).logits[0]
    p = right.double().log_softmax(-1)
    q = found.double().log_softmax(-1)
    assert (p.exp() * (p - q)).sum(-1).mean() <= 2e-3  # This is test_smollm.py's limit for a q8_0 cache.
    assert small.nbytes / full.nbytes == 34 / 64


@pytest.mark.parametrize("name", ["gemma2", "gpt-oss", "gemma4"])
def test_windows_softcaps_sinks_shared_caches_and_padding(name):
    model = make_family(name)
    tokens = torch.tensor([random_tokens(60, seed) for seed in range(2)])
    mask = (torch.arange(60) >= torch.tensor([[0], [17]])).long()
    options = {"attention_mask": mask, "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(tokens, **options)
    found = ours(model).generate(tokens, **options, cache=PagedCache(80, "f32", "f32"))
    assert worst_nmse(torch.stack(found.logits).numpy(), torch.stack(expected.logits).numpy()) < 1e-7
    assert worst_nmse(transformers_logits(ours(model), tokens[0]), transformers_logits(model, tokens[0])) < 1e-7


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 4}])
def test_beams_and_rolling_back(options):
    model = make_family("qwen2")
    tokens = torch.tensor([random_tokens(9) * 4])
    options = options | {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    found = ours(model).generate(tokens, **options, cache=PagedCache(64, "f32", "f32"))
    assert torch.equal(found, model.generate(tokens, **options))


def test_what_would_be_wrong_is_refused():
    model = make_family("qwen2")
    tokens = torch.tensor([random_tokens(9)])
    with pytest.raises(syclama.Error, match='attn_implementation="syclama"'):
        model.generate(tokens, max_new_tokens=3, cache=PagedCache())
    with pytest.raises(syclama.Error, match="a mask of padding alone"):
        ours(model)(tokens, torch.zeros(1, 1, 9, 9))
    with pytest.raises(syclama.Error, match="another mask"):
        ours(model)(tokens, position_ids=torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]]), use_cache=False)


def test_every_query_of_a_mask_is_checked():
    """A model with images lets a few tokens in the middle of its prompt see each other."""

    def with_an_image(batch, head, query, key):
        return (key <= query) | ((query >= 20) & (key < 24))

    make_mask = transformers.AttentionMaskInterface()["syclama"]
    with pytest.raises(syclama.Error, match="another mask"):
        make_mask(batch_size=1, q_length=200, kv_length=200, mask_function=with_an_image)


def test_padding_between_tokens_is_right_or_refused():
    tokens = torch.tensor([random_tokens(60)])
    mask = torch.ones_like(tokens)
    mask[0, 30:40] = 0
    dense = make_family("qwen2")
    found, expected = (model(tokens, mask).logits[0, 40:].numpy() for model in (ours(dense), dense))
    assert worst_nmse(found, expected) < 1e-7
    with pytest.raises(syclama.Error, match="pad on the left"):
        ours(make_family("gemma2"))(tokens, mask)
