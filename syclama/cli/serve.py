"""syclama serve"""

import argparse
import os
import socket
from importlib.util import find_spec
from pathlib import Path

from sycl_backend import Error
from syclama.cli import options
from syclama.cli.console import bounded, explain, interruptible, say
from syclama.llm.host import Command
from syclama.llm.responder import Responder
from syclama.options import Preferred

HELP = "serve a model over OpenAI's, Anthropic's and llama.cpp's APIs, and a page to chat on"
_CACHE_RAM_MIB = Preferred(8192)
_NEEDS = ("starlette", "uvicorn", "pydantic", "prometheus_client")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, n_ctx=options.FITTING)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=bounded(int, 0, 65535), default=8080, metavar="N", help="0 takes a free one (default: 8080)")
    options.add_options(
        add, ["n_parallel", "pooling", "cache_ram"], cache_ram=f"{_CACHE_RAM_MIB}, or a quarter of what is free"
    )
    add("--max-queue", type=bounded(int, 0), default=64, metavar="N", help="requests that may wait (default: 64)")
    add("--api-key", metavar="KEY", help="what clients must send as a bearer token or x-api-key (or LLAMA_API_KEY)")
    add("--api-key-file", type=Path, metavar="FILE", help="such keys, one a line")
    add("--cors-origins", default="", metavar="ORIGIN,...", help="web pages of other origins that may ask, or *")
    add("-a", "--alias", metavar="NAME", help="the model's name in the API (default: its file's)")
    add("--metrics", action="store_true", help="accepted: /metrics is always served")
    options.add_generating_arguments(parser, chats=True)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except (OSError, TypeError) as error:
        raise Error(f"cannot listen on {host} port {port}: {getattr(error, 'strerror', error)}") from None


def _vet(responder: Responder) -> object:
    """A file with no tokenizer, or with a template that does not compile, is refused at once."""
    responder.tokenizer.encode("")
    return responder.has_template and responder.template


def _keys(arguments: argparse.Namespace) -> list[str]:
    keys = [] if arguments.api_key is None else [arguments.api_key]
    if "," in (arguments.api_key or ""):
        say("note: --api-key is one key, commas and all; --api-key-file takes several")
    if arguments.api_key_file:
        lines = map(str.strip, options.read_text(arguments.api_key_file).splitlines())
        keys += [line for line in lines if line and not line.startswith("#")] or [""]
    if "" in keys or not arguments.host:
        flag = "--host" if not arguments.host else "--api-key" if arguments.api_key == "" else "--api-key-file"
        raise Error(f"{flag} is empty, which would let anyone in")
    return keys or [*filter(None, [os.environ.get("LLAMA_API_KEY", "").strip()])]


def run(arguments: argparse.Namespace) -> None:
    if missing := [name for name in _NEEDS if not find_spec(name)]:
        raise Error(f'the server needs {missing[0]}: pip install ".[serve]" in the clone')
    keys = _keys(arguments)
    from syclama.server import Guards, serve
    from syclama.server.guards import is_loopback

    with _listen(arguments.host, arguments.port) as listener:
        guards = Guards(keys, arguments.cors_origins.replace(",", " ").split(), is_loopback(listener.getsockname()[0]))
        model = options.read_model(arguments)
        with interruptible():
            llm = options.read_llm(
                arguments, model, Command(vet=_vet), n_ctx=options.LONGEST_UNASKED, cache_ram=_CACHE_RAM_MIB
            )
        with llm:
            serve(
                llm,
                arguments.alias or model._network.weights.file.path.name,
                listener,
                arguments.max_queue,
                guards,
                say,
            )
            if arguments.explain:
                explain(llm._host.engine)
