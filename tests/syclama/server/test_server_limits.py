"""Tests a server with a small random model on tools, bad requests, clients that leave, and a long mixed run."""

import json
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.models import TEMPLATE, random_tokens
from tests.support.server import serving

CHAT = "/v1/chat/completions"
COMPLETE = "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "It was", "ignore_eos": True, "stream": True}
PARAMETERS = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("lamp", "fan")]
BAD = [
    (CHAT, b"{", 400, "Invalid JSON"),
    (CHAT, b"\xff\xfe", 400, "Invalid JSON"),
    (CHAT, b"[" * 100_000, 400, "Invalid JSON"),
    (CHAT, [], 400, "object"),
    (CHAT, {"messages": []}, 400, "messages"),
    (CHAT, {"messages": [{"role": "king"}]}, 400, "messages.0.role"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, 400, "should be 'text'"),
    (CHAT, {"messages": [{"role": "tool"}]}, 400, "a tool cannot speak first"),
    (CHAT, {"messages": HELLO, "temperature": -1}, 400, "temperature"),
    (CHAT, {"messages": HELLO, "temperature": float("nan")}, 400, "temperature"),
    (CHAT, {"messages": HELLO, "max_tokens": "ten"}, 400, "max_tokens"),
    (CHAT, {"messages": HELLO, "logit_bias": {"99999": 1}}, 400, "biased token"),
    (CHAT, {"messages": HELLO, "tool_choice": "required"}, 400, "tool_choice"),
    (CHAT, {"messages": HELLO, "n": 16}, 400, "answers at a time"),
    (CHAT, {"messages": HELLO, "response_format": {"type": "json_object", "schema": {"type": "cube"}}}, 400, "schema"),
    (CHAT, {"messages": [{"role": "user", "content": "word " * 100_000}]}, 400, "more than 1024 tokens"),
    (COMPLETE, {"prompt": [5] * 1024}, 400, "1024 tokens, and the context holds 1024"),
    (COMPLETE, {"prompt": [99999]}, 400, "token must be"),
    (COMPLETE, {"prompt": []}, 400, "empty"),
    (COMPLETE, {"prompt": "a", "suffix": "b"}, 400, "suffix"),
    (COMPLETE, None, 405, "Method Not Allowed"),
    ("/detokenize", {"tokens": [99999]}, 400, "not a token"),
    ("/v1/images", {}, 404, "Not Found"),
    ("/v1/embeddings", {"input": []}, 400, "empty"),
    ("/v1/responses", {"input": "a", "previous_response_id": "b"}, 400, "stores nothing"),
    ("/infill", {}, 501, "no tokens for filling in"),
]


@pytest.fixture(scope="module")
def server(tiny):
    flags = "-np", 4, "--max-queue", 8, "-c", 1024, "-ub", 64, "--chat-template-file", TEMPLATE, "--spec-type", "ngram"
    with serving("-m", tiny.path, "--pooling", "mean", "-ctk", "q8_0", "-ctv", "q8_0", *flags) as running:
        yield running


def test_bad_requests_get_openais_error_shape(server):
    for path, body, status, words in BAD:
        found, text = server.call(path, body)
        error = json.loads(text)["error"]
        assert (found, set(error)) == (status, {"message", "type", "param", "code"}) and words in error["message"]
    headers = {"Authorization": "Bearer key", "Content-Length": str(9 << 20)}
    assert server.call(COMPLETE, b"", headers)[0] == 413
    assert server.call(CHAT, b"", headers | {"Content-Length": str(65 << 20)})[0] == 413
    assert server.call(COMPLETE, b"\xef\xbb\xbf" + json.dumps({"prompt": "a", "max_tokens": 1}).encode())[0] == 200


@pytest.mark.parametrize("thinking", [False, True])
def test_a_tool_call_and_its_answer(server, thinking):
    chat = server.client.chat.completions
    options = {
        "model": "",
        "tools": TOOLS,
        "seed": 0,
        "extra_body": {"chat_template_kwargs": {"enable_thinking": thinking}},
    }
    forced = options | {"messages": HELLO, "tool_choice": TOOLS[1]}
    (choice,) = chat.create(**forced).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "fan")
    assert json.loads(call.function.arguments) in ({"on": True}, {"on": False})
    with chat.create(**forced, stream=True) as stream:
        pieces = [call for chunk in stream for call in chunk.choices[0].delta.tool_calls or ()]
    assert {piece.index for piece in pieces} == {0} and pieces[0].function.name == "fan" and len(pieces) > 1
    assert "".join(piece.function.arguments for piece in pieces) == call.function.arguments

    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    answer = chat.create(messages=messages, max_tokens=5, **options).choices[0].message
    assert (bool(answer.content), hasattr(answer, "reasoning_content")) == (not thinking, thinking)


def test_a_full_queue_says_so_and_clients_that_leave_free_their_pages(server):
    generated = server.idle()["generated_tokens_total"]
    leaving = [server.send(COMPLETE, ENDLESS | {"stream": index % 2 == 0}) for index in range(12)]
    server.wait_for(requests_waiting=8)
    with pytest.raises(openai.RateLimitError, match="queue is full"):
        server.client.completions.create(model="", prompt="a")
    for connection in leaving:
        connection.close()
    metrics = server.idle()
    assert metrics["generated_tokens_total"] - generated < 4 * 1000
    assert metrics["pages_free"] + metrics["pages_cached"] == metrics["pages"]


