"""Tests images in each protocol, through the vendors' own clients and the page, on a small random SmolVLM."""

import base64
import io
import json
import socket

import anthropic
import pytest
from PIL import Image

import syclama
from tests.support.browser import chromium
from tests.support.server import serving
from tests.support.vision import random_image

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
QUESTION = "What is it?"
N_TOKENS = 8


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def url_of(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


FILES = [file_of(random_image(90, 40, seed)) for seed in range(2)]


def chat_body(url, in_result=False):
    content = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}, {"type": "text", "text": QUESTION}]
    if not in_result:
        return {"messages": [{"role": "user", "content": content}]}
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    before = [{"role": "user", "content": "Look"}, {"role": "assistant", "tool_calls": [call]}]
    return {"messages": [*before, {"role": "tool", "tool_call_id": "a", "content": content}]}


def responses_body(url, in_result=False):
    content = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": QUESTION}]
    if not in_result:
        return {"input": [{"role": "user", "content": content}]}
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "a", "output": content}
    return {"input": [{"role": "user", "content": "Look"}, call, result]}


def messages_body(url, in_result=False):
    source = {"type": "url", "url": url}
    if url.startswith("data:"):
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    content = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    if not in_result:
        return {"messages": [{"role": "user", "content": content}]}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": content}]}
    return {"messages": [{"role": "user", "content": "Look"}, call, result]}


BODIES = {CHAT: chat_body, RESPONSES: responses_body, MESSAGES: messages_body}


@pytest.fixture(scope="module")
def llm(vision_model):
    files = vision_model("idefics3")
    return syclama.LLM(files.model, mmproj=files.projector, n_ctx=1024, temperature=0, max_tokens=N_TOKENS)


@pytest.fixture(scope="module")
def server(vision_model):
    files = vision_model("idefics3")
    flags = "-c", 1024, "--temp", 0, "-n", N_TOKENS
    with serving("-m", files.model, "--mmproj", files.projector, *flags) as running:
        yield running


def ask_chat(server, body, streams):
    chat = server.client.chat.completions
    if not streams:
        answer = chat.create(model="any", **body)
        return answer.choices[0].message.content, answer.usage.prompt_tokens
    *chunks, last = chat.create(model="any", **body, stream=True, stream_options={"include_usage": True})
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), last.usage.prompt_tokens


def ask_responses(server, body, streams):
    responses = server.client.responses
    answer = responses.create(model="any", **body, stream=streams)
    if streams:
        answer = list(answer)[-1].response
    assert responses.input_tokens.count(model="any", **body).input_tokens == answer.usage.input_tokens
    return answer.output_text, answer.usage.input_tokens


def ask_messages(server, body, streams):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    address = f"http://127.0.0.1:{server.port}"
    messages = anthropic.Anthropic(base_url=address, api_key="key", max_retries=0, http_client=direct).messages
    if streams:
        with messages.stream(model="any", max_tokens=N_TOKENS, **body) as stream:
            answer = stream.get_final_message()
    else:
        answer = messages.create(model="any", max_tokens=N_TOKENS, **body)
    n_prompt = answer.usage.input_tokens + answer.usage.cache_read_input_tokens
    assert messages.count_tokens(model="any", **body).input_tokens == n_prompt
    return answer.content[0].text, n_prompt


@pytest.mark.parametrize("in_result", [False, True])
def test_the_vendors_clients_get_the_librarys_answer_for_each_image(server, llm, in_result):
    replies = [llm.chat(chat_body(url_of(data), in_result)["messages"]) for data in FILES]
    assert replies[0].text != replies[1].text
    for path, ask in {CHAT: ask_chat, RESPONSES: ask_responses, MESSAGES: ask_messages}.items():
        for streams, data, reply in zip((False, True), FILES, replies, strict=True):
            body = BODIES[path](url_of(data), in_result)
            assert ask(server, body, streams) == (reply.text, reply.usage.prompt_tokens), (path, streams)


