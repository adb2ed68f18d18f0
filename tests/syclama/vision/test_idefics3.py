"""Compares SmolVLM's tiles, markers and logits with those of `transformers`. `pytest -rP` prints the errors."""

import subprocess

import numpy as np
import pytest

import gguf_io
import syclama
from sycl_backend import Error
from syclama.runtime.batch import Input
from syclama.runtime.encoder import EncoderPlan, EncoderRunner
from syclama.runtime.prompt import EmbeddingSpan, Prompt
from syclama.vision import Tile, declare_encoder
from tests.support.devices import CPU
from tests.support.models import edited_copy, random_tokens, worst_nmse
from tests.support.vision import random_image
from tests.support.vision_smolvlm import IMAGE_PROCESSOR

TILE_TOKENS = 16
SQUARE = random_image(90, 80)
TALL = random_image(50, 170, seed=1)


def encoder_of(projector, facts=CPU):
    return declare_encoder(gguf_io.read(projector), facts)


def tiles_of(pieces):
    return [piece for piece in pieces if isinstance(piece, Tile)]


@pytest.mark.parametrize("kernels", ["", "gpu-16", "gpu-8", "gpu-no-xmx"])
@pytest.mark.exhaustive(unless={"kernels": ["", "gpu-16"]})
def test_logits_match_transformers_wherever_batches_end(vision_model, monkeypatch, kernels):
    monkeypatch.setenv("SYCLAMA_KERNELS", kernels)
    vision = vision_model("idefics3")
    model = syclama.load(vision.model)
    encoder = encoder_of(vision.projector, model.device.facts)
    runner = EncoderRunner(model.device, EncoderPlan(encoder, model.device.facts))
    for images in ([SQUARE], [TALL, SQUARE]):
        pieces = [piece for image in images for piece in (*encoder.lay_out(image), "What is it?")]
        tokens = [token for token in random_tokens(9) if 10 < token < 1000]
        spans = []
        for piece in pieces:
            if isinstance(piece, Tile):
                spans.append(EmbeddingSpan(len(tokens), runner.encode([piece])[0]))
                piece = encoder.placeholder * piece.n_tokens
            tokens += model.tokenize(piece, special=True, bos=False)
        prompt = Prompt(tokens, spans)
        expected = vision.reference_logits(tokens, [tile.pixels for tile in tiles_of(pieces)])

        for n_ubatch in (256, 23):
            executor = model.context(256, n_ubatch=n_ubatch)._executor
            logits = np.empty_like(expected)
            for start in range(0, len(tokens), n_ubatch):
                end = min(start + n_ubatch, len(tokens))
                batch = Input(tokens[start:end], range(start, end), end - start, spans=prompt.spans_between(start, end))
                executor.forward([batch], logits[start:end])
            error = worst_nmse(logits, expected)
            print(f"{len(images)} images, -ub {n_ubatch}: NMSE {error:.0e}")
            assert error <= 1e-5


@pytest.mark.parametrize("longest_edge", [64, 200, 256])
def test_tiles_and_markers_are_the_processors(vision_model, tmp_path, longest_edge):
    import transformers

    vision = vision_model("idefics3")
    changed = {"clip.vision.preproc_image_size": longest_edge}
    encoder = encoder_of(edited_copy(vision.projector, tmp_path / "mmproj.gguf", changed))
    settings = IMAGE_PROCESSOR | {"size": {"longest_edge": longest_edge}, "do_rescale": False, "do_normalize": False}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(vision.folder / "tokenizer.json"))
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(**settings), tokenizer, TILE_TOKENS
    )
    for size in [(90, 80), (50, 170), (640, 481), (7, 7), (333, 100), (900, 5), (100, 129)]:
        image = random_image(*size)
        pieces = encoder.lay_out(image)
        expected = processor.image_processor([image], return_row_col_info=True)
        pixels = np.stack([tile.pixels for tile in tiles_of(pieces)])
        assert np.array_equal(pixels.transpose(0, 3, 1, 2), expected["pixel_values"][0])
        texts = [encoder.placeholder * piece.n_tokens if isinstance(piece, Tile) else piece for piece in pieces]
        assert "".join(texts) == processor.replace_image_token(expected, 0)


@pytest.mark.parametrize(
    ("image", "max_tokens", "n_tiles"), [(SQUARE, 80, 5), (SQUARE, 79, 1), (TALL, 48, 3), (TALL, 47, 1), (TALL, 1, 1)]
)
def test_a_limit_on_tokens_leaves_fewer_tiles(vision_model, image, max_tokens, n_tiles):
    assert len(tiles_of(encoder_of(vision_model("idefics3").projector).lay_out(image, max_tokens))) == n_tiles


def test_llama_cpp_encodes_an_image_with_our_projector(vision_model, llama_cpp, tmp_path):
    vision = vision_model("idefics3")
    SQUARE.save(tmp_path / "square.png")
    files = ["-m", vision.model, "--mmproj", vision.projector, "--image", tmp_path / "square.png"]
    options = ["-n", "1", "-t", "1", "-c", "512", "-p", "Hi", "--jinja", "--no-warmup"]
    command = [llama_cpp("llama-mtmd-cli"), *files, *options]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode(errors="replace")


def test_a_key_follows_the_pixels_and_the_projector(vision_model, tmp_path):
    path = vision_model("idefics3").projector
    bias = gguf_io.read(path).tensors["v.post_ln.bias"]
    tensors = {bias.name: ("f32", bias.shape, np.zeros(bias.nbytes, np.uint8))}
    other = edited_copy(path, tmp_path / "mmproj.gguf", tensors=tensors)
    cases = [(path, SQUARE), (path, SQUARE.copy()), (path, random_image(90, 80, seed=2)), (other, SQUARE)]
    keys = [encoder_of(projector).lay_out(image)[-2].key for projector, image in cases]
    assert keys[0] == keys[1] and len(set(keys)) == 3


def test_an_older_file_with_ffn_up_and_ffn_down_swapped_gives_the_same(vision_model, tmp_path):
    path = vision_model("idefics3").projector
    swapped = {}
    for name, tensor in gguf_io.read(path).tensors.items():
        if "ffn_" in name:
            other = name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up")
            swapped[other] = (tensor.type, tensor.shape, tensor.data)
    device = syclama.load(vision_model("idefics3").model).device
    results = []
    for projector in (path, edited_copy(path, tmp_path / "mmproj.gguf", tensors=swapped)):
        encoder = encoder_of(projector, device.facts)
        results += EncoderRunner(device, EncoderPlan(encoder, device.facts)).encode([encoder.lay_out(TALL)[1]])
    assert np.array_equal(*results)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"clip.projector_type": "pixtral"}, "the projector type 'pixtral' is not supported"),
        ({"clip.has_vision_encoder": False}, "no encoder for images"),
        ({"general.architecture": "llama"}, "not a projector"),
        ({"clip.vision.image_std": [0.5, 0.0, 0.5]}, "holds a zero"),
        ({"clip.vision.image_mean": [0.5]}, "red, green and blue"),
        ({"clip.vision.block_count": 1}, "v.blk.1"),
        ({"clip.vision.image_size": 72}, "no multiple of 16"),
    ],
)
def test_a_file_that_cannot_run_is_refused(vision_model, tmp_path, metadata, message):
    with pytest.raises(Error, match=message):
        encoder_of(edited_copy(vision_model("idefics3").projector, tmp_path / "mmproj.gguf", metadata))
