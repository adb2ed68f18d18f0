"""Tests Anthropic's and OpenAI's own clients, llama.cpp's routes, the guards, the log, and the page in a browser."""

import json
import re

import anthropic
import numpy as np
import pytest

import gguf_io
import syclama
from syclama.server.errors import HttpError
from syclama.server.guards import Guards
from syclama.server.images import NON_TEXT_PLACEHOLDER
from tests.support.browser import chromium
from tests.support.models import TEMPLATE, edited_copy, random_tokens
from tests.support.server import serving

PARAMETERS = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
SECRET = "a secret of mine"
HELLO = [{"role": "user", "content": SECRET}]


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    tokens = gguf_io.read(tiny.path).require("tokenizer.ggml.tokens", list)
    keys = {f"tokenizer.ggml.fim_{role}_token_id": len(tokens) - n for n, role in enumerate(("pre", "suf", "mid"), 1)}
    (folder / "keys").write_bytes(b"\xef\xbb\xbfother\r\nkey\r\n")
    flags = "--chat-template-file", TEMPLATE, "-ub", 64, "--temp", 0, "--cors-origins", "https://Named.example/"
    path = edited_copy(tiny.path, folder / "model.gguf", keys)
    with serving("-m", path, *flags, "-c", 4096, key=("--api-key-file", str(folder / "keys"))) as running:
        yield running


@pytest.fixture(scope="module")
def llm(tiny):
    return syclama.LLM(tiny.model, chat_template_file=TEMPLATE, temperature=0)


