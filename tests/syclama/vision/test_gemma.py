"""Compares Gemma's three kinds of projector, and what the models do with images, with `transformers`.

`pytest -rP` prints the errors.
"""

import json
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import gguf_io
import syclama
from gguf_io.writer import LazyTensor
from syclama.llm.request import ChatRequest
from syclama.runtime.batch import Input
from syclama.runtime.encoder import EncoderPlan, EncoderRunner
from syclama.runtime.prompt import EmbeddingSpan, Prompt
from syclama.runtime.two_way import TwoWaySpans
from syclama.vision import declare_encoder
from tests.support.devices import CPU
from tests.support.families import WINDOW
from tests.support.models import random_tokens, worst_nmse
from tests.support.vision import random_image
from tests.support.vision_gemma import PATCH_SIZE

NAMES = ["gemma3", "gemma4v-causal", "gemma4v", "gemma4uv"]
MAX_TOKENS = 36
WIDE = random_image(170, 90)  # For Gemma 4, this becomes 4 x 8 tokens.
TALL = random_image(60, 170, seed=1)  # This becomes 10 x 3.


def encoder_of(projector, facts=CPU):
    return declare_encoder(gguf_io.read(projector), facts)


def prompt_with(vision, model, images):
    """Return a prompt in which text surrounds each image, and `transformers`' logits for it."""
    encoder = encoder_of(vision.projector, model.device.facts)
    runner = EncoderRunner(model.device, EncoderPlan(encoder, model.device.facts, MAX_TOKENS))
    text = [token for token in random_tokens(40) if 10 < token < 1000]
    tokens = text[:5]
    spans = []
    pixels = []
    for image in images:
        before, tile, after = encoder.lay_out(image, MAX_TOKENS)
        assert tile.n_tokens > WINDOW
        tokens += model.tokenize(before, special=True, bos=False)
        spans.append(EmbeddingSpan(len(tokens), runner.encode([tile])[0], encoder.is_two_way))
        pixels.append(tile.pixels)
        tokens += model.tokenize(encoder.placeholder * tile.n_tokens + after, special=True, bos=False) + text[5:12]
    return Prompt(tokens, spans), vision.reference_logits(tokens, pixels)


def error_in_batches(model, prompt, expected, n_ubatch, n_logits):
    """Evaluate up to `n_ubatch` rows at a time, with logits for the last `n_logits` of each. Return the worst NMSE."""
    two_way = TwoWaySpans(prompt.spans)
    executor = model.context(256, "f32", "f32", n_ubatch=max(n_ubatch, two_way.longest))._executor
    errors = []
    start = 0
    while start < len(prompt):
        end = two_way.batch_end(start, min(start + max(n_ubatch, two_way.length_at(start)), len(prompt)))
        logits = np.empty((min(n_logits, end - start), model.n_vocab), np.float32)
        spans = prompt.spans_between(start, end)
        executor.forward([Input(prompt.tokens[start:end], range(start, end), len(logits), spans=spans)], logits)
        errors.append(worst_nmse(logits, expected[end - len(logits) : end]))
        start = end
    return max(errors)


@pytest.mark.parametrize("kernels", ["", "gpu-no-xmx", "gpu-16", "gpu-8"])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.exhaustive(unless={"kernels": [""]})
def test_logits_match_transformers_wherever_batches_end(vision_model, monkeypatch, name, kernels):
    monkeypatch.setenv("SYCLAMA_KERNELS", kernels)
    vision = vision_model(name)
    model = syclama.load(vision.model)
    for images in ([WIDE], [TALL, WIDE]):
        prompt, expected = prompt_with(vision, model, images)
        errors = [error_in_batches(model, prompt, expected, *sizes) for sizes in ((128, 128), (7, 3))]
        print(f"{name}, {len(images)} images: NMSE", *(f"{error:.0e}" for error in errors))
        assert max(errors) <= 1e-5


