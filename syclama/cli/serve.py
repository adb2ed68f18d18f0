"""syclama serve"""

import argparse
import socket
from importlib.util import find_spec

from sycl_backend import Error
from syclama.cli import options
from syclama.cli.console import bounded, explain, interruptible, say
from syclama.llm.host import Command
from syclama.llm.responder import Responder

HELP = "serve a model over OpenAI's API"
_NEEDS = ("starlette", "uvicorn", "pydantic", "prometheus_client")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=bounded(int, 0, 65535), default=8080, metavar="N", help="0 takes a free one (default: 8080)")
    options.add_options(add, ["n_parallel", "pooling"])
    add("--max-queue", type=bounded(int, 0), default=64, metavar="N", help="requests that may wait (default: 64)")
    add("--api-key", metavar="KEY", help="what clients must send as a bearer token")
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


def run(arguments: argparse.Namespace) -> None:
    if missing := [name for name in _NEEDS if not find_spec(name)]:
        raise Error(f'the server needs {missing[0]}: pip install ".[serve]" in the clone')
    if arguments.api_key == "" or not arguments.host:
        raise Error(f"{'--api-key' if arguments.host else '--host'} is empty, which would let anyone in")
    from syclama.server import Service, serve

    with _listen(arguments.host, arguments.port) as listener:
        model = options.read_model(arguments)
        with interruptible():
            llm = options.read_llm(arguments, model, Command(vet=_vet))
        host, port = listener.getsockname()[:2]
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        with llm:
            service = Service(llm, arguments.alias or model._network.weights.file.path.name)
            serve(service, listener, arguments.max_queue, arguments.api_key, lambda: say(f"listening on {address}"))
            if arguments.explain:
                explain(llm._host.engine)