def test_other_forms_of_an_image(server):
    url = url_of(FILES[0])

    def answer(part):
        body = {"messages": [{"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}]}
        return ask_chat(server, body, False)

    expected = ask_chat(server, chat_body(url), False)
    assert answer({"type": "image_url", "image_url": url}) == expected
    assert answer({"type": "image_url", "image_url": {"url": url.partition(",")[2]}}) == expected
    assert answer({"type": "image", "image": url}) == expected
    assert QUESTION in server.post("/apply-template", chat_body(url))["prompt"]

    def count(item):
        call = {"type": "function_call", "call_id": "a", "name": "computer"}
        body = {"input": [{"role": "user", "content": "Look"}, call, item | {"call_id": "a"}]}
        return server.post(f"{RESPONSES}/input_tokens", body)["input_tokens"]

    screenshot = {"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": url}}
    result = {"type": "function_call_output", "output": [{"type": "input_image", "image_url": url}]}
    assert count(screenshot) == count(result) > count(result | {"output": ""}) + 16


def test_llama_cpps_completion_with_images(server):
    marker = json.loads(server.call("/props")[1])["media_marker"]
    text = f"User: {marker}{QUESTION}<end_of_utterance>\nAssistant:"
    # The second file makes the body larger than text may be.
    files = [FILES[0], FILES[1] + bytes(7 << 20)]
    prompts = [{"prompt_string": text, "multimodal_data": [base64.b64encode(data).decode()]} for data in files]
    answers = server.post("/completion", {"prompt": prompts})
    for answer, data in zip(answers, FILES, strict=True):
        expected = ask_chat(server, chat_body(url_of(data)), False)
        assert (answer["content"].lstrip(), answer["tokens_evaluated"]) == expected
    assert server.post("/completion", {"prompt": prompts[0]})["content"] == answers[0]["content"]
    assert "once for each image" in server.refusal("/completion", {"prompt": prompts[0] | {"prompt_string": "a"}})


def test_clients_can_tell_that_the_model_sees(server):
    assert json.loads(server.call("/props")[1])["modalities"]["vision"] is True
    listed = json.loads(server.call("/v1/models")[1])
    assert listed["data"][0]["architecture"]["input_modalities"] == ["text", "image"]
    assert "multimodal" in listed["models"][0]["capabilities"]


def test_no_path_is_opened_and_no_address_is_fetched(server, tmp_path):
    path = tmp_path / "photo"
    path.write_bytes(FILES[0])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        requests = []
        for name in (f"http://127.0.0.1:{listener.getsockname()[1]}/photo.png", path.as_uri(), str(path)):
            requests += [(route, body(name, flag)) for route, body in BODIES.items() for flag in (False, True)]
            as_in_python = [{"role": "user", "content": [{"type": "image", "image": name}]}]
            requests += [(route, {"messages": as_in_python}) for route in (CHAT, MESSAGES, "/apply-template")]
            requests += [(RESPONSES, {"input": as_in_python})]
            requests += [("/completion", {"prompt": {"prompt_string": "<__media__>", "multimodal_data": [name]}})]
        requests += [
            (RESPONSES, {"input": [{"content": [{"type": "input_image", "file_id": str(path)}]}]}),
            (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image", "source": {"type": "file"}}]}]}),
        ]
        for route, body in requests:
            assert "send the data" in server.refusal(route, body), (route, body)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert str(path) not in server.log.read_text("utf-8")


def test_bad_images_get_one_line(server):
    too_large = file_of(Image.new("1", (10_001, 10_000)))
    cases = {
        url_of(FILES[0][:-200]): "damaged",
        url_of(b"%PDF-1.7"): "image 1 of the request is in PDF format",
        url_of(too_large): "100 megapixels",
        "data:image/png;base64,*": "not valid base64",
    }
    for path, body in BODIES.items():
        for url, words in cases.items():
            assert words in server.refusal(path, body(url) | {"stream": True})

    def several(data, n_images, role="user"):
        return {"messages": [{"role": role, "content": [{"type": "image", "image": url_of(data)}] * n_images}]}

    assert "at most 500 images" in server.refusal(CHAT, several(file_of(Image.new("1", (1, 1))), 501))
    assert "2,000 megapixels in all" in server.refusal(CHAT, several(file_of(Image.new("1", (9000, 9000))), 25))
    assert "the context holds 1024" in server.refusal(CHAT, several(FILES[0], 100))
    assert "only a user's message" in server.refusal(CHAT, several(FILES[0], 1, "system"))


def test_only_images_may_make_a_body_large(server):
    # A reader stops at the end of a PNG file, so this is the same image.
    url = url_of(FILES[0] + bytes(7 << 20))
    for path, ask in {CHAT: ask_chat, RESPONSES: ask_responses, MESSAGES: ask_messages}.items():
        assert ask(server, BODIES[path](url), False) == ask(server, BODIES[path](url_of(FILES[0])), False)
    document = {"type": "document", "source": {"type": "text", "data": url}}
    # There are more of these than slots for large bodies, so each must have freed its slot.
    for content in (url, [document]) * 3:
        status, text = server.call(MESSAGES, {"messages": [{"role": "user", "content": content}]})
        assert status == 413 and b"apart from its images" in text


# This gives the page a file as the browser does when the user pastes or drops it.
_HAND_OVER = """async ([kind, bytes, type]) => {
  const files = new DataTransfer();
  files.items.add(new File([new Uint8Array(bytes)], "<b>file", { type }));
  const options = { clipboardData: files, dataTransfer: files, bubbles: true, cancelable: true };
  document.getElementById("message").dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


def test_the_page_takes_pasted_dropped_and_picked_images(server, program):
    from playwright.sync_api import expect

    def send(text):
        page.get_by_label("Message", exact=True).fill(text)
        with page.expect_request(f"**{CHAT}") as request:
            page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        return request.value.post_data_json["messages"]

    with chromium(program("chromium")) as browser:
        page = browser.new_page()
        page.goto(f"http://127.0.0.1:{server.port}/")
        page.get_by_label("API key").fill("key")
        page.keyboard.press("Tab")
        waiting = page.locator("#images img")
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Add image").click()
        chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": FILES[0]})
        expect(waiting).to_have_count(1)
        for n_images, kind in enumerate(("paste", "drop"), 2):
            page.evaluate(_HAND_OVER, [kind, list(FILES[1]), "image/png"])
            expect(waiting).to_have_count(n_images)
        expect(waiting.first).to_have_js_property("naturalWidth", 90)
        page.get_by_role("button", name="Remove image").last.click()
        page.evaluate(_HAND_OVER, ["drop", [1], "application/pdf"])
        expect(page.get_by_role("alert")).to_have_text("<b>file is not an image.")

        (question,) = send(QUESTION)
        assert [part["image_url"]["url"] for part in question["content"][:-1]] == [url_of(data) for data in FILES]
        expect(page.locator(".assistant .text")).not_to_be_empty()
        assert (page.locator(".user img").count(), waiting.count()) == (2, 0)

        # A refused image comes back to be removed, and stays out of the conversation.
        page.evaluate(_HAND_OVER, ["paste", list(FILES[0][:-200]), "image/png"])
        expect(waiting).to_have_count(1)
        send("")
        expect(page.get_by_role("alert")).to_contain_text("damaged")
        page.get_by_role("button", name="Remove image").click()
        first, _, last = send("And?")
        assert (first, last["content"]) == (question, "And?")