@pytest.mark.parametrize("name", NAMES)
def test_a_chat_matches_transformers_with_a_batch_smaller_than_an_image(vision_model, name):
    vision = vision_model(name)
    options = {"type_k": "f32", "type_v": "f32", "n_ctx": 256, "n_ubatch": 16, "max_tokens": 4, "temperature": 0}
    content = [{"type": "image", "image": TALL}, {"type": "text", "text": "and"}, {"type": "image", "image": WIDE}]
    with syclama.LLM(vision.model, mmproj=vision.projector, image_max_tokens=MAX_TOKENS, **options) as llm:
        engine = llm._engine
        (answer,) = engine.input_processor.chat(ChatRequest(messages=[{"role": "user", "content": content}]))
        sequence = answer.sequence
        rows = []
        sequence.on_token = lambda token, logits: rows.append(np.array(logits))
        engine.add([sequence])
        while engine.is_busy:
            engine.step()
    tiles = [span.load_tile().pixels for span in sequence.prompt.spans]
    expected = vision.reference_logits(sequence.tokens, tiles)[sequence.n_prompt - 1 :][: len(rows)]
    assert len(tiles) == 2
    assert worst_nmse(np.stack(rows), expected) <= 1e-5


@pytest.mark.parametrize("name", ["gemma3", "gemma4v-causal", "gemma4v"])
def test_llama_cpp_encodes_an_image_with_our_projector(vision_model, llama_cpp, tmp_path, name):
    """The build that CI has is older than `gemma4uv`."""
    vision = vision_model(name)
    WIDE.save(tmp_path / "wide.png")
    files = ["-m", vision.model, "--mmproj", vision.projector, "--image", tmp_path / "wide.png"]
    limits = ["-n", "1", "-t", "1", "-c", "512", "--image-min-tokens", "8", "--image-max-tokens", str(MAX_TOKENS)]
    command = [llama_cpp("llama-mtmd-cli"), *files, *limits, "-p", "Hi", "--jinja", "--no-warmup"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode(errors="replace")


@pytest.mark.parametrize("name", ["gemma3", "gemma4v-causal", "gemma4v"])
def test_the_models_show_the_wrong_kind_of_attention(vision_model, name):
    vision = vision_model(name)
    model = syclama.load(vision.model)
    prompt, expected = prompt_with(vision, model, [WIDE])
    (span,) = prompt.spans
    assert span.is_two_way == (name != "gemma4v-causal")
    wrong = Prompt(prompt.tokens, [span._replace(is_two_way=not span.is_two_way)])
    assert error_in_batches(model, wrong, expected, 128, 128) > 1e-3


def test_pooled_values_pass_the_range_of_fp16(vision_model):
    """The comparison of logits shows that this does no harm only if the model has such values."""
    vision = vision_model("gemma4v")
    pooled = []
    hook = vision.reference.model.vision_tower.pooler.register_forward_hook(lambda *call: pooled.append(call[-1][0]))
    _, tile, _ = encoder_of(vision.projector).lay_out(WIDE, MAX_TOKENS)
    vision.reference_logits([0] * tile.n_tokens, [tile.pixels])
    hook.remove()
    assert pooled[0].abs().max() > np.finfo(np.float16).max


@pytest.mark.parametrize("name", ["gemma4v", "gemma4uv"])
@pytest.mark.parametrize(
    ("size", "max_tokens"),
    [((1920, 1080), None), ((48, 48), 70), ((333, 700), 1120), ((1, 1), 140), ((9, 900), 70), ((4000, 3), None)],
)
def test_gemma_4_resizes_as_transformers_does(vision_model, name, size, max_tokens):
    from transformers.models.gemma4 import image_processing_pil_gemma4 as reference

    image = random_image(*size)
    _, tile, _ = encoder_of(vision_model(name).projector).lay_out(image, max_tokens)
    processor = reference.Gemma4ImageProcessorPil(patch_size=PATCH_SIZE, max_soft_tokens=max_tokens or 280)
    expected = processor([image], do_rescale=False)
    patches = reference.convert_image_to_patches(tile.pixels.transpose(2, 0, 1), PATCH_SIZE)
    assert tile.n_tokens == expected["num_soft_tokens_per_image"][0]
    assert np.array_equal(patches, expected["pixel_values"][0][: len(patches)])


def test_gemma_3_resizes_as_transformers_does(vision_model):
    from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

    _, tile, _ = encoder_of(vision_model("gemma3").projector).lay_out(WIDE)
    processor = Gemma3ImageProcessorPil(size={"height": 96, "width": 96}, do_rescale=False, do_normalize=False)
    assert np.array_equal(tile.pixels.transpose(2, 0, 1), processor([WIDE])["pixel_values"][0])


@pytest.mark.parametrize("max_tokens", [1, 3, 50, 10**6])
def test_any_shape_stays_within_the_limit(vision_model, max_tokens):
    encoder = encoder_of(vision_model("gemma4v").projector)
    for size in [(1, 1), (60000, 1), (2, 9000), (33, 47), (49, 49)]:
        _, tile, _ = encoder.lay_out(Image.new("RGB", size), max_tokens)
        assert 1 <= tile.n_tokens <= encoder.max_tile_tokens(max_tokens) <= min(max_tokens, 1120)


def rewritten(projector, path, arrays, without_key=None):
    """Copy a projector, with `arrays` as further tensors or in place of those of the same names."""
    file = gguf_io.read(projector)
    tensors = {name: LazyTensor(name, each.type, each.shape, each.read) for name, each in file.tensors.items()}
    for name, values in arrays.items():
        tensors[name] = LazyTensor(name, "f32", np.shape(values), np.array(values, np.float32).copy)
    gguf_io.write(path, {key: value for key, value in file.metadata.items() if key != without_key}, tensors.values())
    return path


@pytest.mark.parametrize(("width", "is_two_way"), [(1536, False), (2560, False), (2816, True), (5376, True)])
def test_llama_cpps_files_are_causal_by_their_width(vision_model, tmp_path, width, is_two_way):
    arrays = {"mm.input_projection.weight": np.zeros((width, 128))}
    projector = vision_model("gemma4v-causal").projector
    path = rewritten(projector, tmp_path / "mmproj.gguf", arrays, without_key="clip.vision.two_way_attention")
    assert encoder_of(path).is_two_way == is_two_way


def test_an_audio_encoder_takes_no_memory(vision_model, tmp_path):
    projector = vision_model("gemma4v-causal").projector
    audio = dict.fromkeys(["a.blk.0.attn_q.weight", "mm.a.input_projection.weight"], np.zeros((256, 256)))
    with_audio = rewritten(projector, tmp_path / "mmproj.gguf", audio)
    assert encoder_of(with_audio).weights.nbytes == encoder_of(projector).weights.nbytes


@pytest.mark.parametrize("bound", [np.nan, 9.0])
def test_damaged_bounds_are_refused(vision_model, tmp_path, bound):
    arrays = {"v.blk.1.ffn_up.input_min": [bound]}
    path = rewritten(vision_model("gemma4v-causal").projector, tmp_path / "mmproj.gguf", arrays)
    with pytest.raises(syclama.Error, match=r"v\.blk\.1\.ffn_up\.input_min is .* may be damaged"):
        encoder_of(path)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"head_dim": 32}, "as wide as its hidden_size"),
        ({"num_key_value_heads": 1}, "as many key-value heads"),
        ({"hidden_activation": "silu"}, "hidden_activation is silu"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "rope_theta is 10000"),
    ],
)
def test_an_encoder_that_the_file_cannot_express_is_not_converted(vision_model, tmp_path, caplog, changes, reason):
    folder = shutil.copytree(vision_model("gemma4v").folder, tmp_path / "checkpoint")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    assert gguf_io.convert(folder, tmp_path / "model.gguf", "f32") == [tmp_path / "model.gguf"]
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("name", "renamed"),
    [
        ("gemma3", {"vision_tower.": "vision_tower.vision_model."}),
        ("gemma4uv", {"embed_vision.": "embed_vision.multimodal_embedder.", "vision_embedder.": "embed_vision."}),
    ],
)
def test_the_names_of_other_versions_of_transformers_convert_alike(vision_model, tmp_path, name, renamed):
    vision = vision_model(name)
    folder = shutil.copytree(vision.folder, tmp_path / "checkpoint")
    tensors = load_file(vision.folder / "model.safetensors")
    for old, new in renamed.items():
        assert any(old in key for key in tensors)
        tensors = {key.replace(old, new): values for key, values in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    _, projector = gguf_io.convert(folder, tmp_path / "model.gguf", "f32")
    assert projector.read_bytes() == vision.projector.read_bytes()
