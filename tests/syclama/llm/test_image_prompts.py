"""From messages with images to their answers: the forms of an image, what is encoded when, and what is reused."""

import base64
import io
import shutil

import numpy as np
import pytest

import gguf_io
import syclama
from sycl_backend import Error
from syclama.llm import images
from syclama.llm.request import BadRequest, ChatRequest
from tests.support.drafting import EXACT, counters, with_fixed_drafts
from tests.support.heads import save_with_head
from tests.support.interrupts import assert_no_leaks
from tests.support.models import worst_nmse
from tests.support.vision import random_image

OPTIONS = EXACT | {"n_ubatch": 64, "max_tokens": 6, "image_max_tokens": 80}
N_TILES = 5  # The small SmolVLM cuts a square image into this many tiles of 16 tokens.
# The first can go back in a sequence. The second is recurrent, with M-RoPE. The third has a window and two-way spans.
KINDS = ["idefics3", "qwen35", "gemma3"]


def png(seed):
    file = io.BytesIO()
    random_image(256, 256, seed).save(file, "PNG")
    return file.getvalue()


def user(*parts):
    """A string is a text, a dict is a part as it is, and anything else is an image."""

    def as_part(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return part if isinstance(part, dict) else {"type": "image", "image": part}

    return {"role": "user", "content": [as_part(part) for part in parts]}


@pytest.fixture
def new_llm(vision_model):
    def new(name="idefics3", **options):
        files = vision_model(name)
        return syclama.LLM(files.model, mmproj=files.projector, **OPTIONS | options)

    return new


def start(llm, *messages, **fields):
    """Queue a request, and return its sequences. Each gathers the logits of its steps in `rows`."""
    answers = llm._engine.input_processor.chat(ChatRequest(messages=messages, **fields))
    sequences = [answer.sequence for answer in answers]
    for sequence in sequences:
        sequence.rows = []
        sequence.on_token = lambda token, logits, rows=sequence.rows: rows.append(np.array(logits))
    llm._engine.add(sequences)
    return sequences


def finish(llm):
    while llm._engine.is_busy:
        llm._engine.step()


def ask(llm, *messages):
    (sequence,) = start(llm, *messages)
    finish(llm)
    return sequence


def assert_as_in_transformers(files, sequence):
    tiles = [span.load_tile().pixels for span in sequence.prompt.spans]
    expected = files.reference_logits(sequence.tokens, tiles)[sequence.n_prompt - 1 : -1]
    assert worst_nmse(np.stack(sequence.rows), expected) <= 1e-5


def n_encoded(llm):
    return llm._engine.executor.image_encoder.n_encoded_tiles


@pytest.mark.parametrize("name", KINDS)
def test_each_image_gets_its_own_answer_and_a_follow_up_evaluates_only_what_is_new(new_llm, vision_model, name):
    llm = new_llm(name)
    question = "What do you see in this picture? Say it in as few words as you can, and then stop."
    first = ask(llm, user(png(1), question))
    second = ask(llm, user(png(2), question))
    assert first.prompt.tokens == second.prompt.tokens
    assert second.n_cached <= second.prompt.spans[0].start
    assert worst_nmse(second.rows[0], first.rows[0]) > 1e-3

    n_before = n_encoded(llm)
    turn = [{"role": "assistant", "content": "A cat"}, user("Which colour?")]
    follow_up = ask(llm, user(png(2), question), *turn)
    assert n_encoded(llm) == n_before == 2 * len(first.prompt.spans)
    # A state that cannot go back is copied a little before the prompt's end.
    assert follow_up.n_cached >= second.n_prompt - (0 if name == "idefics3" else 8)
    for sequence in (first, second, follow_up):
        assert_as_in_transformers(vision_model(name), sequence)
    assert not llm._engine.loop.core.images.embeddings
    assert_no_leaks(llm)


def test_every_form_of_an_image_gives_the_same_prompt(new_llm, tmp_path):
    llm = new_llm()
    (path := tmp_path / "a picture.png").write_bytes(png(1))
    url = "data:image/png;base64," + base64.b64encode(png(1)).decode()
    first = llm.chat([user(png(1), "Hi")])
    assert first.usage.prompt_tokens > 16 * N_TILES
    for form in (
        path,
        bytearray(png(1)),
        random_image(256, 256, 1),
        {"type": "image", "image": str(path)},
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "image_url", "image_url": url},
    ):
        reply = llm.chat([user(form, "Hi")])
        assert (reply.tokens, reply.usage.cached_tokens) == (first.tokens, first.usage.prompt_tokens - 1)


