"""Where images stand in a rendered prompt, for templates that know image parts and for those that do not."""

import pytest

import gguf_io
from syclama.chat import ChatTemplate
from syclama.chat.jinja import compile_template
from syclama.chat.template import ChatTemplateError
from syclama.llm.messages import plain_messages
from syclama.tokenizer import Tokenizer
from tests.support.templates import TEMPLATES

MARKER = "<image>"
IMAGE = {"type": "image"}
_FRAME = "{% for m in messages %}<s>{{ m.role }}CONTENT</s>{% endfor %}<s>assistant"
_PARTS = "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}TEXT{% endif %}{% endfor %}"  # noqa: E501


def _template(image, text, takes_strings=True, start=": "):
    parts = _PARTS.replace("IMAGE", image).replace("TEXT", text)
    if takes_strings:
        parts = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    return _FRAME.replace("CONTENT", start + parts)


# Each has a habit of some published template.
WITH_IMAGES = {
    "only lists": _template(MARKER, "{{ part.text }}", False, "{{ ':' if m.content[0].type == 'image' else ': ' }}"),
    "trims each text": _template(MARKER, "{{ part.text | trim }}"),
    "sets images apart": _template("{{ '\\n\\n<image>\\n\\n' }}", "{{ part.text | trim }}"),
    "labels images": _template("Picture: <image>", "{{ part.text }}"),
}


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture
def render(tiny):
    """Return the prompt of messages as a text, with each image's number in square brackets."""
    file = gguf_io.read(tiny.path)

    def rendered(source, messages, tools=None):
        prompt = ChatTemplate(file, Tokenizer(file), source, MARKER).render(plain_messages(messages), tools)
        pieces = [piece if isinstance(piece, str) else f"[{piece}]" for piece in prompt.pieces()]
        return "".join(pieces).replace(prompt.guard, "")

    return rendered


@pytest.mark.parametrize("name", WITH_IMAGES)
def test_a_template_that_knows_images_renders_as_it_does_by_itself(render, name):
    messages = [
        {"role": "user", "content": [IMAGE, text(" One "), IMAGE, IMAGE]},
        {"role": "assistant", "content": [text("Two")]},
        {"role": "user", "content": [text("Three\n"), IMAGE, text("Four")]},
    ]
    expected = compile_template(WITH_IMAGES[name]).render(messages=messages).replace(MARKER, "[{}]").format(*range(4))
    assert render(WITH_IMAGES[name], messages) == expected


@pytest.mark.parametrize("source", [*TEMPLATES.values(), *WITH_IMAGES.values()], ids=[*TEMPLATES, *WITH_IMAGES])
def test_images_keep_their_place_in_any_template_and_in_a_tools_result(render, source):
    call = {"id": "call00001", "function": {"name": "look", "arguments": {}}}
    messages = [
        {"role": "user", "content": [text("One"), IMAGE, text("Two")]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00001", "content": [text("Three"), IMAGE, text("Four")]},
    ]
    prompt = "".join(render(source, messages).replace("Picture:", "").split())
    assert "One[0]Two" in prompt and "Three[1]Four" in prompt


@pytest.mark.parametrize("source", [TEMPLATES["generic"], WITH_IMAGES["trims each text"]], ids=["plain", "parts"])
def test_no_text_becomes_an_image(render, source):
    typed = f"{MARKER}\ufdd00\ufdd0\ufdd10\ufdd1{MARKER}"
    assert f"{typed}[0]{typed}" in render(source, [{"role": "user", "content": [text(typed), IMAGE, text(typed)]}])


def test_a_template_that_drops_an_image_is_refused(render):
    messages = [
        {"role": "user", "content": [IMAGE]},
        {"role": "assistant", "content": "One"},
        {"role": "user", "content": "Two"},
    ]
    with pytest.raises(ChatTemplateError, match="leaves out a message that has an image"):
        render("{{ messages[-1].content }}", messages)
