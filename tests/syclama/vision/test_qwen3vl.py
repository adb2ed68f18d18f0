"""Compares Qwen's image encoder, M-RoPE and deepstack with `transformers`. `pytest -rP` prints the errors."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from PIL import Image

import gguf_io
import syclama
from syclama.model import open_model
from syclama.options import PlacementOptions
from syclama.placement import Placement
from syclama.runtime import pipeline
from syclama.runtime.batch import Input
from syclama.runtime.encoder import EncoderPlan, EncoderRunner
from syclama.runtime.prompt import EmbeddingSpan, Prompt, mrope_positions
from syclama.runtime.settings import ContextSettings
from syclama.vision import declare_encoder
from tests.support.drafting import EXACT, counters, with_fixed_drafts
from tests.support.llama_cpp import llama_cpp_logits
from tests.support.models import PROSE, random_tokens, worst_nmse
from tests.support.vision import random_image
from tests.support.vision_qwen3vl import IMAGE_PROCESSOR, TOKEN_SIZE, image_processor

WIDE = random_image(170, 90)  # This becomes 3 x 5 tokens.
TALL = random_image(60, 130, seed=1)  # This becomes 4 x 2.
MAX_TOKENS = 16


def executor_for(vision, n_ubatch, n_slots=1, **placement):
    model = open_model(vision.model, Placement.from_options(PlacementOptions(**placement)))
    settings = ContextSettings.parse(n_ctx=256, type_k="f32", type_v="f32", n_ubatch=n_ubatch, n_slots=n_slots)
    return model.new_executor(model.plan_memory(settings))


def encoder_on(device, vision):
    return declare_encoder(gguf_io.read(vision.projector), device.facts)


@pytest.fixture
def encoder(vision_model):
    vision = vision_model("qwen3vl")
    return encoder_on(syclama.load(vision.model).device, vision)


def prompt_with(vision, device, images):
    """Return a prompt in which text surrounds each image, and `transformers`' logits for it."""
    encoder = encoder_on(device, vision)
    runner = EncoderRunner(device, EncoderPlan(encoder, device.facts, MAX_TOKENS))
    config = vision.reference.config
    text = [token for token in random_tokens(40) if token < config.vision_start_token_id]
    tokens = text[:5]
    spans = []
    pixels = []
    for image in images:
        _, tile, _ = encoder.lay_out(image, MAX_TOKENS)
        spans.append(EmbeddingSpan(len(tokens) + 1, runner.encode([tile])[0], grid=tile.grid))
        pixels.append(tile.pixels)
        tokens += [config.vision_start_token_id, *[config.image_token_id] * tile.n_tokens, config.vision_end_token_id]
        tokens += text[5:12]
    positions = mrope_positions(len(tokens), [(span.start, span.grid) for span in spans])
    return Prompt(tokens, spans, positions), vision.reference_logits(tokens, pixels)


def input_of(prompt, start, end, n_logits, seq_id=0):
    spans = prompt.spans_between(start, end)
    return Input(prompt.tokens[start:end], prompt.positions(start, end), n_logits, seq_id, spans=spans)


def logits_of(executor, batch):
    logits = np.empty((sum(each.n_logits for each in batch), executor.memory_plan.network.n_vocab), np.float32)
    executor.forward(batch, logits)
    return logits


def error_in_batches(executor, prompt, expected, n_rows, n_logits):
    """Evaluate `n_rows` at a time, with logits for the last `n_logits` of each batch. Return the worst NMSE."""
    executor.cache.truncate(0, 0)
    errors = []
    for start in range(0, len(prompt), n_rows):
        end = min(start + n_rows, len(prompt))
        count = min(n_logits, end - start)
        logits = logits_of(executor, [input_of(prompt, start, end, count)])
        errors.append(worst_nmse(logits, expected[end - count : end]))
    return max(errors)


