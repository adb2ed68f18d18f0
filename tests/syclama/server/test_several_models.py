"""One server with several models, and a model that sleeps."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import serving

GREEDY = {"prompt": [5, 6, 7], "max_tokens": 6, "temperature": 0, "ignore_eos": True, "cache_prompt": False}


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    """Two models that answer differently, one of them in a folder of its own, and a damaged file."""
    folder = tmp_path_factory.mktemp("models")
    (folder / "second").mkdir()
    shutil.copy(family("llama3")[0], folder / "first.gguf")
    shutil.copy(family("qwen2")[0], folder / "second" / "any.gguf")
    (folder / "broken.gguf").write_bytes(b"GGUF")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    preset = folder / "preset.ini"
    preset.write_bytes(b"\xef\xbb\xbfversion = 1\r\n[*]\r\nc = 256\r\n[SECOND]\r\nc = 512 ; longer\r\nalias = two\r\n")
    with serving("--models-dir", folder, "--models-preset", preset, "--models-max", 1) as running:
        yield running


def get(server, path):
    status, text = server.call(path)
    assert status == 200, text
    return json.loads(text)


def statuses(server):
    return {entry["id"]: entry["status"]["value"] for entry in get(server, "/v1/models")["data"]}


def complete(server, model):
    reply = server.post("/v1/completions", GREEDY | {"model": model})
    return reply["model"], reply["choices"][0]["text"]


def test_clients_that_alternate_get_their_models_answers_and_memory_returns(server):
    assert statuses(server) == dict.fromkeys(["broken", "first", "second"], "unloaded")
    assert get(server, "/props?model=two")["default_generation_settings"]["n_ctx"] == 512
    assert set(statuses(server).values()) == {"unloaded"}
    expected = [complete(server, name) for name in ("first", "Two")]
    assert [name for name, _ in expected] == ["first", "second"] and expected[0][1] != expected[1][1]
    assert statuses(server) == {"broken": "unloaded", "first": "unloaded", "second": "loaded"}

    def client(number):
        return [complete(server, expected[(number + turn) % 2][0]) for turn in range(2)]

    with ThreadPoolExecutor(8) as clients:
        assert list(clients.map(client, range(8))) == [expected, expected[::-1]] * 4
    assert get(server, "/props?model=first")["default_generation_settings"]["n_ctx"] == 256
    assert server.metrics()["device_bytes"] > 0
    for name in ("first", "second"):
        assert server.post("/models/unload", {"model": name}) == {"success": True}
    metrics = server.metrics()
    assert metrics["device_bytes"] == 0 and metrics['generated_tokens_total{model="first"}'] == 9 * 6
    log = server.log.read_text("utf-8")
    assert "/v1/completions [second]: prompt 3 tokens" in log and "still in use" not in log


@pytest.mark.parametrize("route", ["/v1/completions", "/completion", "/props", "/slots", "/metrics"])
def test_an_unknown_name_is_a_404_that_lists_the_models(server, folder, route):
    for name in ("owner/model", str(folder / "first.gguf")):
        request = (route, GREEDY | {"model": name}) if "completion" in route else (f"{route}?model={name}",)
        status, text = server.call(*request)
        assert status == 404 and b"broken, first, second" in text


def test_a_request_must_name_its_model(server):
    assert "broken, first, second" in server.refusal("/v1/completions", GREEDY)


def test_a_model_that_fails_harms_no_other_and_is_tried_again(server, folder):
    assert server.post("/models/load", {"model": "first"}) == {"success": True}
    assert server.metrics()['model_loaded{model="first"}'] == 1
    status, text = server.call("/v1/completions", GREEDY | {"model": "broken"})
    assert status == 500 and json.loads(text)["error"]["code"] == "model_load_failed"
    assert get(server, "/v1/models/broken")["status"]["failed"] and statuses(server)["first"] == "loaded"
    expected = complete(server, "first")[1]
    shutil.copy(folder / "first.gguf", folder / "broken.gguf")
    assert complete(server, "broken")[1] == expected
    assert get(server, "/v1/models/broken")["status"] == {"value": "loaded"}


def test_one_model_sleeps_while_it_is_watched_and_wakes_for_any_name(folder):
    with serving("-m", folder / "first.gguf", "-c", 256, "--sleep-idle-seconds", 0.3) as server:
        events = server.post("/v1/completions", GREEDY | {"stream": True})
        before = server.wait_for(model_loaded=0, device_bytes=0)
        assert get(server, "/props")["is_sleeping"] and get(server, "/health") and get(server, "/slots") == []
        assert statuses(server) == {"first.gguf": "sleeping"}
        assert server.metrics()["model_loads_total"] == before["model_loads_total"]
        assert complete(server, "any")[1] == "".join(event["choices"][0]["text"] for event in events)
        assert server.wait_for(model_loaded=0, device_bytes=0)["generated_tokens_total"] == 12