@pytest.mark.parametrize("streams", [False, True])
def test_anthropics_client_through_a_call_and_its_result(server, llm, streams):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    client = anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{server.port}", api_key="key", max_retries=0, http_client=direct
    )

    def create(**options):
        if not streams:
            return client.messages.create(model="any", **options)
        with client.messages.stream(model="any", **options) as stream:
            return stream.get_final_message()

    def system(number):
        return [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={number};", "Be brief")]

    tools = [{"name": "lamp", "input_schema": PARAMETERS}]
    first = create(messages=HELLO, system=system(1), tools=tools, tool_choice={"type": "any"}, max_tokens=200)
    (call,) = first.content
    assert (first.stop_reason, call.name, list(call.input)) == ("tool_use", "lamp", ["on"])
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "done"}]}
    messages = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = create(messages=messages, system=system(2), tools=tools, max_tokens=9)
    ours = [
        {"role": "system", "content": "Be brief"},
        *HELLO,
        {"role": "assistant", "tool_calls": [syclama.ToolCall("lamp", call.input)]},
    ]
    expected = llm.chat(
        [*ours, {"role": "tool", "content": "done"}],
        tools=[{"function": {"name": "lamp", "parameters": PARAMETERS}}],
        max_tokens=9,
    )
    assert (second.content[0].text, second.stop_reason) == (expected.text, "max_tokens")
    count = client.messages.count_tokens(model="any", messages=messages, system=system(3), tools=tools).input_tokens
    assert count == second.usage.input_tokens + second.usage.cache_read_input_tokens == expected.usage.prompt_tokens
    assert second.usage.cache_read_input_tokens > count / 2

    thought = create(messages=HELLO, max_tokens=5, thinking={"type": "enabled", "budget_tokens": 1024})
    assert [block.type for block in thought.content] == ["thinking"]
    stop = expected.text.rstrip("\ufffd")[-3:]  # A random model may end within a character.
    stopped = create(messages=messages, system=system(2), tools=tools, max_tokens=9, stop_sequences=[stop])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refused:
        create(messages=[{"role": "user", "content": "word " * 9000}], max_tokens=1)
    assert refused.value.body["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize("streams", [False, True])
def test_openais_responses_through_a_call_and_its_result(server, llm, streams):
    def create(**options):
        if not streams:
            return server.client.responses.create(model="any", **options)
        with server.client.responses.stream(model="any", **options) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        return events[-1].response

    tools = [{"type": "function", "name": "lamp", "parameters": PARAMETERS}, {"type": "web_search"}]
    (call,) = (first := create(input=SECRET, tools=tools, tool_choice="required")).output
    assert (first.status, call.name, list(json.loads(call.arguments))) == ("completed", "lamp", ["on"])
    items = [*HELLO, call, {"type": "function_call_output", "call_id": call.call_id, "output": "done"}]
    second = create(input=items, tools=tools, max_output_tokens=9)
    ours = [
        *HELLO,
        {"role": "assistant", "tool_calls": [syclama.ToolCall("lamp", call.arguments)]},
        {"role": "tool", "content": "done"},
    ]
    expected = llm.chat(ours, tools=[{"function": {"name": "lamp", "parameters": PARAMETERS}}], max_tokens=9)
    assert (second.output_text, second.status, second.usage.output_tokens) == (expected.text, "incomplete", 9)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens / 2
    assert create(input="a", reasoning={"effort": "low"}, max_output_tokens=4).output[0].type == "reasoning"
    assert "does not honour tools.type=web_search" in server.log.read_text()


def test_a_chat_model_neither_embeds_nor_reranks(server):
    for path, body in (("/v1/embeddings", {"input": "a"}), ("/rerank", {"query": "a", "documents": ["b"]})):
        status, text = server.call(path, body)
        assert (status, json.loads(text)["error"]["type"]) == (501, "not_supported_error")


def test_openais_client_gets_embeddings(tiny):
    texts = [f"It was night {number}" for number in range(9)]
    expected = syclama.LLM(tiny.model, pooling="mean").embed(texts)
    with serving("-m", tiny.path, "--pooling", "mean") as server:
        for form in ({}, {"encoding_format": "float"}):
            found = server.client.embeddings.create(model="any", input=texts, **form)
            assert np.allclose([each.embedding for each in found.data], expected, atol=1e-3)


def test_reranking_documents_and_texts(tiny, tmp_path):
    width = gguf_io.read(tiny.path).require("llama.embedding_length", int)
    classifier = np.random.default_rng(0).normal(size=(1, width)).astype(np.float32)
    tensors = {"cls.output.weight": ("f32", classifier.shape, classifier)}
    path = edited_copy(tiny.path, tmp_path / "reranker.gguf", {"llama.pooling_type": 4}, tensors)
    texts = [f"It was night {number}" for number in range(9)]
    scores = syclama.LLM(path).rerank("When?", texts)
    best = np.argsort(-scores)[:3].tolist()
    with serving("-m", path) as server:
        results = server.post("/v1/rerank", {"query": "When?", "documents": texts, "top_n": 3})["results"]
        assert [each["index"] for each in results] == best
        assert np.allclose([each["relevance_score"] for each in results], scores[best], atol=1e-2)
        body = {"query": "When?", "texts": texts, "top_n": 3, "return_text": True}
        assert [(each["index"], each["text"]) for each in server.post("/rerank", body)] == [(n, texts[n]) for n in best]
        squashed = [each["score"] for each in server.post("/rerank", body | {"raw_scores": False})]
        assert np.allclose(squashed, 1 / (1 + np.exp(-scores[best])), atol=1e-2)


def test_llama_cpps_routes(server, llm):
    prompt = random_tokens(200, 5)
    *pieces, last = server.post(
        "/completion", {"prompt": prompt, "n_predict": 5, "stream": True, "return_progress": True}
    )
    whole = server.post("/completion", {"prompt": prompt, "n_predict": 5, "n_probs": 2})
    expected = llm.complete(prompt, max_tokens=5)
    assert "".join(piece["content"] for piece in (*pieces, last)) == whole["content"] == expected.text
    assert [piece["prompt_progress"]["processed"] for piece in pieces if "prompt_progress" in piece][-1] == 200
    assert (last["stop_type"], last["timings"]["prompt_n"], whole["timings"]["cache_n"]) == ("limit", 200, 199)
    assert [each["id"] for each in whole["completion_probabilities"]] == expected.tokens
    assert server.post("/completion", {"prompt": ["a", 5], "grammar": 'root ::= "ok"'})["content"] == "ok"
    assert server.post("/completion", {"prompt": "a", "json_schema": {"const": 7}})["content"] == "7"
    filled = server.post("/infill", {"input_prefix": "It was", "input_suffix": " night", "n_predict": 4})
    tokens = [1, 1279, *llm.model.tokenize("It was", bos=False), 1278, *llm.model.tokenize(" night", bos=False), 1277]
    assert filled["content"] == llm.complete(tokens, max_tokens=4).text
    assert server.post("/apply-template", {"messages": HELLO})["prompt"] == f"<s>user\n{SECRET}</s>\n<s>assistant\n"
    props, slots = (json.loads(server.call(path)[1]) for path in ("/props", "/slots"))
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (len(slots), 4096)


def test_the_log_says_what_happened_and_quotes_no_one(server):
    server.post("/v1/chat/completions", {"messages": HELLO, "n_predict": 2, "typical_p": 1, "user": "a"})
    server.call("/v1/chat/completions", {"messages": HELLO, "mirostat": 2})
    server.call(
        "/v1/chat/completions",
        {"messages": HELLO, "response_format": {"type": "json_object", "schema": {"type": SECRET}}},
    )
    server.call("/v1/models", None, {"x-api-key": SECRET})
    log = server.log.read_text()
    assert re.search(r"memory: weights .* cache ", log) and "cannot honour mirostat;" in log and "secret" not in log
    assert re.search(
        r"completions: prompt \d+ tokens, \d+ cached, \d+ new at .*generated 2 at .*attention \w+.*; length", log
    )
    assert "400: the JSON schema cannot be used" in log and "401: the API key is missing" in log


def test_only_a_named_origin_gets_permission(server):
    for origin, status in (("https://named.example", 204), ("https://other.example", 403)):
        (connection := server.send("/health")).getresponse().read()
        connection.request("OPTIONS", "/v1/messages", headers={"Origin": origin})
        response = connection.getresponse()
        assert (response.status, response.getheader("Access-Control-Allow-Origin") == origin) == (status, status == 204)
        assert status == 204 or b"--cors-origins" in response.read()
        connection.close()


@pytest.mark.parametrize(
    ("guards", "origin", "host", "allowed"),
    [
        (Guards(), None, "llm.example", True),
        (Guards(), "vscode-webview://a", "localhost:8080", True),
        (Guards(), "http://localhost:8080", "localhost:8080", True),
        (Guards(), "http://[::1]:8080", "[::1]:8080", True),
        (Guards(), "http://localhost:3000", "localhost:8080", False),
        (Guards(), "null", "localhost:8080", False),
        (Guards(), "http://[", "localhost:8080", False),
        (Guards(), "http://pointed.example:8080", "pointed.example:8080", False),
        (Guards(), "http://127.0.0.1.example:8080", "127.0.0.1.example:8080", False),
        (Guards(keys=["a"]), "https://llm.example", "llm.example", True),
        (Guards(on_loopback=False), "http://box:8080", "box:8080", True),
        (Guards(origins=["*"]), "https://other.example", "localhost", True),
    ],
)
def test_which_pages_may_ask(guards, origin, host, allowed):
    headers = {"host": host} | ({"origin": origin} if origin else {})
    if allowed:
        return guards.check_origin(headers)
    with pytest.raises(HttpError, match="--cors-origins"):
        guards.check_origin(headers)


def test_images_for_a_model_with_no_projector(server):
    url = "data:image/png;base64,AAAA"
    forms = {
        "/v1/chat/completions": ("messages", {"type": "image_url", "image_url": {"url": url}}),
        "/v1/responses": ("input", {"type": "input_image", "image_url": url}),
        "/v1/messages": ("messages", {"type": "image", "source": {"type": "base64", "data": "AAAA"}}),
    }
    for path, (key, part) in forms.items():
        assert "no projector" in server.refusal(path, {key: [{"role": "user", "content": [part]}]})

    # In a tool's result, an image counts as the note.
    results = {
        "/v1/chat/completions": ("/apply-template", lambda content: {"role": "tool", "content": content}),
        "/v1/responses": (
            "/v1/responses/input_tokens",
            lambda output: {"type": "function_call_output", "output": output},
        ),
        "/v1/messages": (
            "/v1/messages/count_tokens",
            lambda content: {"role": "user", "content": [{"type": "tool_result", "content": content}]},
        ),
    }
    for path, (key, part) in forms.items():
        route, result = results[path]
        with_image = server.post(route, {key: [*HELLO, result([part])]})
        assert with_image == server.post(route, {key: [*HELLO, result(NON_TEXT_PLACEHOLDER)]})
    assert json.loads(server.call("/props")[1])["modalities"]["vision"] is False
    assert json.loads(server.call("/v1/models")[1])["models"][0]["capabilities"] == ["completion"]


MARKDOWN = (
    "# Plan\n\n**Bold** `<b>` <img src=x onerror=alert(1)> [bad](javascript:alert(1)) [good](https://a.example)\n"
)
MARKDOWN += "\n- one\n  1. inner\n- two\n\n| a | b |\n|--|--|\n| 1 | 2 |\n\n```html\n<script>alert(1)</script>\n```"


def test_the_page_in_a_browser(server, program):
    from playwright.sync_api import expect

    def steer(route):
        """The random model is made to reason, to write that Markdown, or to go on without end."""
        body = route.request.post_data_json
        steering = {
            "Write": {"grammar": f"root ::= {json.dumps(MARKDOWN)}"},
            "Think": {"chat_template_kwargs": {"enable_thinking": True}, "ignore_eos": True, "temperature": 1},
        }
        route.continue_(post_data=json.dumps(body | steering[body["messages"][-1]["content"]]))

    with chromium(program("chromium")) as browser:
        page = browser.new_page()
        address = f"http://127.0.0.1:{server.port}/"
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.on("dialog", lambda dialog: asked.append("a script ran"))
        page.route("**/v1/chat/completions", steer)
        page.goto(address)
        page.get_by_label("API key").fill("key")
        page.get_by_label("Message", exact=True).fill("Write")
        page.keyboard.press("Enter")
        answer = page.locator(".assistant")
        expect(answer.locator("pre")).to_have_text("<script>alert(1)</script>")
        for selector, text in {
            "h1": "Plan",
            "strong": "Bold",
            "a": "good",
            "ul ol li": "inner",
            "td:last-child": "2",
        }.items():
            expect(answer.locator(selector)).to_have_text(text)
        assert not answer.locator("img, script, b").count() and "<img src=x" in answer.inner_text()
        expect(answer.locator(".note")).to_contain_text(re.compile(r"\d+ tokens at"))
        expect(page.locator("#cache")).to_contain_text("4,096 tokens")
        expect(page.locator("#attach")).to_be_hidden()
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        page.get_by_label("Message", exact=True).fill("Think")
        page.get_by_role("button", name="Send").click()
        expect(answer.last.locator("details div")).not_to_be_empty()
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        server.idle()
        assert all(url.startswith(address) for url in asked) and server.log.read_text().endswith("cancelled\n")
        assert server.call("/render-markdown", {"text": "a"}, ())[0] == 401