def mixed_request(server, seed):
    draw = random.Random(seed)
    prompt = random_tokens(draw.choice([3, 70, 300]), draw.randrange(6)) + random_tokens(draw.randrange(1, 9), seed)
    options = {"max_tokens": draw.randrange(8), "stream": draw.random() < 0.5, "seed": seed}
    if (kind := draw.random()) < 0.25:
        path, body, status, _ = draw.choice([bad for bad in BAD if len(str(bad[1])) < 10_000])
        assert server.call(path, body)[0] in (status, 429)
    elif kind < 0.35:
        connection = server.send(COMPLETE, ENDLESS | {"prompt": prompt})
        if draw.random() < 0.5:
            connection.getresponse().read(100)
        connection.close()
    elif kind < 0.4:
        with socket.create_connection(("127.0.0.1", server.port)) as cut:
            cut.sendall(
                b'POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer key\r\nContent-Length: 90\r\n\r\n{"'
            )
    else:
        chat = {"messages": [{"role": "user", "content": f"Question {seed % 20}"}], "logprobs": True}
        chat |= {"tools": TOOLS, "tool_choice": TOOLS[0]} if kind > 0.9 else {}
        status, text = server.call(
            *((CHAT, options | chat) if kind > 0.7 else (COMPLETE, options | {"prompt": prompt}))
        )
        assert status == 429 or (status == 200 and b'"error"' not in text and b'"finish_reason": "' in text)


def test_a_thousand_mixed_requests_leak_nothing(server):
    resident = []
    with ThreadPoolExecutor(6) as pool:
        for first in range(0, 1000, 250):
            list(pool.map(lambda seed: mixed_request(server, seed), range(first, first + 250)))
            resident.append((metrics := server.idle())["process_resident_memory_bytes"] / (1 << 20))
            assert metrics["pages_free"] + metrics["pages_cached"] == metrics["pages"]
    print("resident MiB after each 250 requests:", resident)
    failures = [name for name in metrics if name.startswith('responses_total{status="5')]
    assert failures == ['responses_total{status="501"}']  # This model cannot serve /infill.
    assert metrics['responses_total{status="200"}'] > 600
    assert resident[-1] - resident[0] < 8
    # Every page can still be had.
    assert server.call(COMPLETE, {"prompt": random_tokens(1023, 99)})[0] == 200


def hostile_inputs():
    chain = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(1000)} | {"d1000": {"type": "null"}}
    for schema in (
        {"$ref": "#/$defs/d0", "$defs": chain},
        {"$ref": "#/$defs/d0", "$defs": chain | {"d1000": {"$ref": "#"}}},
    ):
        yield CHAT, {"messages": HELLO, "response_format": {"type": "json_object", "schema": schema}}, 400
        yield (
            CHAT,
            {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]},
            400,
        )
    yield COMPLETE, {"prompt": "a", "grammar": "".join(f"r{n} ::= r{n + 1}\n" for n in range(2000))}, 400
    for path, key in ((COMPLETE, "prompt"), ("/completion", "prompt"), ("/v1/embeddings", "input"), (CHAT, "messages")):
        yield path, {key: [-1] * 500_000}, 400
    yield COMPLETE, {"prompt": [[]] * 1_500_000}, 400
    yield CHAT, {"messages": [*HELLO, {"role": "tool", "content": "<s> " * 1_500_000}]}, 400
    yield "/tokenize", {"content": "It was a dark night. " * 350_000}, 200


def test_a_stream_goes_on_beside_hostile_inputs(server):
    """It counts events, since other tests share the cores. `pytest -n0 -rP` prints the longest pauses."""

    def refused(path, body):
        return server.call(path, body)[0]

    with ThreadPoolExecutor(1) as pool:
        for path, body, status in hostile_inputs():
            data = json.dumps(body).encode()
            times = []
            answer = pool.submit(refused, path, data)
            while not answer.done() or not times:
                connection = server.send(COMPLETE, ENDLESS | {"max_tokens": 50})
                times += [time.monotonic() for line in connection.getresponse() if line.strip()]
            print(path, f"longest pause {max(map(float.__sub__, times[1:], times)):.2f} s")
            assert answer.result() == status and (status == 400 or len(times) > 200)


def test_idle_connections_and_a_hangup_that_is_to_be_ignored(tiny):
    with serving("-m", tiny.path, launcher=["prlimit", "--nofile=256", "nohup"]) as server:
        idle = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(300)]
        server.process.send_signal(signal.SIGHUP)
        assert server.call(COMPLETE, {"prompt": "a", "max_tokens": 1})[0] == 200 and idle[0].recv(1) == b""
        assert len(server.log.read_text()) < 2000
        for connection in idle:
            connection.close()


def test_stopping_tells_the_clients_and_keeps_the_latest_prompt(tiny, tmp_path):
    flags = ("-m", tiny.path, "--prompt-cache", tmp_path / "cache")
    body = {"prompt": random_tokens(200), "max_tokens": 1}
    with serving(*flags) as first:
        assert first.call(COMPLETE, body)[0] == 200 and first.call(CHAT, {"messages": HELLO})[0] == 400
        response = first.send(COMPLETE, ENDLESS).getresponse()
    assert b"shutting down" in response.read().splitlines()[-2]
    with serving(*flags) as second:
        assert json.loads(second.call(COMPLETE, body)[1])["usage"]["prompt_tokens_details"] == {"cached_tokens": 199}


def test_a_port_in_use_is_one_line(cli, server, tiny):
    status, _, err = cli("serve", "-m", tiny.path, "--port", server.port)
    assert (
        status == 1 and err.startswith(f"error: cannot listen on 127.0.0.1 port {server.port}") and err.count("\n") == 1
    )
