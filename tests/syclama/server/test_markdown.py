"""Tests the Markdown that the server renders for the chat page."""

import pytest

from syclama.server import markdown
from syclama.server.errors import HttpError


def html_of(text):
    return "".join(block.html for block in markdown.render(text)).strip()


@pytest.mark.parametrize(
    "text",
    [
        "def f(*args, **kwargs) calls g(*args, **kwargs)",
        "*.py and *.js, src/*.py and lib/*.js, src/**/*.c and lib/**/*.h",
        "2*3*4, a*b + c*d, x**2 + y**2 and a * b * c",
        "__init__ and snake_case_name are in setup.py",
        "[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) [c](data:text/html,x) [d](/v1/models) [e](//a.example)",
    ],
)
def test_prose_stays_as_it_is(text):
    assert html_of(text) == f"<p>{text}</p>"


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("(*one*), **two**s and _three_.", "(<em>one</em>), <strong>two</strong>s and <em>three</em>."),
        ("<img src=x onerror=alert(1)>", "&lt;img src=x onerror=alert(1)&gt;"),
        ("![cat](https://a.example/cat.png)", '!<a href="https://a.example/cat.png">cat</a>'),
        ("| a |\r\n|--:|\r\n| `b || c` |", '<td class="right"><code>b || c</code></td>'),
        ("```md\n```sh\nls\n```\nend\n```\nafter", "```sh\nls\n```\nend\n</code></pre>\n<p>after</p>"),
        ("```md\n```sh\nls\n```\nunfinished", "```sh\nls\n```\nunfinished</code></pre>"),
    ],
)
def test_what_is_rendered(text, html):
    assert html in html_of(text)


def test_blocks_name_their_first_lines():
    assert [block.line for block in markdown.render("a\r\nb\r\n\r\n- c\n\n- d\n# e")] == [0, 3, 6]


def test_rendering_ends_at_its_deadline(monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(markdown, "thread_time", lambda: next(ticks) / 100)
    with pytest.raises(HttpError, match="takes more than"):
        markdown.render("[" * 10_000)
    assert next(ticks) < 110
