"""`syclama serve` reads the server's flags, opens its socket, finds its models, and hands over to `syclama.server`."""

import argparse
import csv
import os
import socket
from contextlib import closing
from functools import partial
from pathlib import Path

import gguf_io
from sycl_backend import Error
from syclama.cli import flags
from syclama.cli.console import bounded, interruptible, say
from syclama.cli.presets import PresetReader
from syclama.files import read_text

HELP = "serve one model or several over OpenAI's, Anthropic's and llama.cpp's APIs, and a page to chat on"
# These arguments belong to the server, so no model's preset may set them.
_SERVER_WIDE = ("api_key", "api_key_file", "cors_origins", "max_queue")
_OF_SEVERAL_MODELS = ("models_dir", "models_preset", "models_max", "models_autoload")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_arguments(parser, needs_model=False, n_ctx=flags.CONVERSATION_N_CTX_HELP)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=bounded(int, 0, 65535), default=8080, metavar="N", help="0 takes a free one (default: 8080)")
    cache_ram = f"{flags.SERVER_CACHE_RAM.most}, or a quarter of what is free"
    flags.add_options(add, ["n_parallel", "embeddings", "pooling", "cache_ram"], cache_ram=cache_ram)
    add("--max-queue", type=bounded(int, 0), default=64, metavar="N", help="requests that may wait (default: 64)")
    add_repeatable = partial(add, action="append", default=[])
    about = "the keys that clients may send as a bearer token or x-api-key (default: LLAMA_API_KEY)"
    add_repeatable("--api-key", metavar="KEY,...", help=about)
    add_repeatable("--api-key-file", type=Path, metavar="FILE", help="such keys, one a line")
    add_repeatable("--cors-origins", metavar="ORIGIN,...", help="web pages of other origins that may ask, or *")
    add("-a", "--alias", metavar="NAME", help="the model's name in the API (default: its file's)")
    add("--metrics", action="store_true", help="accepted: /metrics is always served")
    about = "unload a model that has been idle this long, until its next request (default: -1, never)"
    add("--sleep-idle-seconds", type=bounded(float, -1, 1e9), default=-1, metavar="N", help=about)

    add = parser.add_argument_group("several models, without -m or -hf").add_argument
    add("--models-dir", type=Path, metavar="DIR", help="serve this folder's models (default: those of `syclama list`)")
    add("--models-preset", type=Path, metavar="FILE", help="an INI file with each model's flags")
    about = "the most that are loaded at once; 0 leaves it to memory (default: 4)"
    add("--models-max", type=bounded(int, 0), default=4, metavar="N", help=about)
    add("--models-autoload", action="store_true", default=True, help="load a model at its first request (the default)")
    add("--no-models-autoload", dest="models_autoload", action="store_false", help="leave that to POST /models/load")
    flags.add_generating_arguments(parser, chats=True)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, TypeError) as error:
        raise Error(f"cannot listen on {host} port {port}: {getattr(error, 'strerror', error)}") from None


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
    has_one_model = arguments.model is not None or arguments.hf_repo is not None
    if has_one_model and (arguments.models_dir or arguments.models_preset):
        arguments.usage_error("-m and -hf serve one model, and --models-dir and --models-preset several; give one kind")
    if arguments.sleep_idle_seconds != -1 and arguments.sleep_idle_seconds <= 0:
        arguments.usage_error("--sleep-idle-seconds must be above 0, or -1 for never")
    keys = _keys(arguments)
    origins = [origin for text in arguments.cors_origins for origin in text.replace(",", " ").split()]
    # The server's libraries are slow to import, so the flags are checked first.
    from syclama.cli import served_models
    from syclama.server import Guards, Hosting, HostingOptions, Log, serve
    from syclama.server.guards import is_loopback

    with _listen(arguments.host, arguments.port) as listener:
        guards = Guards(keys, origins, is_loopback(listener.getsockname()[0]))
        log = Log(say)
        if has_one_model:
            hosting = Hosting([served_models.only_model(arguments)], HostingOptions(False, arguments.max_queue), log)
            with interruptible():
                hosting.pool.load_now(hosting.pool.models[0])
        else:
            reader = PresetReader(add_arguments, _SERVER_WIDE + _OF_SEVERAL_MODELS)
            with gguf_io.offline():
                specs = served_models.several_models(arguments, reader)
            options = HostingOptions(True, arguments.max_queue, arguments.models_max, arguments.models_autoload)
            hosting = Hosting(specs, options, log)
            log.line(f"models: {', '.join(spec.name for spec in specs)}")
        # No request may start a download, not even by waking a model whose files have been deleted.
        with gguf_io.offline(), closing(hosting.pool):
            serve(hosting, listener, guards, log)
