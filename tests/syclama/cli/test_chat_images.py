"""`syclama chat --image` and `/image`."""

import pytest

import syclama
from tests.support.vision import random_image

FLAGS = ["-ctk", "f32", "-ctv", "f32", "-c", 1024, "-ub", 64, "--temp", 0, "--ignore-eos", "-n", 6]


@pytest.fixture
def chat(cli, pipe, vision_model):
    files = vision_model("idefics3")

    def run(lines, *flags):
        pipe("\n".join(lines).encode())
        return cli("chat", "-m", files.model, "--mmproj", files.projector, *FLAGS, *flags)

    return run


@pytest.fixture
def pictures(tmp_path):
    paths = [tmp_path / "a cat.png", tmp_path / "it's, a dog.png"]
    for seed, path in enumerate(paths):
        random_image(90, 40, seed).save(path)
    return paths


def test_images_come_before_the_first_message_in_their_order(chat, pictures, vision_model):
    files = vision_model("idefics3")
    options = {"type_k": "f32", "type_v": "f32", "n_ctx": 1024, "n_ubatch": 64, "temperature": 0, "ignore_eos": True}
    parts = [*({"type": "image", "image": path} for path in pictures), {"type": "text", "text": "Hi"}]
    with syclama.LLM(files.model, mmproj=files.projector, **options) as llm:
        expected = llm.chat([{"role": "user", "content": parts}], max_tokens=6).text + "\n"
    cat, dog = pictures
    repeated = chat([], "--image", cat, "--image", dog, "-p", "Hi", "-st")
    assert repeated[:2] == (0, expected)
    assert "encoding images" in repeated.err
    assert chat(["Hi"], "--image", f'{cat},"{dog}"')[:2] == (0, expected)
    assert chat([f"/image '{cat}' \"{dog}\"", "Hi"])[:2] == (0, expected)
    assert chat(["Hi"], "--image", dog, "--image", cat).out != expected


def test_a_path_may_be_typed_or_dropped_and_a_bad_one_does_not_end_the_chat(chat, pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    cat = pictures[0]
    (broken := tmp_path / "broken.png").write_bytes(cat.read_bytes()[:100])
    names = [cat, f"'{cat}' ", f'"{cat}"', str(cat).replace(" ", "\\ "), "~/a cat.png", cat.as_uri()]
    lines = [line for name in names for line in (f"/image {name}", "Hi", "/clear")]
    lines += [f"/image {cat}", "/image", f"/image {broken}", "/image absent.png", "Hi", "/regen"]
    outcome = chat(lines)
    assert outcome.out == (len(names) + 2) * chat(["Hi"], "--image", cat).out
    errors = [line for line in outcome.err.splitlines() if line.startswith("error:")]
    assert len(errors) == 3 and "broken.png: the image is damaged" in errors[1]


def test_a_bad_image_or_no_projector_is_one_line(chat, cli, pictures, tiny, tmp_path):
    (text := tmp_path / "text.png").write_text("Hello")
    for name, reason in ((tmp_path / "absent.png", "No such file"), (text, "is not a PNG")):
        status, out, err = chat([], "--image", name, "-p", "Hi", "-st")
        assert (status, out) == (1, "")
        assert err.splitlines()[-1].startswith(f"error: {name}: ") and reason in err
    (template := tmp_path / "template.jinja").write_text("{{ messages[0].content }}")
    blind = cli("chat", "-m", tiny.path, "--chat-template-file", template, "--image", pictures[0], "-p", "Hi")
    assert blind.status == 1 and "no projector is loaded" in blind.err.splitlines()[-1]
