"""Tests the chat page in Chromium, on scripted answers. test_protocols.py and test_images.py run it on real servers."""

import json
import random
from threading import Event

import pytest
from playwright.sync_api import expect

from syclama.server.errors import HttpError
from syclama.server.markdown import MAX_CHARACTERS
from tests.support.browser import BREAK, chromium, scripted_server

DOCUMENT = "\n".join(f"Line {number} of a long document" for number in range(70))
IMAGE = {"name": "a.svg", "mimeType": "image/svg+xml", "buffer": b'<svg xmlns="http://www.w3.org/2000/svg"/>'}
SAMPLE = """def f(*args, **kwargs), *.py and *.js, ***both***
<img src=x onerror=alert(1)> ![cat](https://a.example/cat.png) [bad](javascript:alert(1))

````text
```
inner
```
````

    indented *code*

1. Run it:
   ```sh
   ls *
   ```

| Expression | Meaning |
|---|--:|
| a \\| b | `c | d` |

[a [1]](https://a.example/a_(b)), https://a.example/bare_x_y. And [later][2].

[2]: https://a.example/later
"""


@pytest.fixture(scope="module")
def shared(program):
    with scripted_server() as server, chromium(program("chromium")) as browser:
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
        yield server, context, context.new_page()


@pytest.fixture
def server(shared):
    shared[0].reset()
    return shared[0]


@pytest.fixture
def page(shared, server):
    """This is the page with empty storage. No script may fail, and nothing may be loaded from elsewhere."""
    _, context, page = shared
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "request": lambda request: request.url.startswith(server.address) or faults.append(request.url),
        "console": lambda message: "Content Security Policy" in message.text and faults.append(message.text),
    }
    for name, listener in listeners.items():
        page.on(name, listener)
    page.set_viewport_size({"width": 1100, "height": 700})
    page.goto(server.address)
    expect(page.get_by_label("Model")).to_be_visible()
    yield page
    for name, listener in listeners.items():
        page.remove_listener(name, listener)
    for other in context.pages[1:]:
        other.close()
    page.unroute_all()
    page.goto("about:blank")
    everything = {"origin": server.address.rstrip("/"), "storageTypes": "indexeddb,local_storage"}
    context.new_cdp_session(page).send("Storage.clearDataForOrigin", everything)
    assert not faults


def box(page):
    return page.get_by_label("Message", exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send(page, text):
    box(page).fill(text)
    box(page).press("Enter")


def ask(page, text):
    send(page, text)
    expect(page.locator("#stop")).to_be_hidden()


def sent(server):
    return [message["content"] for message in server.requests[-1]["messages"]]


def wait_until_stored(page):
    """A read waits for the writes before it."""
    page.evaluate("import('./database.js').then((database) => database.readSummaries())")


def clipboard(page):
    return page.evaluate("Clipboard.prototype.readText.call(window.realClipboard ?? navigator.clipboard)")


def test_a_wrong_key_a_quoted_one_and_a_reload(page, server):
    server.keys = ("clé",)
    page.reload()
    expect(page.locator("#connection")).to_have_text("This server needs an API key.")
    for key, outcome in (("wrong €", "The server refused this API key"), (" “clé”\u200b", "")):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.locator("#connection")).to_contain_text(outcome)
    expect(page.get_by_label("API key")).to_be_hidden()
    page.get_by_label("System message").fill("Be brief")
    page.locator("#picker").set_input_files(IMAGE)
    expect(page.locator("#images img")).to_have_count(1)
    ask(page, "First")
    page.locator("#picker").set_input_files(IMAGE)
    expect(page.locator("#images img")).to_have_count(1)
    server.replies.append(["Half an answer", Event()])
    page.get_by_role("button", name="Answer again").click()
    expect(page.locator(".text")).to_have_text("Half an answer")
    box(page).fill("A draft")

    page.reload()
    expect(box(page)).to_have_value("A draft")
    expect(page.get_by_label("System message")).to_have_value("Be brief")
    expect(page.locator(".bubble img, #images img")).to_have_count(2)
    ask(page, "Second")
    system, first, answer, _ = sent(server)
    assert (system, first[1]["text"], answer) == ("Be brief", "First", "Half an answer")
    expect(page.locator(".text").last).to_have_text("Answer 3")


def test_markdown_keeps_every_character(page, server):
    server.replies.append([SAMPLE])
    ask(page, "Write")
    text = page.locator(".text")
    expect(text.locator("a")).to_have_text(["cat", "a [1]", "https://a.example/bare_x_y", "later"])
    assert text.locator("p").first.inner_text().startswith("def f(*args, **kwargs), *.py and *.js, both\n<img src=x")
    assert text.locator("em strong").all_inner_texts() == ["both"]
    assert text.locator("pre").all_text_contents() == ["```\ninner\n```\n", "indented *code*\n", "ls *\n"]
    assert text.locator("li pre").count() == 1
    assert text.locator("td").all_inner_texts() == ["a | b", "c | d"]
    assert text.locator("a").nth(1).get_attribute("href") == "https://a.example/a_(b)"
    assert not text.locator("img").count()