def test_a_typed_marker_stays_text(new_llm):
    processor = new_llm()._engine.input_processor
    typed = "<image><fake_token_around_image><global-img>"
    plain, with_typed = (processor.chat_prompt(ChatRequest(messages=[user(text, png(1))])) for text in ("", typed))
    for token in processor.tokenizer.encode(typed, special=True, bos=False):
        assert with_typed.tokens.count(token) == plain.tokens.count(token) > 0
    assert processor.tokenizer.decode(with_typed.tokens).startswith(f"User: {typed}")


def test_bad_images_are_refused(new_llm, vision_model, tmp_path):
    llm = new_llm()
    (path := tmp_path / "a.png").write_bytes(png(1))
    for message, reason in (
        (user(png(1), png(2)[:200]), "image 2 of 2: .* damaged"),
        (user(tmp_path / "absent.png"), "absent.png: No such file"),
        (user({"type": "image", "image": "https://example.invalid/a.png"}), "download it"),
        (user({"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}), "send the data"),
        (user({"type": "image_url", "image_url": {"url": str(path)}}), "send the data"),
        (user(7), "an image must be"),
        (user(png(1)) | {"role": "system"}, "cannot hold an image"),
        (user(*[b""] * 1025), "the limit is 1024"),
    ):
        with pytest.raises(Error, match=reason):
            llm.chat([message])
    # The server's requests do not pass through LLM.chat, which alone reads files.
    for form in (path, {"type": "image", "image": str(path)}):
        with pytest.raises(BadRequest):
            llm._engine.input_processor.chat(ChatRequest(messages=[user(form)]))
    with pytest.raises(BadRequest, match="no projector is loaded"):
        syclama.LLM(vision_model("idefics3").model, no_mmproj=True, **OPTIONS).chat([user(png(1))])


@pytest.fixture
def decoded(monkeypatch):
    """This list gets the data of each image that is decoded."""
    sources = []
    decode = images.decode
    monkeypatch.setattr(images, "decode", lambda source: sources.append(source) or decode(source))
    return sources


def test_images_past_the_context_are_refused_unread(new_llm, decoded):
    llm = new_llm(n_ctx=128)
    with pytest.raises(BadRequest, match=r"more than 128 tokens.*--image-max-tokens") as refusal:
        llm.chat([user(*map(png, range(5)))])
    assert (refusal.value.code, len(decoded), n_encoded(llm)) == ("context_length_exceeded", 2, 0)


def test_a_history_is_decoded_again_only_to_be_encoded_again(new_llm, decoded, monkeypatch):
    monkeypatch.setattr(images, "_MAX_PIXEL_BYTES", 1)  # Only the latest image's pixels stay.
    llm = new_llm()
    history = []
    for seed in range(3):
        history.append(user(png(seed), "And this?"))
        latest = ask(llm, *history)
        history.append({"role": "assistant", "content": "A cat"})
    assert (len(decoded), n_encoded(llm)) == (3, 3 * N_TILES)
    (afresh,) = start(llm, *history[:-1], cache_prompt=False)
    finish(llm)
    assert (len(decoded), n_encoded(llm)) == (6, 6 * N_TILES)
    assert afresh.tokens == latest.tokens


def test_a_step_encodes_one_tile_and_other_requests_go_on(new_llm):
    llm = new_llm(max_tokens=200)
    (talking,) = start(llm, user("Hi"))
    llm._engine.step()
    looking = [*start(llm, user(png(1))), *start(llm, user(png(2)))]
    n_steps = 0
    while not all(sequence.n_generated for sequence in looking):
        n_before = n_encoded(llm)
        llm._engine.step()
        n_steps += 1
        assert n_encoded(llm) <= n_before + 1
        assert talking.n_generated == 1 + n_steps
        if n_encoded(llm) == 2:
            assert all(sequence.n_encoded for sequence in looking)  # They take turns.
    assert n_encoded(llm) == 2 * N_TILES
    assert not llm._engine.loop.core.images.embeddings


@pytest.mark.parametrize("cache_prompt", [True, False])
def test_several_answers_encode_once(new_llm, cache_prompt):
    llm = new_llm(n_parallel=2)
    sequences = start(llm, user(png(1)), n=3, cache_prompt=cache_prompt)
    finish(llm)
    assert n_encoded(llm) == N_TILES
    assert sequences[0].tokens == sequences[1].tokens == sequences[2].tokens


def test_a_failure_of_the_encoder_ends_only_its_own_request(new_llm, vision_model):
    llm = new_llm()
    (bad,) = start(llm, user(png(1)))
    (good,) = start(llm, user(png(2)))
    runner = llm._engine.executor.image_encoder
    encode = runner.encode

    def failing(tiles):
        if tiles[0].key == bad.prompt.spans[2].key:
            raise Error("the encoder failed")
        return encode(tiles)

    runner.encode = failing
    finish(llm)
    assert str(bad.error) == "the encoder failed"
    assert_as_in_transformers(vision_model("idefics3"), good)
    assert not llm._engine.loop.core.images.embeddings
    assert_no_leaks(llm)


@pytest.mark.parametrize(("name", "cache_ram"), [("qwen35", 0), ("idefics3", 64)])
def test_a_preempted_sequence_goes_on_rightly(new_llm, vision_model, name, cache_ram):
    llm = new_llm(name, n_ctx=400, max_tokens=180, cache_ram=cache_ram)
    sequences = [start(llm, user(png(seed)))[0] for seed in range(2)]
    finish(llm)
    assert counters(llm)["preemptions"]
    if cache_ram:
        assert n_encoded(llm) == 2 * N_TILES
    for sequence in sequences:
        assert_as_in_transformers(vision_model(name), sequence)


@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_drafts_go_on_after_an_image(new_llm, vision_model, drafter):
    options = {"spec_type": "ngram"} if drafter == "ngram" else {"model_draft": vision_model("idefics3").model}
    # With the bias, the text repeats itself, so that n-grams find something.
    call = {"max_tokens": 30, "logit_bias": {70: 4.0}}
    llm = with_fixed_drafts(new_llm(draft_max=3, **options))
    messages = [user(png(1), "Hi")]
    assert llm.chat(messages, **call).tokens == new_llm().chat(messages, **call).tokens
    assert counters(llm)["drafted_tokens"] > 10


def test_a_draft_head_keeps_its_place_after_an_image(vision_model, tmp_path):
    files = vision_model("qwen35")
    path, _, _ = save_with_head(tmp_path, "qwen35", good=True)
    # The model is converted again, with a tokenizer that has the tokens around an image.
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(files.folder / name, tmp_path)
    path.unlink()
    gguf_io.convert(tmp_path, path, "f32")
    options = OPTIONS | {"mmproj": files.projector}
    llm = with_fixed_drafts(syclama.LLM(path, spec_type="draft-mtp", draft_max=3, **options))
    plain = syclama.LLM(path, spec_type="none", **options)
    messages = [user(png(1), "Hi")]
    assert llm.chat(messages, max_tokens=30).tokens == plain.chat(messages, max_tokens=30).tokens
    assert counters(llm)["accepted_tokens"] > counters(llm)["drafted_tokens"] / 2


@pytest.mark.parametrize("name", KINDS)
def test_a_saved_prompt_serves_its_own_image_and_no_other(new_llm, vision_model, cli, pipe, tmp_path, name):
    files = vision_model(name)
    saved = tmp_path / "saved"
    (image := tmp_path / "a.png").write_bytes(png(1))
    document = "This is one of the pictures that I took on my way home from work last week, late in the evening."
    pipe(document.encode())
    flags = ["-ctk", "f32", "-ctv", "f32", "-c", 1024, "-ub", 64, "--image-max-tokens", 80, "--prompt-cache", saved]
    first = cli(
        "chat", "-m", files.model, "--mmproj", files.projector, *flags, "--image", image, "-p", "Who?", "-st", "-n", 2
    )
    assert first.status == 0

    llm = new_llm(name, prompt_cache=saved, prompt_cache_ro=True)
    same = ask(llm, user(png(1), f"{document}\n\nWhere?"))
    assert same.n_cached >= same.prompt.spans[-1].end and not n_encoded(llm)
    other = ask(llm, user(png(2), f"{document}\n\nWhere?"))
    assert other.n_cached <= other.prompt.spans[0].start
    for sequence in (same, other):
        assert_as_in_transformers(files, sequence)


@pytest.mark.exhaustive(unless={"name": ["qwen35"]})
@pytest.mark.parametrize("name", KINDS)
def test_a_prompt_cache_folder_serves_its_own_image_and_no_other(new_llm, vision_model, tmp_path, name):
    document = "I took this picture on my way home from work last week. " * 12
    with new_llm(name, prompt_cache=tmp_path) as llm:
        ask(llm, user(png(1), f"{document}Who?"))
    with new_llm(name, prompt_cache=tmp_path) as llm:
        same = ask(llm, user(png(1), f"{document}Where?"))
        assert same.n_prompt - same.n_cached < 64 and not n_encoded(llm)
        other = ask(llm, user(png(2), f"{document}Where?"))
    assert other.n_cached <= other.prompt.spans[0].start
    for sequence in (same, other):
        assert_as_in_transformers(vision_model(name), sequence)