@pytest.mark.parametrize("kernels", ["", "gpu-16"])
@pytest.mark.parametrize("name", ["qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen4", "qwen4moe", "qwen4exp"])
def test_logits_match_transformers_wherever_batches_end(vision_model, monkeypatch, pytestconfig, name, kernels):
    if (kernels or name.endswith(("moe", "4"))) and not pytestconfig.getoption("exhaustive"):
        pytest.skip("it needs --exhaustive; each model and kernel family has programs of its own to compile")
    monkeypatch.setenv("SYCLAMA_KERNELS", kernels)
    vision = vision_model(name)
    executor = executor_for(vision, n_ubatch=64)
    for images in ([WIDE], [TALL, WIDE]):
        prompt, expected = prompt_with(vision, executor.device, images)
        batches = ((64, 64), (7, 3), (1, 1))
        errors = [error_in_batches(executor, prompt, expected, *sizes) for sizes in batches]
        print(f"{name}, {len(images)} images: NMSE", *(f"{error:.0e}" for error in errors))
        assert max(errors) <= 1e-5


def test_the_model_shows_a_wrong_grid_or_missing_features(vision_model):
    vision = vision_model("qwen3vl")
    executor = executor_for(vision, n_ubatch=64)
    prompt, expected = prompt_with(vision, executor.device, [WIDE])
    (span,) = prompt.spans
    without_last_features = span.embeddings.copy()
    without_last_features[:, -executor.memory_plan.network.n_embd :] = 0
    for wrong in (span._replace(grid=(5, 3)), span._replace(offset=1), span._replace(embeddings=without_last_features)):
        changed = Prompt(prompt.tokens, [wrong], prompt.positions(0, len(prompt)))
        assert error_in_batches(executor, changed, expected, 64, 64) > 1e-3


def test_sequences_of_one_batch_keep_their_own_images(vision_model):
    vision = vision_model("qwen3vl")
    executor = executor_for(vision, n_ubatch=64, n_slots=2)
    wide, wide_logits = prompt_with(vision, executor.device, [WIDE])
    tall, tall_logits = prompt_with(vision, executor.device, [TALL])
    logits_of(executor, [input_of(wide, 0, 13, 1, "wide"), input_of(tall, 0, 9, 1, "tall")])
    logits = logits_of(executor, [input_of(tall, 9, 20, 9, "tall"), input_of(wide, 13, 25, 8, "wide")])
    assert worst_nmse(logits, np.concatenate([tall_logits[11:20], wide_logits[17:25]])) <= 1e-5


@pytest.mark.parametrize(
    "placement",
    [{"tensor_split": "1,3"}, {"n_gpu_layers": 2}, {"n_gpu_layers": 2, "op_offload_min_batch": 9}],
    ids=["two cards", "offloaded", "streamed"],
)
def test_each_device_applies_the_image_to_its_own_layers(vision_model, monkeypatch, placement):
    monkeypatch.setattr(pipeline, "PART_ROWS", 8)
    vision = vision_model("qwen3vl")
    executor = executor_for(vision, n_ubatch=64, device="cpu,cpu", **placement)
    prompt, expected = prompt_with(vision, executor.device, [TALL, WIDE])
    assert len(executor.runners) == (3 if "n_gpu_layers" in placement else 2)
    assert error_in_batches(executor, prompt, expected, 32, 20) <= 1e-5
    assert bool(executor.n_streamed_batches) == ("op_offload_min_batch" in placement)


def assert_chats_as_transformers(llm, vision):
    """Ask about one image and then about another. Each reply must have `transformers`' likeliest tokens."""
    tokenizer = tokenizers.Tokenizer.from_file(str(vision.folder / "tokenizer.json"))
    encoder = encoder_on(llm.model.device, vision)
    messages = []
    pixels = []
    text = ""
    n_reusable = 0
    for image in (WIDE, TALL):
        _, tile, _ = encoder.lay_out(image, MAX_TOKENS)
        pixels.append(tile.pixels)
        text += f"<|im_start|>user\n<|vision_start|>{'<|image_pad|>' * tile.n_tokens}<|vision_end|>Why?<|im_end|>\n"
        text += "<|im_start|>assistant\n"
        prompt = tokenizer.encode(text).ids
        messages += [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "Why?"}]}]
        reply = llm.chat(messages, max_tokens=8)
        assert reply.usage.prompt_tokens == len(prompt) and reply.usage.cached_tokens >= n_reusable
        expected = vision.reference_logits(prompt + reply.tokens[:-1], pixels)[len(prompt) - 1 :]
        assert reply.tokens == expected.argmax(axis=1).tolist()
        n_reusable = prompt.index(vision.reference.config.vision_end_token_id)
        messages += [{"role": "assistant", "content": "So."}]
        text += "So.<|im_end|>\n"