# This gives a text to the page's renderer in pieces, without its pauses, and returns the HTML before its last pass.
_STREAM = """async ([text, step]) => {
  const { RenderedText } = await import("./rendered_text.js");
  const { setTimeout } = window;
  const rendered = new RenderedText();
  for (let end = step; end < text.length + step; end += step) {
    await new Promise((resolve) => {
      window.setTimeout = (resume) => resolve(resume());
      rendered.update(text.slice(0, end), false);
    });
  }
  window.setTimeout = setTimeout;
  return rendered.node.innerHTML;
}"""


def test_streaming_gives_the_same_blocks_for_work_in_proportion(page, server):
    text = "1. a\n\n2. b\n\nOne\n#two\n\nTitle\n---\n\n| a |\n|---|\n| b |\n\n```\nc\n\nd\n```\nEnd"
    assert page.evaluate(_STREAM, [text, 3]) == page.evaluate(_STREAM, [text, len(text)])
    server.rendered.clear()
    code = "```\n" + "x = 1\n" * 500
    assert page.evaluate(_STREAM, [code, 30]).count("x = 1\n") == 500
    # To send all of it at each of the 100 steps would take 50 times its length.
    assert sum(map(len, server.rendered)) < 31 * len(code)


def test_an_answer_past_the_limit_of_one_request(page, server):
    paragraph = "word " * (MAX_CHARACTERS // 12)
    server.replies.append([f"{paragraph}\n\n" * 3 + "**End**"])
    ask(page, "Write")
    expect(page.locator(".text strong")).to_have_text("End")
    assert page.locator(".text p").count() == 4
    too_long = json.dumps({"text": "a" * (MAX_CHARACTERS + 1)})
    assert (
        page.evaluate("(body) => fetch('render-markdown', {method: 'POST', body}).then((r) => r.status)", too_long)
        == 400
    )


def test_code_can_be_selected_scrolled_and_copied_while_it_streams(page, server):
    line = "chosen = " + "1 + " * 80 + "1"
    more = Event()
    server.replies.append([f"Here:\n\n```python\n{line}\n", more, "last = 2\n```\n\n**Done**"])
    send(page, "Write")
    code = page.locator("pre")
    expect(code).to_contain_text(line)
    code.evaluate(
        "(pre) => { const text = pre.firstChild.firstChild; getSelection().setBaseAndExtent(text, 0, text, 6) }"
    )
    code.evaluate("(pre) => pre.scrollLeft = 200")
    button(page, "Copy code").evaluate("(button) => button.click()")
    assert clipboard(page) == line
    more.set()
    expect(page.locator(".text strong")).to_have_text("Done")
    assert code.evaluate("(pre) => [String(getSelection()), pre.scrollLeft]") == ["chosen", 200]

    # Over plain HTTP from another host, there is no clipboard API.
    page.evaluate("() => { window.realClipboard = navigator.clipboard; delete Navigator.prototype.clipboard }")
    button(page, "Copy code").click()
    assert clipboard(page) == f"{line}\nlast = 2"
    button(page, "Copy").first.click()
    assert clipboard(page) == "Write"


def test_a_long_paste_on_a_phone_with_a_model_that_must_load(page, server):
    server.models |= {"large": ("completion", "unloaded"), "embedder": ("embedding", "loaded")}
    server.keys = ("key",)
    page.set_viewport_size({"width": 360, "height": 640})
    page.reload()
    expect(page.get_by_label("API key")).to_be_in_viewport(ratio=1)
    page.get_by_label("API key").fill("key")
    button(page, "Use key").click()
    expect(page.locator("option")).to_have_text(["small", "large (not loaded)"])
    page.get_by_label("Model").select_option("large")
    loaded, read = Event(), Event()
    table = "| Extraordinarily " * 6 + "\n" + "|---" * 6 + "\n\n**End**"
    server.replies.append(
        [loaded, {"prompt_progress": {"processed": 512, "total": 2000}}, read, DOCUMENT, "\n\n", table]
    )
    send(page, DOCUMENT)
    expect(page.get_by_text("Loading large…")).to_be_in_viewport()
    loaded.set()
    expect(page.get_by_text("Reading: 512 of 2,000 tokens")).to_be_in_viewport()
    read.set()
    expect(page.locator(".text strong")).to_be_in_viewport()
    assert server.requests[0]["model"] == "large"
    assert page.locator("th").first.bounding_box()["height"] < 45
    assert page.evaluate("[document.documentElement, scroller].every((each) => each.scrollWidth <= 360)")
    expect(button(page, "New chat")).to_be_in_viewport(ratio=1)
    button(page, "Chats").click()
    expect(page.get_by_label("System message")).to_be_in_viewport(ratio=1)
    page.keyboard.press("Escape")
    expect(button(page, "Chats")).to_be_focused()


def test_a_full_context_offers_to_drop_the_oldest_turns(page, server):
    for text in ("a", "b", "c"):
        ask(page, text * 40)
    server.n_ctx = 100
    ask(page, "d" * 40)
    expect(box(page)).to_have_value("d" * 40)
    button(page, "Drop the oldest turns").click()
    expect(page.locator(".text")).to_have_count(4)
    expect(page.locator(".text").last).to_contain_text("Answer")
    assert sent(server) == ["c" * 40, "Answer 3", "d" * 40]
    expect(page.locator(".dropped")).to_have_count(4)

    expect(page.locator("#stop")).to_be_hidden()
    button(page, "New chat").click()
    ask(page, "e" * 101)
    expect(page.get_by_role("alert")).to_contain_text("This message is too long")
    expect(box(page)).to_have_value("e" * 101)


def test_stop_a_double_click_new_chat_and_delete_lose_nothing(page, server):
    server.replies.append([Event()])
    box(page).fill(DOCUMENT)
    button(page, "Send").dblclick(delay=30)
    box(page).fill("Something new")
    button(page, "Stop").click()
    expect(page.locator(".assistant .note")).to_have_text("Stopped")
    assert len(server.requests) == 1
    expect(box(page)).to_have_value("Something new")

    button(page, "New chat").click()
    expect(page.locator("article")).to_have_count(0)
    page.get_by_role("button", name="Delete Line 0").click()
    expect(page.locator("#chats a")).to_have_count(0)
    expect(button(page, "Undo")).to_be_focused()
    page.keyboard.press("Enter")
    wait_until_stored(page)
    page.reload()
    expect(box(page)).to_have_value("Something new")
    button(page, "Send").click()
    expect(page.locator(".text").last).to_have_text("Answer 2")
    assert sent(server) == [f"{DOCUMENT}\n\nSomething new"]


def test_editing_keeps_the_earlier_version_and_survives_a_refusal(page, server):
    ask(page, "One")
    ask(page, "Two")
    button(page, "Edit").first.click()
    page.get_by_label("Edited message").fill("Uno")
    server.replies.append(HttpError(429, "the queue is full"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("The server is busy")
    expect(page.get_by_label("Edited message")).to_have_value("Uno")
    button(page, "Try again").click()
    expect(page.locator(".text")).to_have_text(["Answer 4"])
    assert sent(server) == ["Uno"]
    page.get_by_role("link", name="Earlier: One").click()
    expect(page.locator(".bubble")).to_have_text(["One", "Two"])


def test_an_empty_answer_a_broken_one_and_a_server_that_is_down(page, server):
    server.replies += [[], ["**Half**", BREAK]]
    ask(page, "One")
    expect(page.get_by_role("alert")).to_contain_text("The model gave an empty answer.")
    page.route("**/render-markdown", lambda route: route.abort())
    button(page, "Try again").click()
    expect(page.get_by_role("alert")).to_contain_text("The connection to the server was lost")
    expect(page.locator(".text")).to_have_text("**Half**")
    page.route("**/v1/**", lambda route: route.abort())
    ask(page, "Two")
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer.")
    expect(page.locator("#connection")).to_be_visible()
    expect(box(page)).to_have_value("Two")
    page.unroute_all()
    button(page, "Try again").click()
    expect(page.locator(".text")).to_have_text(["Half", "Answer 3"])


def test_two_tabs_keep_each_others_turns(page, server):
    ask(page, "One")
    other = page.context.new_page()
    other.goto(page.url)
    expect(other.locator(".text")).to_have_text("Answer 1")
    rest = Event()
    server.replies.append(["Slow", rest, " answer"])
    send(page, "Two")
    expect(other.locator(".text")).to_have_text(["Answer 1", "Slow"])
    ask(other, "Three")
    rest.set()
    expect(page.locator("#notice")).to_contain_text("Both versions are in the list")
    wait_until_stored(page)
    for tab, answers in ((page, ["Answer 1", "Slow answer"]), (other, ["Answer 1", "Slow", "Answer 3"])):
        tab.reload()
        expect(tab.locator(".text")).to_have_text(answers)
        expect(tab.locator("#chats a")).to_have_count(2)


def test_a_full_storage_is_said(page, server):
    session = page.context.new_cdp_session(page)
    origin = {"origin": server.address.rstrip("/")}
    session.send("Storage.overrideQuotaForOrigin", origin | {"quotaSize": 1})
    page.locator("#picker").set_input_files(IMAGE | {"buffer": random.Random(0).randbytes(1 << 20)})
    expect(page.get_by_role("alert")).to_contain_text("storage is full")
    session.send("Storage.overrideQuotaForOrigin", origin)
    button(page, "Save again").click()
    expect(page.get_by_role("alert")).to_have_count(0)
    page.reload()
    expect(page.locator("#images img")).to_have_count(1)
