"""Time a running server as its clients see it: `python -m bench.serving --port N -f prose.txt`.

It measures the decode speed with one client and with several, and how much the prefix cache shortens the wait for the
first token of a conversation's next turn.
"""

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

# The text of a long conversation is divided among this many messages.
_N_TURNS = 6


class Answer(NamedTuple):
    """What a client received for one streamed request."""

    first_token_seconds: float
    text: str
    usage: dict[str, Any]


def _post(port: int, path: str, **body: Any) -> Any:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return without_proxy.open(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode())


def _ask(port: int, contents: Sequence[str], n_tokens: int) -> Answer:
    """Stream exactly `n_tokens` of an answer. `contents` are the user's and the assistant's messages in turn."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": n_tokens, "ignore_eos": True}
    arrival_seconds = []
    chunks = []
    began = time.perf_counter()
    with _post(port, "/v1/chat/completions", messages=messages, **options) as lines:
        for line in lines:
            if line.startswith(b"data: {"):
                arrival_seconds.append(time.perf_counter() - began)
                chunks.append(json.loads(line.removeprefix(b"data: ")))
    text = "".join(choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"])
    return Answer(arrival_seconds[0], text, chunks[-1]["usage"])


def _long_conversation(port: int, text: str, n_tokens: int) -> list[str]:
    """Return messages that hold about `n_tokens` tokens of `text`, which is repeated if it is too short."""
    with _post(port, "/tokenize", content=text) as response:
        n_characters = len(text) * n_tokens // len(json.load(response)["tokens"])
    repeated = text * (n_characters // len(text) + 1)
    turn_length = n_characters // _N_TURNS
    turns = [repeated[turn * turn_length : (turn + 1) * turn_length] for turn in range(_N_TURNS)]
    # Each conversation starts differently, so that none of it is in the prefix cache.
    return [secrets.token_hex(4), "Go on.", *turns, "What is this about?"]


def _time_follow_up(port: int, text: str, n_tokens: int) -> str:
    """Send a long conversation and then its next turn, and describe the time to the first token of each."""
    turns = _long_conversation(port, text, n_tokens)
    first = _ask(port, turns, 32)
    second = _ask(port, [*turns, first.text, "Thank you. Now say it again in fewer and simpler words."], 32)
    n_cached = second.usage["prompt_tokens_details"]["cached_tokens"]
    return (
        f"first turn: {first.usage['prompt_tokens']} tokens, answer starts after {first.first_token_seconds:.2f} s; "
        f"follow-up: {n_cached} of {second.usage['prompt_tokens']} cached, after {second.first_token_seconds:.3f} s"
    )


def _tokens_per_second(port: int, n_clients: int, n_tokens: int) -> float:
    """Return the combined speed of clients that each ask for `n_tokens` at the same time."""

    def ask(client: int) -> int:
        return _ask(port, [f"{secrets.token_hex(2)}: tell me a story."], n_tokens).usage["completion_tokens"]

    with ThreadPoolExecutor(n_clients) as pool:
        began = time.perf_counter()
        total = sum(pool.map(ask, range(n_clients)))
        return total / (time.perf_counter() - began)


def _run(arguments: argparse.Namespace) -> None:
    port = arguments.port
    text = read_text(arguments.file)
    _tokens_per_second(port, arguments.clients, 8)  # This warms the server up.
    alone = []
    together = []
    for _ in range(arguments.repetitions):
        alone.append(_tokens_per_second(port, 1, 128))
        together.append(_tokens_per_second(port, arguments.clients, 128))
    ratios = ", ".join(f"{many / one:.2f}" for one, many in zip(alone, together, strict=True))
    print(
        f"1 client: {statistics.mean(alone):.0f} tokens/s; "
        f"{arguments.clients} clients: {statistics.mean(together):.0f} tokens/s; ratios: {ratios}"
    )
    for _ in range(arguments.repetitions):
        print(_time_follow_up(port, text, arguments.depth))


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="python -m bench.serving", description="Time a server on this machine.")
    parser.add_argument("--port", type=bounded(int, 1, 65535), default=8080)
    parser.add_argument("-f", "--file", type=Path, required=True, help="text to fill a conversation with")
    parser.add_argument("-d", "--depth", type=bounded(int, _N_TURNS), default=6000, help="its tokens (default: 6000)")
    parser.add_argument("--clients", type=bounded(int, 1, 256), default=8)
    parser.add_argument("-r", "--repetitions", type=bounded(int, 1), default=3)
    arguments = parser.parse_args(argv)
    return guarded(lambda: _run(arguments))


if __name__ == "__main__":
    sys.exit(main())