def test_a_chat_goes_on_from_a_cached_image(vision_model):
    vision = vision_model("qwen3vl")
    with syclama.LLM(vision.model, mmproj=vision.projector, image_max_tokens=MAX_TOKENS, n_ubatch=7, **EXACT) as llm:
        assert_chats_as_transformers(llm, vision)


def test_a_draft_head_does_not_change_the_answer(vision_model, tmp_path):
    vision = vision_model("qwen35")
    checkpoint = shutil.copytree(vision.folder, tmp_path / "checkpoint")
    tensors = safetensors.numpy.load_file(checkpoint / "model.safetensors")
    layer = "model.language_model.layers.1."  # The head is a copy of this layer, which has full attention.
    head = {name.replace(layer, "mtp.layers.0."): each.copy() for name, each in tensors.items() if layer in name}
    head["mtp.fc.weight"] = np.eye(256, 512, dtype=np.float32)
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        head[f"mtp.{norm}.weight"] = np.zeros(256, np.float32)
    safetensors.numpy.save_file(tensors | head, checkpoint / "model.safetensors")
    model, projector = gguf_io.convert(checkpoint, tmp_path / "model.gguf", "f32")
    with syclama.LLM(model, mmproj=projector, image_max_tokens=MAX_TOKENS, draft_max=2, **EXACT) as llm:
        assert_chats_as_transformers(with_fixed_drafts(llm), vision)
        assert counters(llm)["drafted_tokens"] > 0


@pytest.mark.parametrize("name", ["qwen3vl", "qwen3vlmoe"])
def test_text_matches_transformers_and_llama_cpp(vision_model, llama_cpp, name):
    vision = vision_model(name)
    text = PROSE.read_text(encoding="utf-8")[:200]
    tokens, theirs = llama_cpp_logits(llama_cpp, vision.model, text, "-c", "256", "-fa", "off")
    ours = syclama.load(vision.model).context(256, "f32", "f32").eval(tokens)
    assert worst_nmse(ours, vision.reference_logits(tokens, [])[-1]) <= 1e-5
    assert worst_nmse(ours, theirs) <= 1e-3


@pytest.mark.parametrize(
    ("size", "max_tokens"),
    [((1920, 1080), None), ((2560, 1440), None), ((176, 80), None), ((700, 333), 30), ((1, 1), None), ((9, 900), 64)],
)
def test_images_are_resized_as_transformers_resizes_them(encoder, size, max_tokens):
    image = random_image(*size)
    before, tile, after = encoder.lay_out(image, max_tokens)
    assert before + encoder.placeholder + after == encoder.template_marker
    limits = IMAGE_PROCESSOR["size"] | {"longest_edge": (max_tokens or 2048) * TOKEN_SIZE**2}
    expected = image_processor(size=limits)([image])
    ours = image_processor()([tile.pixels], do_resize=False, input_data_format="channels_last")
    assert expected["image_grid_thw"].tolist() == [[1, 2 * tile.grid[0], 2 * tile.grid[1]]]
    assert np.array_equal(ours["pixel_values"], expected["pixel_values"])


@pytest.mark.parametrize("max_tokens", [1, 3, 50])
@pytest.mark.parametrize("size", [(1, 1), (60000, 1), (2, 9000), (40, 20000), (33, 47)])
def test_any_shape_stays_within_the_limit(encoder, size, max_tokens):
    """`transformers` refuses the thin ones among these, or gives them more tokens than its limit."""
    _, tile, _ = encoder.lay_out(Image.new("RGB", size), max_tokens)
    assert 1 <= tile.n_tokens <= max_tokens
