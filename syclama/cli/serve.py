"""syclama serve"""

import argparse
import socket
from importlib.util import find_spec

from sycl_backend import Error
from syclama.cli import generating, options
from syclama.cli.console import bounded, explain, interruptible, say
from syclama.tokenizer import Tokenizer

HELP = "serve a model over OpenAI's API"
_NEEDS = ("starlette", "uvicorn", "pydantic", "prometheus_client", "llguidance")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, f"{options.DEFAULT_CONTEXT}; all slots share them")
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=bounded(int, 0, 65535), default=8080, metavar="N", help="0 takes a free one (default: 8080)")
    options.add_slots(add, 4, "requests that run side by side (default: 4)")
    add("--max-queue", type=bounded(int, 0), default=64, metavar="N", help="requests that may wait (default: 64)")
    add("--api-key", metavar="KEY", help="what clients must send as a bearer token")
    add("-a", "--alias", metavar="NAME", help="the model's name in the API (default: its file's)")
    add("--metrics", action="store_true", help="accepted: /metrics is always served")
    generating.add_template_argument(parser)
    generating.add_arguments(parser)
    options.add_explain(parser.add_argument)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except (OSError, TypeError) as error:
        raise Error(f"cannot listen on {host} port {port}: {getattr(error, 'strerror', error)}") from None


def run(arguments: argparse.Namespace) -> None:
    if missing := [name for name in _NEEDS if not find_spec(name)]:
        raise Error(f'the server needs {missing[0]}: pip install ".[serve]" in the clone')
    if arguments.api_key == "" or not arguments.host:
        raise Error(f"{'--api-key' if arguments.host else '--host'} is empty, which would let anyone in")
    from syclama.server import Service, serve

    source = generating.template_source(arguments)
    with _listen(arguments.host, arguments.port) as listener:
        network, devices = options.open_network(arguments)
        with interruptible():
            file = network.weights.file
            tokenizer = Tokenizer(file)
            tokenizer.encode("")  # a file with no tokenizer is refused here
            generating.make_sampler(arguments, tokenizer.end_ids, network.n_vocab)
            layout = options.plan_context(arguments, network, devices, options.DEFAULT_CONTEXT)
            scheduler = generating.load_scheduler(arguments, devices, layout)
            defaults = generating.sampling(arguments, tokenizer.end_ids), generating.token_limit(arguments)
            service = Service(scheduler, tokenizer, source, arguments.alias or file.path.name, *defaults)
        host, port = listener.getsockname()[:2]
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        serve(service, listener, arguments.max_queue, arguments.api_key, lambda: say(f"listening on {address}"))
    generating.save_latest(arguments.prompt_cache, scheduler)
    if arguments.explain:
        explain(scheduler.engine)
