"""Times a running server as its clients see it: `python -m bench.serving --port N -f prose.txt`."""

import argparse
import json
import secrets
import statistics
import sys
import time
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from syclama.cli.console import Parser, bounded, guarded
from syclama.files import read_text

_TURNS = 6


class Answer(NamedTuple):
    first_token_seconds: float
    text: str
    usage: dict[str, Any]


def _post(port: int, path: str, **body: Any) -> Any:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode())


def _ask(port: int, contents: Sequence[str], n_tokens: int) -> Answer:
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": n_tokens, "ignore_eos": True}
    began, times, chunks = time.perf_counter(), [], []
    with _post(port, "/v1/chat/completions", messages=messages, **options) as lines:
        for line in lines:
            if line.startswith(b"data: {"):
                times.append(time.perf_counter() - began)
                chunks.append(json.loads(line[6:]))
    text = "".join(choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"])
    return Answer(times[0], text, chunks[-1]["usage"])


def _follow_up(port: int, text: str, n_tokens: int) -> str:
    with _post(port, "/tokenize", content=text) as response:
        size = len(text) * n_tokens // len(json.load(response)["tokens"])
    whole, step = (text * (size // len(text) + 1))[:size], size // _TURNS
    # Each conversation starts differently, so that nothing of it is cached.
    turns = [secrets.token_hex(4), "Go on.", *(whole[i * step :][:step] for i in range(_TURNS)), "What is this about?"]
    first = _ask(port, turns, 32)
    second = _ask(port, [*turns, first.text, "Thank you. Now say it again in fewer and simpler words."], 32)
    cached = second.usage["prompt_tokens_details"]["cached_tokens"]
    return (
        f"first turn: {first.usage['prompt_tokens']} tokens, answer starts after {first.first_token_seconds:.2f} s; "
        f"follow-up: {cached} of {second.usage['prompt_tokens']} cached, after {second.first_token_seconds:.3f} s"
    )


def _tokens_a_second(port: int, n_clients: int, n_tokens: int) -> float:
    def ask(client: int) -> int:
        return _ask(port, [f"{secrets.token_hex(2)}: tell me a story."], n_tokens).usage["completion_tokens"]

    with ThreadPoolExecutor(n_clients) as pool:
        began = time.perf_counter()
        return sum(pool.map(ask, range(n_clients))) / (time.perf_counter() - began)


def _run(arguments: argparse.Namespace) -> None:
    port, text, counts = arguments.port, read_text(arguments.file), (1, arguments.clients)
    _tokens_a_second(port, arguments.clients, 8)
    rounds = [[_tokens_a_second(port, count, 128) for count in counts] for _ in range(arguments.repetitions)]
    alone, together = (statistics.mean(speeds) for speeds in zip(*rounds, strict=True))
    ratios = ", ".join(f"{many / one:.2f}" for one, many in rounds)
    print(f"1 client: {alone:.0f} tokens/s; {arguments.clients} clients: {together:.0f} tokens/s; ratios: {ratios}")
    for _ in range(arguments.repetitions):
        print(_follow_up(port, text, arguments.depth))


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="python -m bench.serving", description="Time a server on this machine.")
    parser.add_argument("--port", type=bounded(int, 1, 65535), default=8080)
    parser.add_argument("-f", "--file", type=Path, required=True, help="text to fill a conversation with")
    parser.add_argument("-d", "--depth", type=bounded(int, _TURNS), default=6000, help="its tokens (default: 6000)")
    parser.add_argument("--clients", type=bounded(int, 1, 256), default=8)
    parser.add_argument("-r", "--repetitions", type=bounded(int, 1), default=3)
    arguments = parser.parse_args(argv)
    return guarded(lambda: _run(arguments))


if __name__ == "__main__":
    sys.exit(main())
