"""`syclama serve` reads the server's flags, opens its socket, loads the model, and hands over to `syclama.server`."""

import argparse
import csv
import os
import socket
from functools import partial
from pathlib import Path

from sycl_backend import Error
from syclama.cli import flags, loading
from syclama.cli.console import bounded, interruptible, say
from syclama.cli.summary import explain
from syclama.files import read_text
from syclama.llm.input_processor import InputProcessor
from syclama.options import UpTo

HELP = "serve a model over OpenAI's, Anthropic's and llama.cpp's APIs, and a page to chat on"
_CACHE_RAM_MIB = UpTo(8192)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_arguments(parser, n_ctx=flags.CONVERSATION_N_CTX_HELP)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=bounded(int, 0, 65535), default=8080, metavar="N", help="0 takes a free one (default: 8080)")
    cache_ram = f"{_CACHE_RAM_MIB.most}, or a quarter of what is free"
    flags.add_options(add, ["n_parallel", "embeddings", "pooling", "cache_ram"], cache_ram=cache_ram)
    add("--max-queue", type=bounded(int, 0), default=64, metavar="N", help="requests that may wait (default: 64)")
    add_repeatable = partial(add, action="append", default=[])
    about = "the keys that clients may send as a bearer token or x-api-key (default: LLAMA_API_KEY)"
    add_repeatable("--api-key", metavar="KEY,...", help=about)
    add_repeatable("--api-key-file", type=Path, metavar="FILE", help="such keys, one a line")
    add_repeatable("--cors-origins", metavar="ORIGIN,...", help="web pages of other origins that may ask, or *")
    add("-a", "--alias", metavar="NAME", help="the model's name in the API (default: its file's)")
    add("--metrics", action="store_true", help="accepted: /metrics is always served")
    flags.add_generating_arguments(parser, chats=True)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, TypeError) as error:
        raise Error(f"cannot listen on {host} port {port}: {getattr(error, 'strerror', error)}") from None


def _check_model(input_processor: InputProcessor) -> object:
    """Refuse at once a file with no tokenizer, or with a template that does not compile."""
    input_processor.tokenizer.encode("")
    return input_processor.has_template and input_processor.template


def _listed_keys(text: str, source: str) -> list[str]:
    """As in llama.cpp, the text is a row of CSV, so a key that holds a comma goes in double quotes."""
    try:
        (fields,) = csv.reader([text.strip()], skipinitialspace=True, strict=True)
    except csv.Error:
        raise Error(f"{source} has a stray quote or line break; separate its keys with commas") from None
    return _some_keys(fields, source)


def _keys_in_file(path: Path) -> list[str]:
    lines = read_text(path).splitlines()
    return _some_keys([line for line in lines if not line.lstrip().startswith("#")], "--api-key-file")


def _some_keys(texts: list[str], source: str) -> list[str]:
    keys = [text.strip() for text in texts if text.strip()]
    if not keys:
        raise Error(f"{source} is empty, which would let anyone in")
    return keys


def _keys(arguments: argparse.Namespace) -> list[str]:
    keys = [key for text in arguments.api_key for key in _listed_keys(text, "--api-key")]
    keys += [key for path in arguments.api_key_file for key in _keys_in_file(path)]
    inherited = os.environ.get("LLAMA_API_KEY", "").strip()
    if inherited and not keys:
        return _listed_keys(inherited, "LLAMA_API_KEY")
    if inherited and inherited not in (*arguments.api_key, *keys):
        say("note: LLAMA_API_KEY is ignored: --api-key and --api-key-file overrule it")
    return keys


def run(arguments: argparse.Namespace) -> None:
    if not arguments.host:
        raise Error("--host is empty, which would let anyone in")
    keys = _keys(arguments)
    origins = [origin for text in arguments.cors_origins for origin in text.replace(",", " ").split()]
    # The server's libraries are slow to import, so the flags are checked first.
    from syclama.server import Guards, serve
    from syclama.server.guards import is_loopback

    with _listen(arguments.host, arguments.port) as listener:
        guards = Guards(keys, origins, is_loopback(listener.getsockname()[0]))
        model = loading.read_model(arguments)
        with interruptible():
            engine = loading.start_engine(
                arguments,
                model,
                check_model=_check_model,
                n_ctx=flags.CONVERSATION_N_CTX,
                cache_ram=_CACHE_RAM_MIB,
                embeddings=False,  # A client cannot see which model answers, so a chat model must be told to embed.
            )
        with engine:
            if engine.cache_file:
                engine.cache_file.tell_loaded()
            name = arguments.alias or model.network.weights.file.path.name
            serve(engine, name, listener, arguments.max_queue, guards, say)
            if arguments.explain:
                explain(engine.executor)
