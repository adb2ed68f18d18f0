"""The real SmolVLM-256M-Instruct, from a file with a drawn word to its answer, against `transformers`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import gguf_io
import syclama
from syclama.llm.request import ChatRequest

REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"
FILES = [
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
]
WORD = "LEMON"
QUESTION = "What does it say?"
TILE_TOKENS = 64  # With no more than these, an image is one tile and not 13 or 17, which keeps the tests quick.


@pytest.fixture(scope="module")
def folder():
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download(REPOSITORY, name) for name in FILES]
    return Path(paths[0]).parent


@pytest.fixture(scope="module")
def files(folder, tmp_path_factory):
    """The model and its projector, with F16 weights."""
    converted = tmp_path_factory.mktemp("smolvlm")
    yield gguf_io.convert(folder, converted / "smolvlm.gguf", "f16")
    shutil.rmtree(converted, ignore_errors=True)


def drawn(word):
    image = Image.new("RGB", (512, 300), "white")
    ImageDraw.Draw(image).text((256, 150), word, "black", ImageFont.load_default(110), anchor="mm")
    return image


@pytest.fixture(scope="module")
def sign(tmp_path_factory):
    path = tmp_path_factory.mktemp("sign") / "sign.png"
    drawn(WORD).save(path)
    return path


def test_chat_reads_a_word(cli, pipe, files, sign):
    model, projector = files
    pipe(b"")
    flags = ["--image", sign, "--image-max-tokens", TILE_TOKENS, "-c", 256, "--temp", 0, "-n", 12]
    outcome = cli("chat", "-m", model, "--mmproj", projector, *flags, "-p", QUESTION, "-st")
    assert outcome.status == 0
    assert WORD in outcome.out.upper()


@pytest.fixture(scope="module")
def llm(files):
    model, projector = files
    with syclama.LLM(model, mmproj=projector, image_max_tokens=TILE_TOKENS, n_ctx=256, temperature=0) as llm:
        yield llm


def test_another_word_gets_its_own_answer_and_a_follow_up_evaluates_only_what_is_new(llm):
    for word in (WORD, "TIGER"):
        content = [{"type": "image", "image": drawn(word)}, {"type": "text", "text": QUESTION}]
        messages = [{"role": "user", "content": content}]
        reply = llm.chat(messages, max_tokens=12)
        assert word in reply.text.upper()
    n_encoded = llm._engine.executor.image_encoder.n_encoded_tiles
    messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "In which colour?"}]
    follow_up = llm.chat(messages, max_tokens=1)
    assert follow_up.usage.cached_tokens >= reply.usage.prompt_tokens + len(reply.tokens)
    assert llm._engine.executor.image_encoder.n_encoded_tiles == n_encoded


def test_tokens_and_logits_are_those_of_transformers(folder, llm, sign):
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(folder)
    content = [{"type": "image", "image": sign.read_bytes()}, {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    size = {"longest_edge": 512}
    inputs = processor(text=text, images=[Image.open(sign)], size=size, return_tensors="pt")

    request = ChatRequest(messages=messages, generation={"max_tokens": 12, "ignore_eos": True})
    (answer,) = llm._engine.input_processor.chat(request)
    sequence = answer.sequence
    rows = []
    sequence.on_token = lambda token, logits: rows.append(np.array(logits))
    llm._engine.run([sequence])
    assert list(sequence.prompt.tokens) == inputs["input_ids"][0].tolist()

    reference = transformers.Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = reference(input_ids=torch.tensor([sequence.tokens]), pixel_values=inputs["pixel_values"]).logits
    expected = logits[0, sequence.n_prompt - 1 : -1].double().log_softmax(-1)
    found = torch.tensor(np.stack(rows)).double().log_softmax(-1)
    mean_kl = (expected.exp() * (expected - found)).sum(-1).mean().item()
    print(f"mean KL: {mean_kl:.2e}")
    assert mean_kl <= 1e-3
